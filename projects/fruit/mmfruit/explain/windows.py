"""The windows of an image that the network sees: the whole image, or the tiles that `predict` would use."""

from typing import override

import numpy as np

from mmfruit.runtime.auto_tiling import AutoTiledDetector
from mmfruit.runtime.base_detector import Detector
from mmfruit.runtime.tiled_detector import TiledDetector, compute_tile_windows
from mmfruit.structures.detections import Detections


class _WindowRecorder(AutoTiledDetector):
    """Records the long edge of the windows that gave the latest detections."""

    window_edge: float

    @override
    def _select_tile_edge(self, detections: Detections, window_edge: float) -> float | None:
        self.window_edge = window_edge
        return super()._select_tile_edge(detections, window_edge)


def detect_with_windows(
    detector: Detector, image: np.ndarray, score_threshold: float, tile: bool | int | None
) -> tuple[Detections, np.ndarray]:
    """Detect as `predict` does.

    Args:
        detector: A detector that does not tile.
        image: The BGR image (H, W, 3), at its full resolution.
        score_threshold: The minimum score of a detection.
        tile: As in `mmfruit.load`.

    Returns:
        The detections, and the xyxy boxes (T, 4) of the tiles or of the whole image.
    """
    height, width = image.shape[:2]
    whole_image_windows = np.array([[0, 0, width, height]])
    if tile is False:
        return detector(image, score_threshold), whole_image_windows
    if tile:
        tiled_detector = TiledDetector(detector, None if tile is True else tile)
        return tiled_detector(image, score_threshold), compute_tile_windows(width, height, tiled_detector.tile)
    recorder = _WindowRecorder(detector)
    detections = recorder(image, score_threshold)
    if recorder.window_edge == max(width, height):
        return detections, whole_image_windows
    tile_size = recorder.compute_tile_size(recorder.window_edge)
    return detections, compute_tile_windows(width, height, tile_size)
