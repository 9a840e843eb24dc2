import numpy as np
import pytest

from helpers import CLASSES, make_image_evaluation
from mmfruit.evaluation.count_metrics import CountPairs, compute_count_errors, compute_count_mae
from mmfruit.evaluation.metrics import compute_metrics


def test_count_metrics_match_scikit_learn():
    reference = pytest.importorskip("sklearn.metrics")
    rng = np.random.default_rng(0)
    expected_counts = rng.integers(0, 9, (20, 2))
    predicted_counts = (expected_counts + rng.integers(-2, 4, (20, 2))).clip(0)
    evaluations = []
    for gt_counts, pred_counts in zip(expected_counts, predicted_counts, strict=True):
        gt_rows = [(label, 0, 0, 9, 9) for label in np.repeat(CLASSES, gt_counts)]
        pred_rows = [(label, 0.5, 0, 0, 9, 9) for label in np.repeat(CLASSES, pred_counts)]
        evaluations.append(make_image_evaluation(gt_rows, [*pred_rows, ("ripe", 0.49, 0, 0, 9, 9)]))

    metrics = compute_metrics(evaluations, 0.5)["count"]
    assert compute_count_mae(evaluations, 0.5) == metrics["mae"]
    for errors, weights in zip([metrics, *metrics["classes"].values()], [(1, 1), (1, 0), (0, 1)], strict=True):
        expected = expected_counts @ weights
        predicted = predicted_counts @ weights
        assert errors["mae"] == pytest.approx(reference.mean_absolute_error(expected, predicted))
        assert errors["rmse"] == pytest.approx(reference.root_mean_squared_error(expected, predicted))
        assert errors["r2"] == pytest.approx(reference.r2_score(expected, predicted))
        assert errors["bias"] == pytest.approx(predicted.mean() - expected.mean())


def test_count_errors_have_no_r2_for_equal_expected_counts():
    errors = compute_count_errors(CountPairs(np.array([2, 2]), np.array([1, 1])))
    assert errors == {"mean": 2, "mae": 1, "rmse": 1, "bias": -1, "r2": None}


def test_count_mae_omits_ignored_boxes_and_their_detections():
    gt_rows = [("ripe", 0, 0, 9, 9), ("ripe", 20, 0, 29, 9, True), ("ripe", 40, 0, 49, 9, True)]
    evaluation = make_image_evaluation(gt_rows, [("ripe", 0.9, 0, 0, 9, 9), ("ripe", 0.9, 20, 0, 29, 9)])
    assert compute_count_mae([evaluation], 0.5) == 0
