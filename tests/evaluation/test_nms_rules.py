from dataclasses import replace

import numpy as np
import pytest

from helpers import make_image_evaluation
from mmfruit.evaluation.nms_rules import compute_ap_by_nms

BOX = (0, 0, 50, 50)
# The higher score has the wrong class, so only a second label is a true positive.
EXPECTED_AP = {"one box per fruit": {"ap50": 0, "ap": 0}, "per class": {"ap50": 1, "ap": 1}}


def test_ap_by_nms_adds_second_label_from_class_scores():
    evaluation = make_image_evaluation([("ripe", *BOX)], [("unripe", 0.6, *BOX)])
    detections = replace(evaluation.detections, class_scores=np.array([[0.3, 0.6]], np.float32))
    assert compute_ap_by_nms([replace(evaluation, detections=detections)], class_agnostic_nms=True) == EXPECTED_AP


def test_ap_by_nms_suppresses_second_label_of_per_class_detector():
    evaluation = make_image_evaluation([("ripe", *BOX)], [("unripe", 0.6, *BOX), ("ripe", 0.3, 1, 0, 50, 50)])
    assert compute_ap_by_nms([evaluation], class_agnostic_nms=False) == EXPECTED_AP


def test_ap_by_nms_has_no_per_class_value_without_class_scores():
    evaluation = make_image_evaluation([("ripe", *BOX)], [("ripe", 0.6, *BOX)])
    average_precisions = compute_ap_by_nms([evaluation], class_agnostic_nms=True)
    assert average_precisions["one box per fruit"] == pytest.approx({"ap50": 1, "ap": 1})
    assert average_precisions["per class"] is None
