from dataclasses import replace

import numpy as np
import pytest

from helpers import make_detections
from mmfruit.runtime.tile_merging import merge_duplicates
from mmfruit.runtime.tiled_detector import TiledDetector, compute_tile_windows
from patch_detector import PatchDetector


@pytest.mark.parametrize("image_size", [(200, 150), (225, 100), (231, 900), (4032, 3024)])
def test_tile_windows_cover_image_and_overlap(image_size):
    windows = compute_tile_windows(*image_size, (200, 150))
    for axis in (0, 1):
        starts, ends = np.unique(windows[:, axis::2], axis=0).T
        assert (starts[0], ends[-1]) == (0, image_size[axis])
        assert (ends[:-1] - starts[1:] >= 29).all()


@pytest.mark.parametrize("seed", range(12))
def test_tiled_detector_returns_one_box_per_object_across_tile_edges(seed):
    rng = np.random.default_rng(seed)
    image = np.zeros((600, 900, 3), np.uint8)
    expected_boxes = []
    for size in [330, 120, 120, 60, 60, 60, *[35] * 8, *[12] * 20]:
        x, y = rng.integers([900 - 2 * size, 600 - size])
        if not image[y : y + size, x : x + 2 * size].any():
            # Two adjacent objects.
            for left in (x, x + size):
                expected_boxes.append([left, y, left + size, y + size])
                image[y : y + size, left : left + size] = len(expected_boxes)
    detections = TiledDetector(PatchDetector(min_confident_size=8))(image)
    assert sorted(detections.boxes.tolist()) == sorted(expected_boxes)


@pytest.mark.parametrize(("class_agnostic_nms", "expected_count"), [(True, 1), (False, 2)])
def test_tiled_detector_merges_classes_only_with_class_agnostic_nms(class_agnostic_nms, expected_count):
    class PositionDependentDetector(PatchDetector):
        def _detect_patches(self, values):
            detections = super()._detect_patches(values)
            return replace(detections, class_ids=(detections.boxes[:, 0] > 100).astype(int))

    image = np.zeros((150, 340, 3), np.uint8)
    image[50:70, 160:180] = 1
    detector = PositionDependentDetector()
    detector.class_agnostic_nms = class_agnostic_nms
    assert len(TiledDetector(detector)(image)) == expected_count


def test_merge_duplicates_ignores_box_of_low_score_duplicate():
    detections = make_detections(
        [("ripe", 0.9, 100, 0, 200, 90), ("ripe", 0.8, 170, 0, 230, 90), ("ripe", 0.02, 172, 9, 199, 70)]
    )
    merged = merge_duplicates(detections, {0: [1, 2], 1: [0], 2: [0]}, truncated_mask=np.array([True, True, False]))
    assert merged.boxes.tolist() == [[100, 0, 230, 90]]


def test_tiled_detector_returns_nothing_for_empty_image():
    assert len(TiledDetector(PatchDetector(), 64)(np.zeros((300, 300, 3), np.uint8))) == 0
