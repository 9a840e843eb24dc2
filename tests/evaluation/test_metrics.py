import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from coco_reference import compute_coco_ap
from helpers import CLASSES, make_image_evaluation, write_image
from mmfruit.evaluation.average_precision import RankedDetections
from mmfruit.evaluation.matching import compute_iou_matrix
from mmfruit.evaluation.metrics import compute_metrics
from mmfruit.visualization.detection_errors import build_error_overlays, draw_detection_errors

# Together: one true positive, one misclassification, one false negative and one false positive.
GT_ROWS = [("ripe", 0, 0, 20, 20), ("ripe", 100, 100, 150, 150), ("unripe", 130, 130, 330, 330)]
PRED_ROWS = [("ripe", 0.9, 0, 0, 20, 20), ("unripe", 0.8, 100, 100, 150, 150), ("ripe", 0.7, 500, 0, 550, 50)]


def make_random_boxes(rng, num_boxes):
    top_lefts = rng.uniform(0, 120, (num_boxes, 2))
    return np.hstack([top_lefts, top_lefts + rng.uniform(10, 70, (num_boxes, 2))]).astype(np.float32)


def make_random_evaluation(rng):
    gt_bboxes = make_random_boxes(rng, rng.integers(0, 9))
    gt_rows = []
    for box in gt_bboxes:
        label = str(rng.choice(CLASSES))
        is_crowd = bool(rng.random() < 0.15)
        gt_rows.append((label, *box.tolist(), is_crowd, is_crowd))
    jittered_boxes = np.repeat(gt_bboxes, 3, 0) + rng.normal(0, 2, (3 * len(gt_bboxes), 4))
    pred_bboxes = [*jittered_boxes, *make_random_boxes(rng, 3)]
    return make_image_evaluation(gt_rows, [(rng.choice(CLASSES), rng.random(), *box) for box in pred_bboxes])


@pytest.mark.parametrize("seed", range(8))
def test_average_precision_matches_pycocotools(seed):
    rng = np.random.default_rng(seed)
    evaluations = [make_random_evaluation(rng) for _ in range(10)]
    records = [evaluation.record for evaluation in evaluations]
    expected = compute_coco_ap(records, [evaluation.detections for evaluation in evaluations], CLASSES)
    metrics = compute_metrics(evaluations, 0.5)
    assert (metrics["ap50"], metrics["ap"]) == pytest.approx(expected, abs=1e-6)


def test_iou_matrix_matches_torchvision():
    first_boxes = make_random_boxes(np.random.default_rng(0), 30)
    second_boxes = make_random_boxes(np.random.default_rng(1), 30)
    expected = box_iou(torch.tensor(first_boxes), torch.tensor(second_boxes)).numpy()
    assert compute_iou_matrix(first_boxes, second_boxes) == pytest.approx(expected, abs=1e-6)


def test_metrics_have_no_limit_on_detections_per_image():
    boxes = [(x, y, x + 9, y + 9) for x in range(0, 400, 10) for y in range(0, 100, 10)]
    evaluation = make_image_evaluation([("ripe", *box) for box in boxes], [("ripe", 0.9, *box) for box in boxes])
    metrics = compute_metrics([evaluation], 0.5)
    assert (metrics["boxes"], metrics["ap50"], metrics["ap"], metrics["recall"]) == (400, 1, 1, 1)
    assert metrics["classes"]["unripe"]["ap"] is None


def test_metrics_are_zero_without_detections():
    metrics = compute_metrics([make_image_evaluation(GT_ROWS, [])], 0.5)
    assert (metrics["ap50"], metrics["ap"], metrics["recall"], metrics["precision"]) == (0, 0, 0, None)


def test_metrics_match_manual_calculation():
    evaluation = make_image_evaluation(GT_ROWS, [*PRED_ROWS, ("unripe", 0.1, 130, 130, 330, 330)])
    metrics = compute_metrics([evaluation], 0.5)
    assert metrics["confusion"] == [[1, 1, 0], [0, 0, 1], [1, 0, 0]]
    assert [metrics[key] for key in ("precision", "recall", "f1")] == pytest.approx([1 / 3] * 3)
    assert metrics["accuracy"] == 0.5
    assert [metrics["classes"][name]["ap50"] for name in CLASSES] == pytest.approx([51 / 101, 0.5])
    assert {kind: tuple(row.values()) for kind, row in metrics["recall_by_kind"].items()} == {
        "small": (1, 1),
        "medium": (0, 1),
        "large": (0, 1),
        "overlapping": (0, 2),
        "apart": (1, 1),
    }


@pytest.mark.parametrize("extra_pred_rows", [[], [("unripe", 0.95, 200, 200, 240, 240)]])
def test_metrics_exclude_ignored_ground_truth(extra_pred_rows):
    gt_rows = [GT_ROWS[0], ("unripe", 200, 200, 240, 240, True)]
    metrics = compute_metrics([make_image_evaluation(gt_rows, [PRED_ROWS[0], *extra_pred_rows])], 0.5)
    assert (metrics["boxes"], metrics["ap"], metrics["f1"]) == (1, 1, 1)


def test_best_threshold_maximizes_f1():
    assert RankedDetections([make_image_evaluation(GT_ROWS, PRED_ROWS)]).find_best_threshold() == pytest.approx(0.85)


def test_error_overlays_caption_each_kind_of_error():
    overlays = build_error_overlays(make_image_evaluation(GT_ROWS, PRED_ROWS), 0.5, CLASSES)
    captions = [overlay.caption for overlay in overlays]
    assert captions == ["", "ripe predicted as unripe", "false ripe 0.70", "missed unripe"]


def test_draw_detection_errors_ranks_images_and_replaces_earlier_ranking(tmp_path):
    no_errors = make_image_evaluation(GT_ROWS[:1], PRED_ROWS[:1], path=write_image(tmp_path / "x/a.jpg", (640, 480)))
    three_errors = make_image_evaluation(GT_ROWS, PRED_ROWS, path=write_image(tmp_path / "y/b.jpg", (640, 480)))
    one_error = make_image_evaluation(GT_ROWS[:1], [], path=write_image(tmp_path / "z/b.jpg", (640, 480)))
    draw_detection_errors([no_errors], 0.5, tmp_path / "drawn")
    draw_detection_errors([no_errors, one_error, three_errors], 0.5, tmp_path / "drawn")
    names = sorted(path.name.removesuffix(".drawn.jpg") for path in (tmp_path / "drawn").iterdir())
    assert names == ["worst-1-b", "worst-2-b", "worst-3-a"]
