"""A run's metrics on bootstrap samples of its test images. S is the number of samples, and G of image groups."""

import numpy as np
from scipy.sparse import coo_array

from mmfruit.evaluation.average_precision import interpolate_precision
from mmfruit.evaluation.matching import IOU_THRESHOLDS
from mmfruit.study.results import TestResults

_NUM_BOOTSTRAP_SAMPLES = 400


def sample_group_counts(num_groups: int, num_samples: int = _NUM_BOOTSTRAP_SAMPLES) -> np.ndarray:
    """Sample groups with replacement. The seed is fixed, so that the samples of any two runs are paired.

    Args:
        num_groups: G.
        num_samples: S.

    Returns:
        (S, G) float32, how many times each sample contains each group.
    """
    probabilities = np.full(num_groups, 1 / num_groups)
    return np.random.default_rng(0).multinomial(num_groups, probabilities, num_samples).astype(np.float32)


def bootstrap_metric(test_results: TestResults, metric: str, group_counts: np.ndarray) -> np.ndarray:
    """Compute one metric on each bootstrap sample.

    Args:
        test_results: One run's results.
        metric: A ratio metric, or `ap50` or `ap`, optionally followed by `.CLASS`.
        group_counts: (S, G), from `sample_group_counts`.

    Returns:
        (S,), with NaN where the metric's denominator is zero.
    """
    group_ids = np.array(test_results.groups)
    if metric in test_results.tallies:
        image_numerators, image_denominators = test_results.tallies[metric]
        numerators = _sum_over_samples(image_numerators, group_ids, group_counts)
        denominators = _sum_over_samples(image_denominators, group_ids, group_counts)
        return numerators / np.where(denominators > 0, denominators, np.nan)

    base_metric, _, class_name = metric.partition(".")
    num_thresholds = 1 if base_metric == "ap50" else len(IOU_THRESHOLDS)
    rankings = [test_results.rankings[class_name]] if class_name else test_results.rankings.values()
    class_aps = [_bootstrap_class_ap(ranking, group_ids, group_counts, num_thresholds) for ranking in rankings]
    return np.ma.masked_invalid(class_aps).mean(0).filled(np.nan)


def _sum_over_samples(image_values: list[int], group_ids: np.ndarray, group_counts: np.ndarray) -> np.ndarray:
    """Return (S,), the sum of `image_values` over the images of each sample."""
    group_sums = np.bincount(group_ids, image_values)
    return group_counts @ group_sums


def _bootstrap_class_ap(
    ranking: dict[str, list[int]], group_ids: np.ndarray, group_counts: np.ndarray, num_thresholds: int
) -> np.ndarray:
    """Return (S,), one class's AP averaged over the first `num_thresholds` IoU thresholds."""
    num_gts = _sum_over_samples(ranking["fruit"], group_ids, group_counts)
    detection_group_ids = group_ids[ranking["photo"]]
    true_positive_bits = np.array(ranking["hit"], int)
    ignored_bits = np.array(ranking["ignored"], int)

    ap_sum = np.zeros(len(group_counts))
    for threshold_index in range(num_thresholds):
        threshold_bit = 1 << threshold_index
        true_positive_mask = (true_positive_bits & threshold_bit) != 0
        valid_mask = (ignored_bits & threshold_bit) == 0
        cumulative_true_positives = group_counts[:, detection_group_ids[true_positive_mask]].cumsum(1)
        cumulative_detections = _accumulate_detections(
            true_positive_mask, valid_mask, detection_group_ids, group_counts
        )
        precisions = interpolate_precision(cumulative_true_positives, cumulative_detections, num_gts.clip(1))
        ap_sum += precisions.mean(1)
    return np.where(num_gts > 0, ap_sum / num_thresholds, np.nan)


def _accumulate_detections(
    true_positive_mask: np.ndarray, valid_mask: np.ndarray, detection_group_ids: np.ndarray, group_counts: np.ndarray
) -> np.ndarray:
    """Return (S, T), each sample's number of valid detections up to each of the T true positives."""
    # Precision matters only at true positives, so each detection is binned with the first one at or after it.
    bin_indices = np.cumsum(true_positive_mask) - true_positive_mask
    shape = (true_positive_mask.sum() + 1, group_counts.shape[1])
    detections_by_bin_and_group = coo_array((valid_mask.astype(np.float32), (bin_indices, detection_group_ids)), shape)
    # The last bin holds the detections after the last true positive.
    detections_by_bin_and_sample = detections_by_bin_and_group.tocsr()[:-1] @ group_counts.T
    return detections_by_bin_and_sample.cumsum(0).T
