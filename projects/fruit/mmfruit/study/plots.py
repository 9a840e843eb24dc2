"""A study's plots, with one color per row."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.ticker import LogFormatter

from mmfruit.evaluation.average_precision import RECALLS
from mmfruit.study.config import Study
from mmfruit.study.results import ResultsByRow, RunResult
from mmfruit.study.tables import compute_mean_and_std
from mmfruit.visualization.fonts import select_font
from mmfruit.visualization.plot_files import PAGE_WIDTH, open_figure

_MARKERS = "osD^vP*X"


def plot_study(study: Study, results: ResultsByRow, output_path: Path) -> None:
    """Plot AP50 against FPS, the precision-recall curves, the training loss and val AP50.

    Args:
        study: The study.
        results: Its finished runs. A row without any is omitted.
        output_path: The PNG file to write, beside a PDF and an SVG.
    """
    runs_by_row = {name: list(runs_by_seed.values()) for name, runs_by_seed in results.items() if runs_by_seed}
    font_path, legend_labels = select_font(runs_by_row)
    styles = [{"color": f"C{index}", "marker": _MARKERS[index % len(_MARKERS)]} for index in range(len(runs_by_row))]
    with open_figure(output_path, PAGE_WIDTH, 5.8) as figure:
        all_axes = figure.subplots(2, 2).ravel()
        speed_axes, curve_axes, loss_axes, val_axes = all_axes
        for (name, runs), style in zip(runs_by_row.items(), styles, strict=True):
            fps, fps_std = compute_mean_and_std(runs, "fps")
            ap50, ap50_std = compute_mean_and_std(runs, "ap50")
            if fps:
                speed_axes.errorbar(fps, 100 * (ap50 or 0), 100 * (ap50_std or 0), fps_std or 0, capsize=3, **style)
            mean_precisions = np.mean([run.evidence.curve for run in runs], 0)
            curve_axes.plot(RECALLS, mean_precisions, markevery=10, markersize=4, **style)
            if not study.rows[name].weights_of:
                _plot_history(loss_axes, runs, "loss", 1, style)
                _plot_history(val_axes, runs, "ap50", 100, style)
        speed_axes.set(title="Accuracy against speed", xlabel="FPS", ylabel="test AP50", xscale="log")
        curve_axes.set(title="Precision and recall at IoU 0.5", xlabel="recall", ylabel="precision", xlim=(0, 1))
        loss_axes.set(title="Training loss (not comparable between heads)", xlabel="epoch", yscale="log")
        val_axes.set(title=f"Val AP50, one line per {study.run_noun}", xlabel="epoch")
        if not speed_axes.has_data():
            # A logarithmic axis has no default limits.
            speed_axes.set_xlim(1, 100)
        for log_axis in (speed_axes.xaxis, loss_axes.yaxis):
            log_axis.set_major_formatter("{x:g}")
            log_axis.set_minor_formatter(_DecimalLogFormatter(minor_thresholds=(2, 0.6)))
        for axes in all_axes:
            axes.grid(alpha=0.3)
        handles = [Line2D([], [], **style) for style in styles]  # type: ignore[arg-type]
        figure.legend(handles, legend_labels, prop=FontProperties(fname=font_path), loc="outside lower center", ncols=4)


def _plot_history(axes: Any, runs: Sequence[RunResult], key: str, scale: float, style: dict[str, str]) -> None:
    for run in runs:
        epochs = [entry["epoch"] for entry in run.history]
        values = [scale * entry[key] for entry in run.history]
        axes.plot(epochs, values, linewidth=1, markersize=3, **style)


class _DecimalLogFormatter(LogFormatter):
    """Labels the ticks that `LogFormatter` would, without scientific notation."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:g}" if super().__call__(x, pos) else ""
