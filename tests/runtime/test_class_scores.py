from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import mmfruit
from helpers import make_detections
from mmfruit.apis.class_scores import look_up_class_scores
from mmfruit.runtime.backends import list_installed_backends
from mmfruit.runtime.tiled_detector import TiledDetector
from patch_detector import PatchDetector

STORED_DIRECTORY = Path(__file__).parents[1] / "stored/format-1"
IMAGE_PATH = STORED_DIRECTORY / "scene.jpg"
DETECTIONS = replace(
    make_detections([("ripe", 0.75, 0, 0, 10, 10), ("unripe", 0.125, 20, 0, 30, 10)]),
    class_scores=np.array([[0.75, 0.25], [0, 0.125]], np.float32),
)


def test_probabilities_are_normalized_class_scores_and_follow_indexing():
    assert DETECTIONS.probabilities.tolist() == [[0.75, 0.25], [0, 1]]
    assert DETECTIONS[np.array([1, 0])].class_scores.tolist() == [[0, 0.125], [0.75, 0.25]]
    assert DETECTIONS.filter_by_score(0.9).probabilities.shape == (0, 2)
    assert DETECTIONS.to_supervision()[1:]["probabilities"].tolist() == [[0, 1]]


def test_class_scores_default_to_score_of_label():
    detections = make_detections([("unripe", 0.5, 0, 0, 1, 1), ("ripe", 0, 0, 0, 1, 1)])
    assert detections.class_scores.tolist() == [[0, 0.5], [0, 0]]
    assert detections.probabilities.tolist() == [[0, 1], [0.5, 0.5]]


@pytest.mark.parametrize(("min_score", "expected_count"), [(0, 3), (0.25, 2), (0.5, 1), (0.9, 0)])
def test_expand_classes_gives_one_detection_per_box_and_class(min_score, expected_count):
    expected = [("ripe", 0.75, [0, 0, 10, 10]), ("unripe", 0.25, [0, 0, 10, 10]), ("unripe", 0.125, [20, 0, 30, 10])]
    expanded = DETECTIONS.expand_classes(min_score)
    assert list(expanded) == expected[:expected_count]
    # These hold one box under two labels, as after per-class NMS.
    assert list(expanded.expand_classes(min_score)) == expected[:expected_count]


def test_look_up_class_scores_separates_adjacent_scores_and_keeps_unmatched_detection():
    next_score = np.nextafter(np.float32(0.5), np.float32(1))
    prior_scores = torch.tensor([[0.5, 0.25], [next_score, 0.125], [0.0625, 0.375]])
    detections = make_detections([("ripe", score, 0, 0, 1, 1) for score in (next_score, 0.5, 0.25)])
    assert look_up_class_scores(detections, prior_scores).tolist() == [[next_score, 0.125], [0.5, 0.25], [0.25, 0]]


@pytest.mark.parametrize("name", ["fruitnet", "mobilenetv3-rfb-sam-ssd", "yolov5s-bqc"])
def test_stored_export_has_class_scores_of_checkpoint(name):
    expected = mmfruit.load(STORED_DIRECTORY / f"{name}.pth", device="cpu", tile=False)(IMAGE_PATH, 0.01)
    assert (expected.class_scores > 0).all()
    assert expected.class_scores.max(1).tolist() == expected.scores.tolist()
    assert expected.probabilities.argmax(1).tolist() == expected.class_ids.tolist()
    for backend_name in list_installed_backends():
        detector = mmfruit.load(STORED_DIRECTORY / f"{name}.onnx", engine=backend_name, tile=False)
        assert detector(IMAGE_PATH, 0.01).class_scores[:3] == pytest.approx(expected.class_scores[:3], rel=0.01)
        assert detector(IMAGE_PATH, 1).class_scores.shape == (0, 2)


def test_rewritten_export_opens_with_scores_of_labels_only():
    model = onnx.load_model(STORED_DIRECTORY / "fruitnet.onnx")
    top_k_index, top_k = next((index, node) for index, node in enumerate(model.graph.node) if node.op_type == "TopK")
    identity = onnx.helper.make_node("Identity", top_k.input[:1], ["copied_scores"])
    top_k.input[0] = "copied_scores"
    model.graph.node.insert(top_k_index, identity)
    onnx.save_model(model, "rewritten.onnx")
    assert set(mmfruit.load("rewritten.onnx")(IMAGE_PATH, 0.01).probabilities.flat) == {0, 1}


def test_tiled_detector_keeps_class_scores_of_each_object():
    class ValueDetector(PatchDetector):
        """The second class's score is a hundredth of the object's pixel value."""

        def _detect_patches(self, values):
            detections = super()._detect_patches(values)
            x, y = detections.boxes[:, :2].astype(int).T
            return replace(detections, class_scores=np.column_stack([detections.scores, values[y, x] / 100]))

    image = np.zeros((300, 700, 3), np.uint8)
    for value in range(1, 11):
        image[120:150, 60 * value : 60 * value + 40] = value
    detections = TiledDetector(ValueDetector())(image)
    assert len(detections) == 10
    assert detections.class_scores[:, 0].tolist() == detections.scores.tolist()
    assert detections.class_scores[:, 1] == pytest.approx(detections.boxes[:, 0] / 6000)
