"""A study's tables and their notes, independent of the output format."""

from collections.abc import Iterator, Sequence
from statistics import mean, stdev
from typing import NamedTuple

from mmfruit.study.config import COST_METRICS, PER_CLASS_METRICS, SIZE_METRICS, Study
from mmfruit.study.convergence import MAX_DOUBLING_GAIN, compute_doubling_gain, is_converged
from mmfruit.study.results import ResultsByRow, RunResult
from mmfruit.study.significance import ClaimResult

# The header, then the rows.
type Table = list[list[str]]

CLAIMS_TITLE = "Claims"
_ACCURACY_METRICS = (*PER_CLASS_METRICS, "accuracy")
_UNCONVERGED_MARKER = "†"
_GAIN_HEADING = "doubling gain"
_PAPER_HEADING = "paper in interval"
# Columns that are the same for every seed, and the `RunResult` field of each.
_ATTRIBUTE_FIELDS = {"starts from": "starts_from", "input": "input_size", "NMS": "nms"}


class _MetricFormat(NamedTuple):
    heading: str
    scale: float = 100
    decimals: int = 1

    def format_value(self, value: float, sign: str = "") -> str:
        return f"{self.scale * value:{sign}.{self.decimals}f}"


_METRIC_FORMATS = {
    "ap50": _MetricFormat("AP50"),
    "ap": _MetricFormat("AP"),
    "f1": _MetricFormat("F1"),
    "parameters": _MetricFormat("parameters (M)", scale=1e-6, decimals=2),
    "macs": _MetricFormat("MACs (G)", scale=1e-9, decimals=2),
    "file_mb": _MetricFormat("file (MB)", scale=1),
    "fps": _MetricFormat("FPS", scale=1),
}


def _get_metric_format(metric: str) -> _MetricFormat:
    base_metric, _, class_name = metric.partition(".")
    metric_format = _METRIC_FORMATS.get(base_metric, _MetricFormat(base_metric.replace("_", ", ")))
    return metric_format._replace(heading=f"{metric_format.heading} {class_name}".strip())


def compute_mean_and_std(runs: Sequence[RunResult], metric: str) -> tuple[float | None, float | None]:
    """Aggregate a metric over seeds or folds.

    Args:
        runs: One row's runs.
        metric: The metric's name.

    Returns:
        The mean, or None without values; and the sample standard deviation, or None with fewer than two.
    """
    values = [value for run in runs if (value := run.evidence.figures.get(metric)) is not None]
    return mean(values) if values else None, stdev(values) if len(values) > 1 else None


def _format_metric_cell(runs: Sequence[RunResult], metric: str) -> str:
    metric_format = _get_metric_format(metric)
    mean_value, std = compute_mean_and_std(runs, metric)
    if mean_value is None:
        return "-"
    if std is None or metric in SIZE_METRICS:
        return metric_format.format_value(mean_value)
    return f"{metric_format.format_value(mean_value)} ± {metric_format.format_value(std)}"


def _list_runs(results: ResultsByRow) -> list[RunResult]:
    return [run for runs_by_seed in results.values() for run in runs_by_seed.values()]


def _list_class_metrics(results: ResultsByRow) -> list[str]:
    # A fold can lack a class.
    class_names = dict.fromkeys(name for run in _list_runs(results) for name in run.evidence.rankings)
    return [f"{base_metric}.{class_name}" for base_metric in ("ap50", "ap") for class_name in class_names]


def _get_row_attributes(runs: Sequence[RunResult]) -> dict[str, object]:
    return {heading: getattr(runs[0], field) if runs else "-" for heading, field in _ATTRIBUTE_FIELDS.items()}


def _is_unconverged(runs: Sequence[RunResult]) -> bool:
    return bool(runs) and not is_converged(runs)


def build_tables(study: Study, results: ResultsByRow, claim_results: Sequence[ClaimResult]) -> dict[str, Table]:
    """Format the results for reading.

    Args:
        study: The study.
        results: Its finished runs, at least one.
        claim_results: The evaluated claims. Without any, their table is omitted.

    Returns:
        The tables by title.
    """
    run_headings = ["starts from", f"{study.run_noun}s", _GAIN_HEADING]
    tables = {
        "Accuracy": _build_metric_table(results, _ACCURACY_METRICS, run_headings),
        "By class": _build_metric_table(results, _list_class_metrics(results), []),
        "Size and speed": _build_metric_table(results, COST_METRICS, ["input", "NMS"]),
    }
    if claim_results:
        claim_rows = [format_claim_cells(claim_result) for claim_result in claim_results]
        tables[CLAIMS_TITLE] = [list(claim_rows[0]), *(list(cells.values()) for cells in claim_rows)]
    return tables


def _build_metric_table(results: ResultsByRow, metrics: Sequence[str], attribute_headings: Sequence[str]) -> Table:
    table = [["row", *attribute_headings, *(_get_metric_format(metric).heading for metric in metrics)]]
    for name, runs_by_seed in results.items():
        runs = list(runs_by_seed.values())
        label = f"{name} {_UNCONVERGED_MARKER}" if _is_unconverged(runs) else name
        gain = compute_doubling_gain(runs)
        gain_cell = "-" if gain is None else _MetricFormat(_GAIN_HEADING).format_value(gain, sign="+")
        attributes = _get_row_attributes(runs) | {"seeds": len(runs), "folds": len(runs), _GAIN_HEADING: gain_cell}
        attribute_cells = [str(attributes[heading]) for heading in attribute_headings]
        metric_cells = [_format_metric_cell(runs, metric) for metric in metrics]
        table.append([label, *attribute_cells, *metric_cells])
    return table


def format_claim_cells(claim_result: ClaimResult) -> dict[str, str]:
    """Format one row of the claims table.

    Args:
        claim_result: The evaluated claim.

    Returns:
        The cells by heading.
    """
    claim, verdict, note, difference, margin, contains_paper_difference = claim_result
    metric_format = _get_metric_format(claim.on)
    interval_cell = "-"
    if difference is not None and margin is not None and claim.on not in SIZE_METRICS:
        lower_bound = metric_format.format_value(difference - margin, sign="+")
        upper_bound = metric_format.format_value(difference + margin, sign="+")
        interval_cell = f"{lower_bound} to {upper_bound}"
    return {
        "claim": f"{claim.row} beats {claim.beats}",
        "on": metric_format.heading,
        "paper": claim.paper,
        "difference": "-" if difference is None else metric_format.format_value(difference, sign="+"),
        "95% interval": interval_cell,
        _PAPER_HEADING: {True: "yes", False: "no", None: "-"}[contains_paper_difference],
        "verdict": verdict,
        "note": note,
    }


def build_rows_csv(results: ResultsByRow) -> Iterator[list[object]]:
    """Build `rows.csv`: unrounded, with ratios from 0 to 1, and a column for each standard deviation.

    Args:
        results: The finished runs, at least one.

    Returns:
        The header, then one line per row.
    """
    metrics = [*_ACCURACY_METRICS, *_list_class_metrics(results), *COST_METRICS]
    metric_headings = [heading for metric in metrics for heading in (metric, f"{metric} sd")]
    yield ["row", "seeds", *_ATTRIBUTE_FIELDS, "still improving", *metric_headings, _GAIN_HEADING]
    for name, runs_by_seed in results.items():
        runs = list(runs_by_seed.values())
        values = [value for metric in metrics for value in compute_mean_and_std(runs, metric)]
        attributes = _get_row_attributes(runs).values()
        yield [name, len(runs), *attributes, _is_unconverged(runs), *values, compute_doubling_gain(runs)]


def build_claims_csv(claim_results: Sequence[ClaimResult]) -> Iterator[list[object]]:
    """Build `claims.csv`, unrounded.

    Args:
        claim_results: The evaluated claims.

    Returns:
        The header, then one line per claim.
    """
    yield ["row", "beats", "on", "paper", "difference", "margin", "verdict", "note", _PAPER_HEADING]
    for claim, verdict, note, difference, margin, is_in_interval in claim_results:
        yield [claim.row, claim.beats, claim.on, claim.paper, difference, margin, verdict, note, is_in_interval]


def build_notes(study: Study, results: ResultsByRow) -> list[str]:
    """Describe the method, and the limits of these results.

    Args:
        study: The study.
        results: Its finished runs, at least one.

    Returns:
        One paragraph per note.
    """
    noun = study.run_noun
    num_leaked_images = _list_runs(results)[0].leaked_photos
    notes = [
        *describe_setting(study, results),
        f"A cell is the mean ± the standard deviation over {noun}s. A difference is the first row minus the second. "
        "Its interval includes the variance over training runs and over images.",
        "The doubling gain is what a row gained over a run of half the epochs, in the mean of val AP50 and AP.",
    ]
    if num_leaked_images:
        notes.append(f"{num_leaked_images} test images have a near-duplicate in train or val, which biases every row.")
    if any(len(runs_by_seed) == 1 for runs_by_seed in results.values()):
        notes.append(f"For a row with one {noun}, training variance is not measured.")
    if any(_is_unconverged(list(runs_by_seed.values())) for runs_by_seed in results.values()):
        notes.append(
            f"{_UNCONVERGED_MARKER} Not converged: its doubling gain is above {100 * MAX_DOUBLING_GAIN:.1f} or not "
            "measured, or it has not started to learn. Its accuracy gets no verdict."
        )
    return notes


def describe_setting(study: Study, results: ResultsByRow) -> list[str]:
    """Describe how the rows were trained, tested and timed.

    Args:
        study: The study.
        results: Its finished runs, at least one.

    Returns:
        One paragraph for each of the three.
    """
    runs = _list_runs(results)
    return [_describe_training(study), _describe_test_images(study, runs), _describe_timing(runs)]


def _describe_test_images(study: Study, runs: Sequence[RunResult]) -> str:
    fold_group_ids = {run.seed if study.has_folds else 0: run.evidence.groups for run in runs}.values()
    num_images = sum(map(len, fold_group_ids))
    num_groups = sum(max(group_ids) + 1 for group_ids in fold_group_ids)
    folds = f", in {len(fold_group_ids)} of {study.num_seeds} folds" if study.has_folds else ""
    return f"Metrics are from {num_images} test images in {num_groups} groups of near-duplicates{folds}."


def _describe_timing(runs: Sequence[RunResult]) -> str:
    sources = {
        f"exports in {run.export_backend}, on {run.machine}" if run.export_backend else f"PyTorch, {run.machine}"
        for run in runs
        if run.machine
    }
    return f"FPS is at batch size 1: {'; '.join(sorted(sources))}." if sources else "FPS has not been measured."


def _describe_training(study: Study) -> str:
    recipe = f"the {study.recipe} paper's recipe" if study.recipe else "its config's own recipe"
    options = ", ".join(f"{key}={value}" for key, value in study.options.items())
    settings = f"{recipe} and {options}" if options else recipe
    sentences = [f"Every row trains for {study.num_epochs} epochs, with {settings}."]
    sentences += [f"{row.name} tests the weights of {row.weights_of}." for row in study.rows.values() if row.weights_of]
    return " ".join(sentences)
