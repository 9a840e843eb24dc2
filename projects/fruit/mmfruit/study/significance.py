"""Testing a study's claims against its runs."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from mmfruit.study.bootstrap import bootstrap_metric, sample_group_counts
from mmfruit.study.config import COST_METRICS, SIZE_METRICS, Claim, Study
from mmfruit.study.convergence import compute_doubling_gain, is_converged
from mmfruit.study.results import ResultsByRow, RunResult, TestResults

# The confidence interval is above zero.
SUPPORTED = "supported"
# It is below zero.
CONTRADICTED = "contradicted"
# It contains zero, or omits the variance between seeds.
UNCLEAR = "unclear"
# The rows are not comparable, or have not converged.
NO_VERDICT = "no verdict"

# The upper quantile of a two-sided 95% interval.
_UPPER_QUANTILE = 0.975


class ClaimResult(NamedTuple):
    """The outcome of testing a claim.

    Args:
        claim: The claim.
        verdict: `SUPPORTED`, `CONTRADICTED`, `UNCLEAR` or `NO_VERDICT`.
        note: The reason for the verdict, or a limit on it.
        difference: The metric of `claim.row` minus that of `claim.beats`.
        margin: Half the width of the difference's 95% confidence interval.
        contains_paper_difference: Whether that interval contains `claim.paper_difference`. None if the claim has
            none, or the interval omits the variance of training, or the rows start from different weights.
    """

    claim: Claim
    verdict: str
    note: str = ""
    difference: float | None = None
    margin: float | None = None
    contains_paper_difference: bool | None = None


class _VarianceComponent(NamedTuple):
    variance: float
    degrees_of_freedom: int


class RowComparator:
    """Compares rows that were tested on the same images, caching each run's bootstrap samples."""

    def __init__(self) -> None:
        self._bootstrap_cache: dict[tuple[int, str], tuple[TestResults, np.ndarray]] = {}

    def compare_rows(
        self, runs: Sequence[TestResults], baseline_runs: Sequence[TestResults], metric: str, same_weights: bool = False
    ) -> tuple[float, float]:
        """Estimate the difference between two rows, counting the variance over seeds and over test images.

        Args:
            runs: One row's results, by seed.
            baseline_runs: The other row's results, for the same seeds.
            metric: The metric to compare.
            same_weights: Whether both rows test the same checkpoints, which pairs their seeds.

        Returns:
            The mean difference over seeds, and half the width of its 95% confidence interval.
        """
        values = _list_values(runs, metric)
        baseline_values = _list_values(baseline_runs, metric)
        components = []
        if len(runs) > 1:
            components.append(_estimate_seed_variance(values, baseline_values, same_weights))
        if metric not in COST_METRICS:
            components.append(self._estimate_image_variance(runs, baseline_runs, metric))
        return float(values.mean() - baseline_values.mean()), _compute_margin(components)

    def compare_folds(
        self, runs: Sequence[TestResults], baseline_runs: Sequence[TestResults], metric: str
    ) -> tuple[float, float]:
        """Estimate the difference between two cross-validated rows.

        The variance over folds includes those of training and of the test images. A few stratified folds can still be
        more alike than random samples, so the interval is at least that of the test images alone.

        Args:
            runs: One row's results, by fold.
            baseline_runs: The other row's results, for the same folds.
            metric: The accuracy metric to compare.

        Returns:
            The mean difference over folds, and half the width of its 95% confidence interval.
        """
        pairs = list(zip(runs, baseline_runs, strict=True))
        if len(pairs) == 1:
            return self.compare_rows(runs, baseline_runs, metric)
        values = _list_values(runs, metric)
        baseline_values = _list_values(baseline_runs, metric)
        fold_margin = _compute_margin([_estimate_seed_variance(values, baseline_values, is_paired=True)])
        image_components = [self._estimate_image_variance([run], [baseline], metric) for run, baseline in pairs]
        # A fold of one group, such as one orchard, gives no estimate.
        finite_components = [component for component in image_components if np.isfinite(component.variance)]
        image_margin = _compute_margin(finite_components) / len(pairs)
        return float(values.mean() - baseline_values.mean()), max(fold_margin, image_margin)

    def _estimate_image_variance(
        self, runs: Sequence[TestResults], baseline_runs: Sequence[TestResults], metric: str
    ) -> _VarianceComponent:
        num_groups = max(runs[0].groups) + 1
        if num_groups == 1:
            # All bootstrap samples of one group are identical, so they give no estimate.
            return _VarianceComponent(np.inf, 1)
        samples = np.mean([self._get_bootstrap_samples(run, metric) for run in runs], 0)
        baseline_samples = np.mean([self._get_bootstrap_samples(run, metric) for run in baseline_runs], 0)
        bootstrap_variance = np.nanvar(samples - baseline_samples, ddof=1)
        return _VarianceComponent(bootstrap_variance * num_groups / (num_groups - 1), num_groups - 1)

    def _get_bootstrap_samples(self, run: TestResults, metric: str) -> np.ndarray:
        key = (id(run), metric)
        if key not in self._bootstrap_cache:
            group_counts = sample_group_counts(max(run.groups) + 1)
            # The entry references `run`, so that its `id` cannot be reused.
            self._bootstrap_cache[key] = (run, bootstrap_metric(run, metric, group_counts))
        return self._bootstrap_cache[key][1]


def _list_values(runs: Sequence[TestResults], metric: str) -> np.ndarray:
    return np.array([run.figures[metric] for run in runs], float)


def _estimate_seed_variance(values: np.ndarray, baseline_values: np.ndarray, is_paired: bool) -> _VarianceComponent:
    num_seeds = len(values)
    if is_paired:
        return _VarianceComponent(np.var(values - baseline_values, ddof=1) / num_seeds, num_seeds - 1)
    return _VarianceComponent((values.var(ddof=1) + baseline_values.var(ddof=1)) / num_seeds, 2 * num_seeds - 2)


def _compute_margin(components: Sequence[_VarianceComponent]) -> float:
    total_variance = float(sum(component.variance for component in components))
    if total_variance in {0, np.inf}:
        return total_variance
    # The Welch-Satterthwaite equation.
    degrees_of_freedom = total_variance**2 / sum(variance**2 / degrees for variance, degrees in components)
    return float(stdtrit(degrees_of_freedom, _UPPER_QUANTILE) * total_variance**0.5)


def decide_verdict(difference: float, margin: float) -> str:
    """Classify a confidence interval.

    Args:
        difference: Its center, positive if the claim holds.
        margin: Half its width.

    Returns:
        `SUPPORTED`, `CONTRADICTED` or `UNCLEAR`.
    """
    if difference > margin:
        return SUPPORTED
    return CONTRADICTED if difference < -margin else UNCLEAR


def group_by_row(study: Study, runs: Collection[RunResult]) -> ResultsByRow:
    """Index runs by row name and seed.

    Args:
        study: The study, which gives the rows and their order.
        runs: Its finished runs.

    Returns:
        An entry for every row, empty if it has no run.
    """
    return {name: {run.seed: run for run in runs if run.row == name} for name in study.rows}


def evaluate_claims(study: Study, results: ResultsByRow) -> list[ClaimResult]:
    """Test each claim on the seeds or folds that both of its rows have.

    Args:
        study: The study.
        results: Its finished runs.

    Returns:
        One result per claim, in the study's order.
    """
    comparator = RowComparator()
    return [_evaluate_claim(claim, study, results, comparator) for claim in study.claims]


def _evaluate_claim(claim: Claim, study: Study, results: ResultsByRow, comparator: RowComparator) -> ClaimResult:
    seeds = sorted(results[claim.row].keys() & results[claim.beats].keys())
    if not seeds:
        return ClaimResult(claim, NO_VERDICT, f"the two rows have no finished {study.run_noun} in common")
    pairs = [(results[claim.row][seed], results[claim.beats][seed]) for seed in seeds]
    if study.has_folds:
        # A rare class or size can be absent from a fold.
        pairs = [pair for pair in pairs if any(_has_metric(run, claim.on) for run in pair)]
    if not (pairs and all(_has_metric(run, claim.on) for pair in pairs for run in pair)):
        cause = "a run has not been timed" if claim.on == "fps" else "a run has no such metric on these test images"
        return ClaimResult(claim, NO_VERDICT, cause)
    runs, baseline_runs = zip(*pairs, strict=True)
    test_results = [run.evidence for run in runs]
    baseline_results = [run.evidence for run in baseline_runs]
    if study.has_folds and claim.on not in COST_METRICS:
        difference, margin = comparator.compare_folds(test_results, baseline_results, claim.on)
    else:
        trained_row_names = {study.rows[name].weights_of or name for name in (claim.row, claim.beats)}
        same_weights = len(trained_row_names) == 1
        difference, margin = comparator.compare_rows(test_results, baseline_results, claim.on, same_weights)

    if claim.on in SIZE_METRICS:
        # A size is exact, and independent of training. An equal size is not a smaller one.
        return ClaimResult(claim, SUPPORTED if difference < 0 else CONTRADICTED, "exact", difference, 0)
    result = ClaimResult(claim, decide_verdict(difference, margin), "", difference, margin)
    if claim.on == "fps":
        return _qualify_speed_verdict(result, [*runs, *baseline_runs], study.run_noun)
    result = _qualify_accuracy_verdict(result, [*runs, *baseline_runs], study.run_noun)
    if result.verdict != NO_VERDICT and (note := _describe_unconverged_rows(claim, results)):
        return result._replace(verdict=NO_VERDICT, note=note)
    return result


def _has_metric(run: RunResult, metric: str) -> bool:
    return run.evidence.figures.get(metric) is not None


def _qualify_speed_verdict(result: ClaimResult, runs: Sequence[RunResult], run_noun: str) -> ClaimResult:
    """Withdraw the verdict of `result` where `runs`, which are those of both rows, cannot support one."""
    if not all(run.export_backend for run in runs):
        return result._replace(verdict=NO_VERDICT, note="not timed from an export", margin=None)
    if len({(run.machine, run.export_backend) for run in runs}) > 1:
        return result._replace(verdict=NO_VERDICT, note="timed on different machines", margin=None)
    if len({run.seed for run in runs}) == 1:
        return result._replace(verdict=UNCLEAR, note=f"one {run_noun}: timing variance is not measured", margin=None)
    return result


def _qualify_accuracy_verdict(result: ClaimResult, runs: Sequence[RunResult], run_noun: str) -> ClaimResult:
    """Like `_qualify_speed_verdict`. Where the interval is complete, it is also compared with the paper's gain."""
    if len({run.starts_from for run in runs}) > 1:
        return result._replace(verdict=NO_VERDICT, note="the rows start from different weights")
    if len({run.seed for run in runs}) == 1:
        return result._replace(verdict=UNCLEAR, note=f"one {run_noun}: training variance is not measured")
    paper_difference = result.claim.paper_difference
    if paper_difference is None or result.difference is None or result.margin is None:
        return result
    return result._replace(contains_paper_difference=abs(paper_difference - result.difference) <= result.margin)


def _describe_unconverged_rows(claim: Claim, results: ResultsByRow) -> str | None:
    runs_by_row = {name: results[name].values() for name in (claim.row, claim.beats)}
    if any(compute_doubling_gain(runs) is None for runs in runs_by_row.values()):
        return "convergence is not tested"
    row_names = [name for name, runs in runs_by_row.items() if not is_converged(runs)]
    return f"not converged: {', '.join(row_names)}" if row_names else None
