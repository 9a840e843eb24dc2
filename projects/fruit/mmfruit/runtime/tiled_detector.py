"""Detection in overlapping tiles, for an image whose objects are too small at the size of the network input."""

from collections.abc import Sequence
from itertools import product
from math import ceil
from typing import cast, override

import numpy as np

from mmfruit.errors import InputError
from mmfruit.media.image_io import DecodedImage, to_decoded_image
from mmfruit.runtime.base_detector import Detector, StageCallback, ignore_stage_end
from mmfruit.runtime.inputs import Source
from mmfruit.runtime.tile_merging import merge_window_detections
from mmfruit.structures.detections import Detections

# The minimum overlap of adjacent tiles, as a fraction of a tile's short edge.
_MIN_OVERLAP_FRACTION = 0.2
# In pixels.
_MIN_TILE_SIZE = 32


def compute_tile_windows(width: int, height: int, tile_size: Sequence[int]) -> np.ndarray:
    """Cover an image with the fewest overlapping tiles, evenly spaced.

    Args:
        width: The image's width in pixels.
        height: The image's height in pixels.
        tile_size: A tile's width and height in pixels.

    Returns:
        The xyxy boxes of the T tiles, of shape (T, 4), row by row.
    """
    overlap = _MIN_OVERLAP_FRACTION * min(tile_size)
    column_spans = _compute_spans(width, tile_size[0], overlap)
    row_spans = _compute_spans(height, tile_size[1], overlap)
    return np.array([(x0, y0, x1, y1) for (y0, y1), (x0, x1) in product(row_spans, column_spans)])


def _compute_spans(image_length: int, tile_length: int, overlap: float) -> list[tuple[int, int]]:
    # A tile grows by up to `overlap`, where that saves a second one.
    if image_length <= tile_length + overlap:
        return [(0, image_length)]
    num_tiles = ceil((image_length - overlap) / (tile_length - overlap))
    starts = np.linspace(0, image_length - tile_length, num_tiles, dtype=int)
    return [(start, start + tile_length) for start in starts]


def get_default_tile_size(detector: Detector) -> Sequence[int]:
    """Return the width and height of `detector`'s training images, or its input size if its weights lack them."""
    return detector.train_image_size or (detector.input_size, detector.input_size)


def detect_in_tiles(
    detector: Detector,
    image: DecodedImage,
    tile_size: Sequence[int],
    score_threshold: float,
    on_stage_end: StageCallback = ignore_stage_end,
) -> Detections:
    """Detect in tiles, and in the whole image for objects that are too large for them.

    Args:
        detector: The detector to run on each window.
        image: An image at its full resolution.
        tile_size: A tile's width and height in pixels.
        score_threshold: The minimum score of a detection.
        on_stage_end: As for `Detector.detect`.

    Returns:
        The merged detections.
    """
    tiles = compute_tile_windows(image.width, image.height, tile_size)
    if len(tiles) == 1:
        return detector.detect([image], score_threshold, on_stage_end)[0]
    windows = np.vstack([[0, 0, image.width, image.height], tiles])
    on_stage_end("prepare")
    crops = [image.image[y0:y1, x0:x1] for x0, y0, x1, y1 in windows]
    window_detections = cast(list[Detections], list(detector.stream(crops, score_threshold)))
    on_stage_end("network")
    detections = merge_window_detections(window_detections, windows, min(tile_size), detector.class_agnostic_nms)
    on_stage_end("nms")
    return detections


class TiledDetector(Detector):
    """Runs a detector on every image in tiles of a fixed size.

    Args:
        detector: The detector to run.
        tile_size: The size of square tiles in pixels. By default tiles have the size of the training images.
    """

    # A fully decoded image is large, and its tiles occupy every core.
    _batch_size = 1

    def __init__(self, detector: Detector, tile_size: int | None = None) -> None:
        if tile_size is not None and tile_size < _MIN_TILE_SIZE:
            raise InputError("tile", f"expected at least {_MIN_TILE_SIZE} pixels, got {tile_size}")
        self.detector = detector.without_auto_tiling()
        self.classes = detector.classes
        self.input_size = detector.input_size
        self.keep_ratio = detector.keep_ratio
        self.score = detector.score
        self.class_agnostic_nms = detector.class_agnostic_nms
        self.image_splits = detector.image_splits
        self.train_image_size = detector.train_image_size
        self.tile = (tile_size, tile_size) if tile_size else get_default_tile_size(detector)

    @override
    def describe(self) -> dict[str, int | str]:
        return self.detector.describe()

    @override
    def read(self, source: Source) -> DecodedImage:
        return to_decoded_image(source)

    @override
    def detect(
        self, images: Sequence[DecodedImage], score_threshold: float, on_stage_end: StageCallback = ignore_stage_end
    ) -> list[Detections]:
        return [detect_in_tiles(self.detector, image, self.tile, score_threshold, on_stage_end) for image in images]
