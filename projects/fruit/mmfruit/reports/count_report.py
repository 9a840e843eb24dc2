"""The counts in the report of `test`: their errors as a table, and their pairs as a CSV file and a scatter plot."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmfruit.evaluation.count_metrics import CountComparison
from mmfruit.utils.atomic_write import atomic_write
from mmfruit.utils.csv_writer import escape_formula, open_record_file
from mmfruit.utils.output_guard import validate_output_file
from mmfruit.utils.table import format_table
from mmfruit.visualization.plot_files import can_plot, validate_plot_files

_PAIRS_FILE = "count-pairs.csv"
_PLOT_FILE = "counts.png"
_PAIRS_HEADER = ("image", "class", "expected", "predicted")
# The column title and the format of each metric.
_COLUMNS = {
    "mean": ("mean", ".2f"),
    "mae": ("MAE", ".2f"),
    "rmse": ("RMSE", ".2f"),
    "bias": ("bias", "+.2f"),
    "r2": ("R2", ".3f"),
}


def validate_count_files(work_dir: Path, overwrite: bool = False) -> None:
    """Raise `InputError` unless `write_count_files` may write into `work_dir`, given `overwrite`."""
    validate_output_file(work_dir / _PAIRS_FILE, _is_pairs_file, overwrite)
    validate_plot_files(work_dir / _PLOT_FILE, overwrite)


def _is_pairs_file(path: Path) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.readline(4096).rstrip() == ",".join(_PAIRS_HEADER)


def write_count_files(comparison: CountComparison, expected_label: str, work_dir: Path) -> None:
    """Write each sample's counts, and their scatter plot.

    Args:
        comparison: The counts.
        expected_label: The plot's name for the expected counts.
        work_dir: The directory to write into. The caller checks it with `validate_count_files`.
    """
    named_pairs = [*comparison.classes.items(), ("all", comparison.total)]
    with atomic_write(work_dir / _PAIRS_FILE) as temporary_path, open_record_file(temporary_path, as_csv=True) as file:
        writer = csv.writer(file)
        writer.writerow(_PAIRS_HEADER)
        for index, sample_name in enumerate(comparison.sample_names):
            for class_name, pairs in named_pairs:
                counts = [f"{values[index]:.10g}" for values in pairs]
                writer.writerow([escape_formula(sample_name), escape_formula(class_name), *counts])
    if can_plot():
        from mmfruit.visualization.plots import plot_counts

        plot_counts(comparison, expected_label, work_dir / _PLOT_FILE)


def format_count_table(metrics: Mapping[str, Any]) -> str:
    """Format the `count` of `metrics`, and that of their `without_leaks`, as a text table."""
    named_errors = [*metrics["count"]["classes"].items(), ("all", metrics["count"])]
    if metrics["without_leaks"]:
        named_errors.append(("all, without leaks", metrics["without_leaks"]["count"]))
    rows = [["count", *(title for title, _ in _COLUMNS.values())]]
    for name, errors in named_errors:
        cells = ["-" if errors[key] is None else format(errors[key], spec) for key, (_, spec) in _COLUMNS.items()]
        rows.append([name, *cells])
    return format_table(rows)
