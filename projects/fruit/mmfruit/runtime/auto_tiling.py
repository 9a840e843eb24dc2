"""Automatic tiling: the detections of the whole image decide whether to tile it, and with which tile size.

A window is what the network sees at once: first the whole image, and then a tile. An object's size is the square root
of its box's area, in pixels of the network's input.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, override

import cv2
import numpy as np

from mmfruit.errors import InputError
from mmfruit.media.image_io import DecodedImage, to_decoded_image
from mmfruit.media.resize import resize_image
from mmfruit.runtime.base_detector import Detector, StageCallback, ignore_stage_end
from mmfruit.runtime.coarse_pass import CoarsePass, compute_object_sizes
from mmfruit.runtime.inputs import InputItem, Source, buffer_pipe
from mmfruit.runtime.tiled_detector import detect_in_tiles, get_default_tile_size
from mmfruit.structures.detections import Detections

# A candidate is a detection that reaches this fraction of the model's own score threshold.
_CANDIDATE_SCORE_FRACTION = 0.5
# A whole image is tiled if its median candidate is smaller than this.
_TINY_SIZE = 20
# The same bound for an image that is crowded, has no confident detection, or is already being tiled.
_SMALL_SIZE = 28
# The size that tiling gives the median candidate. AP on mosaics of strawberry's val split peaks from 32 to 70.
_TARGET_SIZE = 48
# An image with this many small candidates is crowded, and likely has more that are too small to be candidates.
_MIN_CROWDED_COUNT = 40
# Tiles are smaller than the training images only on the evidence of this many small candidates.
_MIN_COUNT_BELOW_TRAIN_SIZE = 4
# Nor are such tiles ever smaller than this, in pixels of the image, or than the network's input.
_MIN_TILE_EDGE = 640
# A window more than this many times as long as a training image can hide objects without giving any candidate.
_MAX_RELIABLE_DOWNSCALE = 3
# The factor by which such a window shrinks when it has no confident detection.
_SEARCH_ZOOM = 2.5
# A smaller zoom does not justify another pass.
_MIN_ZOOM = 1.4
# Below this, an image has no detail beyond the network's resolution. Enlarged images measure 0.12 to 0.2, and
# camera images 0.3 or more.
_MIN_DETAIL_RATIO = 0.18


class AutoTiledDetector(Detector):
    """Runs a detector on the whole image, and again in tiles while its objects are too small for the network.

    A model that was trained on a limited range of object sizes also gets a `CoarsePass` for objects above that range.

    Attributes that it does not define, such as a checkpoint's `model`, are those of `detector`.

    Args:
        detector: The detector to run. Its present `score` is what counts as confident, so that tiling does not
            depend on the threshold that results are later filtered by.
    """

    def __init__(self, detector: Detector) -> None:
        self.detector = detector
        self.class_agnostic_nms = detector.class_agnostic_nms
        self.train_image_size = detector.train_image_size
        self._confident_score = detector.score
        self._candidate_score = _CANDIDATE_SCORE_FRACTION * detector.score
        self._train_size = get_default_tile_size(detector)
        max_size = detector.max_train_box_size
        self._coarse_pass = CoarsePass(detector, max_size) if max_size and detector.keep_ratio else None

    def __getattr__(self, name: str) -> Any:
        # Not `self.detector`, which would recurse while a copy is being constructed.
        return getattr(super().__getattribute__("detector"), name)

    @property
    def score(self) -> float:
        return self.detector.score

    @score.setter
    def score(self, score_threshold: float) -> None:
        self.detector.score = score_threshold

    @override
    def without_auto_tiling(self) -> Detector:
        return self.detector

    @override
    def describe(self) -> dict[str, int | str]:
        return self.detector.describe()

    @override
    def detect(
        self, images: Sequence[DecodedImage], score_threshold: float, on_stage_end: StageCallback = ignore_stage_end
    ) -> list[Detections]:
        """Run only the whole-image pass, since `read` has discarded the resolution that tiles need."""
        return self.detector.detect(images, score_threshold, on_stage_end)

    @override
    def __call__(self, source: Source, score: float | None = None) -> Detections:
        score_threshold = self._resolve_score_threshold(score)
        source = buffer_pipe(source)
        detections = self.detector(source, min(score_threshold, self._candidate_score))
        return self._refine(source, detections, score_threshold)

    @override
    def _stream(
        self, items: Iterable[InputItem], score_threshold: float, throughput_mode: bool
    ) -> Iterator[Detections | InputError]:
        pending_items: deque[InputItem] = deque()

        def record_items() -> Iterator[InputItem]:
            for item in items:
                pending_items.append(item)
                yield item

        pass_threshold = min(score_threshold, self._candidate_score)
        for result in self.detector._stream(record_items(), pass_threshold, throughput_mode):
            source = pending_items.popleft().content
            if not isinstance(result, InputError) and not isinstance(source, InputError):
                try:
                    result = self._refine(source, result, score_threshold)
                except InputError as error:
                    result = error
            yield result

    def _refine(self, source: Source, detections: Detections, score_threshold: float) -> Detections:
        """Improve `detections`, the whole-image pass over `source`, by the passes at other scales that it needs."""
        pass_threshold = min(score_threshold, self._candidate_score)
        if self._coarse_pass and self._coarse_pass.is_needed(detections.filter_by_score(self._candidate_score)):
            detections = self._coarse_pass.refine(source, detections, pass_threshold)
        return self._refine_in_tiles(source, detections, pass_threshold).filter_by_score(score_threshold)

    def _refine_in_tiles(self, source: Source, detections: Detections, pass_threshold: float) -> Detections:
        """Return `detections`, or the result of tiles if `source` needs them."""
        window_edge: float = max(detections.width, detections.height)
        num_untiled_detections = self._count_confident(detections)
        image = None
        while tile_edge := self._select_tile_edge(detections, window_edge):
            if image is None and self._is_blurred_with_few_objects(source, detections):
                break
            # A close-up never pays for decoding at full resolution.
            image = image or to_decoded_image(source)
            tile_size = self.compute_tile_size(tile_edge)
            tiled_detections = detect_in_tiles(self.detector, image, tile_size, pass_threshold)
            # Enlarged objects can be harder to detect: the image may be blurred, or the model knows only tiny ones.
            if self._count_confident(tiled_detections) < num_untiled_detections:
                break
            detections = replace(tiled_detections, path=detections.path, frame=detections.frame)
            window_edge = tile_edge
        return detections

    def compute_tile_size(self, tile_edge: float) -> list[int]:
        """Return the width and height of a tile with the long edge `tile_edge`, shaped like the training images."""
        return [max(1, round(length * tile_edge / max(self._train_size))) for length in self._train_size]

    def _select_tile_edge(self, detections: Detections, window_edge: float) -> float | None:
        """Return the long edge of the tiles for the next pass, or None if `detections` are final.

        `window_edge` is the long edge of the windows that gave `detections`. Both are in pixels of the image.
        """
        train_edge = max(self._train_size)
        min_edge = min(train_edge, max(self.input_size, _MIN_TILE_EDGE))
        if window_edge < _MIN_ZOOM * min_edge:
            return None

        candidates = detections.filter_by_score(self._candidate_score)
        sizes = compute_object_sizes(candidates, self.input_size, window_edge)
        median_size = _compute_weighted_median(sizes, candidates.scores)
        num_small = np.count_nonzero(sizes < _SMALL_SIZE)
        has_confident = self._count_confident(candidates) > 0
        is_tiled = window_edge < max(detections.width, detections.height)
        is_crowded = num_small >= _MIN_CROWDED_COUNT
        min_median_size = _SMALL_SIZE if is_tiled or is_crowded or not has_confident else _TINY_SIZE

        if median_size < min_median_size:
            zoom = _TARGET_SIZE / median_size
        elif not has_confident and window_edge > _MAX_RELIABLE_DOWNSCALE * train_edge:
            zoom = _SEARCH_ZOOM
        else:
            return None
        if num_small < _MIN_COUNT_BELOW_TRAIN_SIZE:
            min_edge = train_edge
        tile_edge = max(window_edge / zoom, min_edge)
        return tile_edge if window_edge >= _MIN_ZOOM * tile_edge else None

    def _is_blurred_with_few_objects(self, source: Source, detections: Detections) -> bool:
        """Where the whole-image pass succeeds and `source` has no finer detail, tiles add only false positives."""
        candidates = detections.filter_by_score(self._candidate_score)
        sizes = compute_object_sizes(candidates, self.input_size)
        is_crowded = np.count_nonzero(sizes < _SMALL_SIZE) >= _MIN_CROWDED_COUNT
        if is_crowded or not self._count_confident(candidates):
            return False
        long_edge = 2 * self.input_size
        image = to_decoded_image(source, long_edge, True).image
        return _compute_detail_ratio(image, long_edge) < _MIN_DETAIL_RATIO

    def _count_confident(self, detections: Detections) -> int:
        return int(np.count_nonzero(detections.scores >= self._confident_score))


def _compute_detail_ratio(image: np.ndarray, long_edge: int) -> float:
    """Return the variance of `image`'s Laplacian at `long_edge` pixels, relative to that at half this resolution."""
    height, width = image.shape[:2]
    scale_factor = min(1, long_edge / max(width, height))
    resized_image = resize_image(image, max(2, round(width * scale_factor)), max(2, round(height * scale_factor)))
    fine_image = cv2.cvtColor(resized_image, cv2.COLOR_BGR2GRAY).astype(np.float32)
    coarse_image = cv2.resize(fine_image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    fine_variance = cv2.Laplacian(fine_image, cv2.CV_32F).var()
    coarse_variance = cv2.Laplacian(coarse_image, cv2.CV_32F).var()
    return float(fine_variance / max(coarse_variance, 1e-6))


def _compute_weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    """Return infinity if there are no `values` with a positive weight."""
    if not weights.any():
        return np.inf
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))
