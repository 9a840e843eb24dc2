from itertools import combinations
from pathlib import Path

import numpy as np
import pytest

from mmfruit.data.dataset import AnnotatedDataset
from mmfruit.data.label_checks import find_impossible_labels
from mmfruit.structures.annotations import Box, ImageRecord
from mmfruit.structures.box_ops import compute_iou

ROUND_BOXES = [("ripe", x, 300, x + 40, 340) for x in (100, 200, 300)]


def check_images(*boxes_by_image):
    records = [
        ImageRecord(Path(f"{index}.jpg"), 640, 480, tuple(Box(*box) for box in boxes))
        for index, boxes in enumerate(boxes_by_image)
    ]
    return find_impossible_labels(AnnotatedDataset(Path(), ("ripe", "unripe"), tuple(records)))


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([("unripe", 10, 10, 50, 50), ("ripe", 10, 11, 50, 50)], "two classes, ripe and unripe"),
        ([("ripe", 10, 10, 50, 50), ("ripe", 11, 10, 50, 50)], "two boxes of ripe"),
        ([("ripe", 10, 10, 11, 11)], "sliver"),
        ([("ripe", 10, 10, 100, 20)], "sliver"),
        ([("unripe", 0, 10, 4, 200)], "sliver"),
        ([("ripe", 1, 1, 640, 478)], "whole image"),
    ],
)
def test_impossible_label_is_named_with_its_image_and_box(boxes, message):
    (issue,) = check_images(ROUND_BOXES, boxes)
    assert message in issue.message
    assert (issue.file, issue.box) == (Path("1.jpg"), boxes[0][1:])


@pytest.mark.parametrize(
    "boxes",
    [
        [],
        [("ripe", 100, 300, 140, 340)],
        [("ripe", 10, 10, 50, 50), ("unripe", 18, 10, 58, 50)],
        [("ripe", 0, 10, 6, 70)],
        [("unripe", x, 10, x + 20, 210) for x in (50, 100, 150)],
        [("ripe", 0, 0, 640, 480, True, True), ("unripe", 0, 0, 640, 480, True, True)],
    ],
    ids=["background", "same box in another image", "occluded", "cut by border", "elongated class", "ignore region"],
)
def test_possible_label_is_accepted(boxes):
    assert check_images(ROUND_BOXES, boxes) == []


@pytest.mark.parametrize("seed", range(3))
def test_sweep_agrees_with_comparison_of_all_pairs(seed):
    corners = np.random.default_rng(seed).uniform([10, 10, 50, 50], [20, 20, 60, 60], (60, 4))
    expected_count = sum(compute_iou(first, second) >= 0.9 for first, second in combinations(corners, 2))
    assert len(check_images([("ripe", *box) for box in corners])) == expected_count > 0
