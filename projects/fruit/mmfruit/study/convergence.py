"""The convergence test: what a row gained on val by training for its budget instead of for half of it.

One run's curve cannot show this, because a decaying learning rate raises its last epochs whatever the budget.
"""

from collections.abc import Collection
from statistics import mean

from mmfruit.study.results import History, RunResult

# A converged row gains at most this much of the mean of val AP50 and AP.
MAX_DOUBLING_GAIN = 0.01
# Below this mean of val AP50 and AP, a row gains little because it has not started to learn.
_MIN_VAL_SCORE = 0.1


def compute_doubling_gain(runs: Collection[RunResult]) -> float | None:
    """Compare a row's runs with their half-budget runs.

    Args:
        runs: One row's runs.

    Returns:
        The mean gain in the best val score, or None unless there are runs and each has a half-budget run.
    """
    gains = [
        _compute_best_score(run.history) - _compute_best_score(run.half_budget_history)
        for run in runs
        if run.half_budget_history
    ]
    return mean(gains) if gains and len(gains) == len(runs) else None


def is_converged(runs: Collection[RunResult]) -> bool:
    """Return whether one row's `runs` pass the convergence test. Runs without half-budget runs do not."""
    gain = compute_doubling_gain(runs)
    if gain is None:
        return False
    return gain <= MAX_DOUBLING_GAIN and min(_compute_best_score(run.history) for run in runs) >= _MIN_VAL_SCORE


def _compute_best_score(history: History) -> float:
    """Return the mean of val AP50 and AP of the checkpoint that is tested."""
    return max((entry["ap50"] + entry["ap"]) / 2 for entry in history)
