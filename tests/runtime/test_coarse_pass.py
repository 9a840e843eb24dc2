import cv2
import numpy as np
import pytest

import mmfruit
from mmfruit.pretrained import resolve_weights_path
from mmfruit.runtime.auto_tiling import AutoTiledDetector
from patch_detector import PatchDetector


class RangeLimitedDetector(PatchDetector):
    """Boxes only the left part of an object that is wider than `max_train_box_size` at the input size."""

    max_train_box_size = 60

    def _detect_patches(self, values):
        detections = super()._detect_patches(values)
        max_width = self.max_train_box_size * max(values.shape) / self.input_size
        detections.boxes[:, 2] = np.minimum(detections.boxes[:, 2], detections.boxes[:, 0] + max_width)
        return detections


def draw_patches(boxes):
    image = np.zeros((150, 200, 3), np.uint8)
    for index, (x0, y0, x1, y1) in enumerate(boxes):
        image[y0:y1, x0:x1] = index + 1
    return image


def test_coarse_pass_completes_large_box_and_keeps_one_box_per_smaller_object():
    expected_boxes = [[0, 0, 110, 110], [120, 0, 170, 50], [130, 100, 144, 114]]
    image = draw_patches(expected_boxes)
    detector = AutoTiledDetector(RangeLimitedDetector())
    assert RangeLimitedDetector()(image).boxes.tolist() != expected_boxes
    assert detector(image).boxes.tolist() == expected_boxes
    assert [result.boxes.tolist() for result in detector.stream([image])] == [expected_boxes]


def test_coarse_pass_is_skipped_for_objects_in_trained_range(monkeypatch):
    detector = AutoTiledDetector(RangeLimitedDetector())
    monkeypatch.setattr("mmfruit.runtime.coarse_pass.CoarsePass.refine", None)
    assert len(detector(draw_patches([[0, 0, 50, 50]]))) == 1


@pytest.mark.parametrize("suffix", [".onnx", ".pth"])
def test_with_input_size_runs_network_at_that_size(synthetic_dataset, suffix):
    detector = mmfruit.load(resolve_weights_path("fruit", suffix), device="cpu", tile=False)
    assert detector.max_train_box_size == 150
    image = cv2.imread(str(synthetic_dataset / "train/0000.jpg"))
    original_scores = detector(image, 0.05).scores
    assert not np.array_equal(detector.with_input_size(320)(image, 0.05).scores, original_scores)
    np.testing.assert_array_equal(detector(image, 0.05).scores, original_scores)
