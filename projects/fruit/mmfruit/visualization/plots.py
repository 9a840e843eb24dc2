"""Precision-recall curves, the confusion matrix, the scatter plot of counts, and training curves."""

from collections.abc import Mapping, Sequence
from heapq import nlargest, nsmallest
from math import ceil
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.ticker import MaxNLocator

from mmfruit.evaluation.average_precision import RECALLS
from mmfruit.evaluation.count_metrics import CountComparison, CountPairs, compute_count_errors
from mmfruit.visualization.fonts import select_font
from mmfruit.visualization.plot_files import COLUMN_WIDTH, PAGE_WIDTH, PLOT_COLORS, open_figure

# A confusion matrix shows at most this many classes separately. Each label and count is a Matplotlib artist.
_MAX_CONFUSION_CLASSES = 24
# A confusion matrix with more rows than this is as wide as a page.
_MAX_COLUMN_CONFUSION_ROWS = 6
# A legend has space for this many classes. It lists those with the lowest AP50.
_MAX_LEGEND_CLASSES = 16
# The height of a legend's row, in inches.
_LEGEND_ROW_HEIGHT = 0.18
# Their number is coprime with that of the colors, so that every curve in a legend has its own combination.
_LINE_STYLES = ("-", "--", "-.", ":")
# The scatter plot has a panel for at most this many classes: those with the most objects.
_MAX_COUNT_CLASSES = 7
# The area of the marker of one sample, in square points.
_SAMPLE_MARKER_AREA = 9
# A longer class name is shortened, since it would leave no space for the axes.
_MAX_NAME_LENGTH = 24


def _select_plot_font(class_names: Sequence[str]) -> tuple[str | None, list[str]]:
    """Like `select_font`, with the middle of a long name left out."""
    font_file, display_names = select_font(class_names)
    kept_length = _MAX_NAME_LENGTH // 2 - 1
    return font_file, [
        f"{name[:kept_length]}...{name[-kept_length:]}" if len(name) > _MAX_NAME_LENGTH + 1 else name
        for name in display_names
    ]


def plot_precision_recall(curves: Mapping[int, np.ndarray], classes: Sequence[str], output_path: Path) -> None:
    """Plot each class's precision-recall curve at IoU 0.5.

    Args:
        curves: The result of `RankedDetections.compute_curves`.
        classes: The class names.
        output_path: The image file to write.
    """
    font_file, display_names = _select_plot_font(classes)
    ap50s = {class_id: curve[0].mean() for class_id, curve in curves.items()}
    legend_ids = sorted(nsmallest(_MAX_LEGEND_CLASSES, ap50s, key=ap50s.__getitem__))
    with open_figure(output_path, COLUMN_WIDTH, 2.6 + _LEGEND_ROW_HEIGHT * len(legend_ids)) as figure:
        axes = figure.subplots()
        for class_id in curves.keys() - legend_ids:
            axes.plot(RECALLS, curves[class_id][0], color="lightgray")
        lines = [
            axes.plot(RECALLS, curves[class_id][0], linestyle=_LINE_STYLES[index % len(_LINE_STYLES)])[0]
            for index, class_id in enumerate(legend_ids)
        ]
        labels = [f"{display_names[class_id]} (AP50 {100 * ap50s[class_id]:.1f})" for class_id in legend_ids]
        figure.legend(lines, labels, prop=FontProperties(fname=font_file), loc="outside lower center", frameon=False)
        axes.set(xlabel="recall", ylabel="precision at IoU 0.5", xlim=(0, 1), ylim=(0, 1.02))
        axes.grid(alpha=0.3)


def plot_confusion(confusion: Sequence[Sequence[int]], classes: Sequence[str], output_path: Path) -> None:
    """Plot a confusion matrix. Of many classes, those with the fewest errors are summed into one row and column.

    Args:
        confusion: Counts of shape (K + 1, K + 1). Rows are ground truth, and the last row and column background.
        classes: The K class names.
        output_path: The image file to write.
    """
    font_file, display_names = _select_plot_font(classes)
    counts, display_names = pool_confusion_classes(np.array(confusion), display_names)
    width = COLUMN_WIDTH if len(counts) <= _MAX_COLUMN_CONFUSION_ROWS else PAGE_WIDTH
    tick_labels = [*display_names, "background"]
    dark_cell_mask = counts > counts.max() / 2
    with open_figure(output_path, width, 0.9 * width) as figure:
        font = FontProperties(fname=font_file)
        axes = figure.subplots()
        axes.imshow(counts, cmap="Blues", aspect="auto", interpolation="nearest")
        axes.set_xticks(
            range(len(counts)), tick_labels, fontproperties=font, rotation=45, ha="right", rotation_mode="anchor"
        )
        axes.set_yticks(range(len(counts)), tick_labels, fontproperties=font)
        axes.set(xlabel="predicted", ylabel="ground truth")
        for (row, column), count in list(np.ndenumerate(counts))[:-1]:
            color = "white" if dark_cell_mask[row, column] else "black"
            axes.text(column, row, str(count), ha="center", va="center", color=color, in_layout=False)


def pool_confusion_classes(confusion: np.ndarray, class_names: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Limit the size of a confusion matrix.

    Args:
        confusion: Counts of shape (K + 1, K + 1), with the background last.
        class_names: The K class names.

    Returns:
        The matrix and the names of the classes with the most errors, followed by one class for all the others.
    """
    num_classes = len(class_names)
    if num_classes <= _MAX_CONFUSION_CLASSES:
        return confusion, list(class_names)
    num_kept = _MAX_CONFUSION_CLASSES - 1
    error_counts = (confusion.sum(0) + confusion.sum(1) - 2 * confusion.diagonal())[:-1]
    kept_ids = np.sort(np.argsort(-error_counts, kind="stable")[:num_kept])
    pooled_ids = np.full(num_classes + 1, num_kept)
    pooled_ids[kept_ids] = np.arange(num_kept)
    pooled_ids[-1] = num_kept + 1
    pooled_confusion = np.zeros((num_kept + 2, num_kept + 2), int)
    np.add.at(pooled_confusion, np.ix_(pooled_ids, pooled_ids), confusion)
    kept_names = [class_names[class_id] for class_id in kept_ids]
    return pooled_confusion, [*kept_names, f"{num_classes - num_kept} other classes"]


def plot_counts(comparison: CountComparison, expected_label: str, output_path: Path) -> None:
    """Plot predicted against expected counts, in one panel for the total and one for each class.

    Args:
        comparison: The counts.
        expected_label: The title of the horizontal axis.
        output_path: The image file to write.
    """
    class_pairs = comparison.classes if len(comparison.classes) > 1 else {}
    largest_names = nlargest(_MAX_COUNT_CLASSES, class_pairs, key=lambda name: class_pairs[name].expected.sum())
    class_names = [name for name in class_pairs if name in largest_names]
    font_file, display_names = _select_plot_font(class_names)
    panels = [("all", comparison.total), *zip(display_names, map(class_pairs.__getitem__, class_names), strict=True)]
    column_count = min(2, len(panels))
    row_count = ceil(len(panels) / column_count)
    with open_figure(output_path, COLUMN_WIDTH, 3.6 if column_count == 1 else 0.2 + 2 * row_count) as figure:
        for index, (name, pairs) in enumerate(panels):
            axes = figure.add_subplot(row_count, column_count, index + 1)
            axes.set_title(f"{name}\n{_format_count_errors(pairs)}", fontproperties=FontProperties(fname=font_file))
            _scatter_count_pairs(axes, pairs)
        figure.supxlabel(expected_label, fontsize="medium")
        figure.supylabel("predicted count", fontsize="medium")


def _format_count_errors(pairs: CountPairs) -> str:
    errors = compute_count_errors(pairs)
    r2_text = "" if errors["r2"] is None else f", R\N{SUPERSCRIPT TWO} {errors['r2']:.2f}"
    return f"MAE {errors['mae']:.2f}{r2_text}"


def _scatter_count_pairs(axes: Axes, pairs: CountPairs) -> None:
    """Counts are whole numbers, so many samples coincide. A marker grows with their number."""
    points, sample_counts = np.unique(np.column_stack(pairs), axis=0, return_counts=True)
    max_count = max(1, points.max())
    limits = (-0.07 * max_count, 1.07 * max_count)
    axes.plot(limits, limits, color="gray", linestyle="--", linewidth=0.6, zorder=0)
    marker_areas = _SAMPLE_MARKER_AREA * np.sqrt(sample_counts)
    axes.scatter(points[:, 0], points[:, 1], marker_areas, color=PLOT_COLORS[0], alpha=0.7, linewidths=0)
    axes.set(xlim=limits, ylim=limits)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))


def plot_history(history: Sequence[Mapping[str, float]], output_path: Path) -> None:
    """Plot the loss, validation AP and learning rate of a run.

    Args:
        history: One row per validation, with the columns of `history.csv`.
        output_path: The image file to write.
    """
    labels_by_panel = {
        "loss": {"loss": "train", "val_loss": "val"},
        "validation AP": {"ap50": "AP50", "ap": "AP"},
        "learning rate": {"lr": "learning rate"},
    }
    epochs = [row["epoch"] for row in history]
    with open_figure(output_path, COLUMN_WIDTH, 4.2) as figure:
        panels = figure.subplots(len(labels_by_panel), sharex=True)
        for axes, (title, labels) in zip(panels, labels_by_panel.items(), strict=True):
            keys = [key for key in labels if key in history[0]]
            for key, line_format in zip(keys, (".-", ".--"), strict=False):
                axes.plot(epochs, [row[key] for row in history], line_format, label=labels[key])
            axes.set_ylabel(title)
            axes.yaxis.set_major_locator(MaxNLocator(4))
            axes.grid(alpha=0.3)
            if len(keys) > 1:
                axes.legend()
        panels[-1].xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        panels[-1].set_xlabel("epoch")
