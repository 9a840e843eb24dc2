from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from helpers import make_detections
from mmfruit.evaluation.label_errors import find_suspects
from mmfruit.structures.annotations import Box, ImageRecord

BOX = (100, 100, 140, 140)


def rank_image(gt_boxes, detections):
    record = ImageRecord(Path("a.jpg"), 640, 480, tuple(Box(*box) for box in gt_boxes))
    return find_suspects([record], [detections], 0.5)


@pytest.mark.parametrize(
    ("gt_boxes", "rows", "expected"),
    [
        ([], [], []),
        ([("ripe", *BOX)], [], []),
        ([("ripe", *BOX)], [("ripe", 0.9, *BOX)], []),
        ([], [("ripe", 0.2, *BOX)], []),
        ([], [("ripe", 0.9, *BOX)], [("missing_box", BOX, "ripe")]),
        ([], [("ripe", 0.9, *BOX), ("unripe", 0.8, *BOX)], [("missing_box", BOX, "ripe")]),
        ([("unripe", *BOX)], [("ripe", 0.9, *BOX)], [("wrong_class", BOX, "ripe")]),
        ([("ripe", 85, 85, 155, 155)], [("ripe", 0.9, *BOX)], [("loose_box", (85, 85, 155, 155), "ripe")]),
        ([("unripe", *BOX, True)], [("ripe", 0.9, *BOX)], []),
        ([("ripe", 0, 0, 400, 400, True, True)], [("ripe", 0.9, *BOX)], []),
        ([("other", *BOX)], [("ripe", 0.9, *BOX)], []),
        (
            [("ripe", 118, 100, 158, 140)],
            [("ripe", 0.9, *BOX), ("ripe", 0.6, 118, 100, 158, 140)],
            [("missing_box", BOX, "ripe")],
        ),
    ],
    ids=[
        "background",
        "false negative",
        "correct",
        "low score",
        "missing",
        "missing, with NMS per class",
        "wrong class",
        "loose",
        "difficult",
        "crowd",
        "class that the model lacks",
        "missing beside a label",
    ],
)
def test_find_suspects_scores_only_errors_high(gt_boxes, rows, expected):
    suspects = [suspect for suspect in rank_image(gt_boxes, make_detections(rows)) if suspect.score >= 0.25]
    assert [(suspect.kind, suspect.box[1:5], suspect.suggested_box.label) for suspect in suspects] == expected


def test_wrong_class_ranks_by_ratio_of_class_scores():
    other_box = (300, 100, 340, 140)
    detections = make_detections([("ripe", 0.8, *BOX), ("ripe", 0.6, *other_box)])
    detections = replace(detections, class_scores=np.array([[0.8, 0.7], [0.6, 0.05]]))
    first, second = rank_image([("unripe", *BOX), ("unripe", *other_box)], detections)
    assert (first.box[1:5], second.box[1:5]) == (other_box, BOX)
    assert first.score > 0.5 > second.score
