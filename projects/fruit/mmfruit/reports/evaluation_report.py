"""The report of `test`: its metrics as a table and as JSON, and its plots."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmfruit.evaluation.average_precision import RankedDetections
from mmfruit.evaluation.count_metrics import compare_box_counts
from mmfruit.evaluation.matching import ImageEvaluation
from mmfruit.evaluation.metrics import compute_metrics
from mmfruit.evaluation.nms_rules import compute_ap_by_nms
from mmfruit.reports.count_report import format_count_table, validate_count_files, write_count_files
from mmfruit.runtime.base_detector import Detector
from mmfruit.runtime.benchmark import compute_fps, measure_stage_seconds
from mmfruit.utils.atomic_write import write_text
from mmfruit.utils.output_guard import validate_output_file
from mmfruit.utils.table import format_table
from mmfruit.visualization.plot_files import can_plot, validate_plot_files

_METRICS_FILE = "figures.json"
_PRECISION_RECALL_FILE = "precision-recall.png"
_CONFUSION_FILE = "confusion.png"
# Some keys of the metrics against annotations, and of those against manual counts.
_IDENTIFYING_KEYS = ({"split", "ap50", "recall_by_kind", "confusion"}, {"count", "skipped_rows", "uncounted_images"})
# FPS is measured on at most this many images.
_MAX_TIMED_IMAGES = 20
# The column title of each metric in the table of classes.
_COLUMN_TITLES = {"ap50": "AP50", "ap": "AP", "precision": "precision", "recall": "recall", "f1": "F1"}


def validate_report_directory(work_dir: Path, overwrite: bool = False) -> None:
    """Raise `InputError` unless `write_report` may write its files into `work_dir`, given `overwrite`."""
    validate_output_file(work_dir / _METRICS_FILE, _is_metrics_file, overwrite)
    for file_name in (_PRECISION_RECALL_FILE, _CONFUSION_FILE):
        validate_plot_files(work_dir / file_name, overwrite)
    validate_count_files(work_dir, overwrite)


def _is_metrics_file(path: Path) -> bool:
    try:
        metrics = json.loads(path.read_bytes())
    except ValueError, RecursionError:
        return False
    return isinstance(metrics, dict) and any(metrics.keys() >= keys for keys in _IDENTIFYING_KEYS)


def write_metrics_file(metrics: dict[str, Any], work_dir: Path) -> None:
    """Write `metrics` as JSON into `work_dir`, which the caller checks with `validate_report_directory`."""
    write_text(work_dir / _METRICS_FILE, json.dumps(metrics, indent=2, ensure_ascii=False) + "\n")


def write_report(
    evaluations: Sequence[ImageEvaluation], detector: Detector, split: str, work_dir: Path
) -> dict[str, Any]:
    """Write the metrics, the counts, the precision-recall curves and the confusion matrix.

    Args:
        evaluations: The ground truth and detections of each image.
        detector: The detector that made the detections.
        split: The name of the evaluated split.
        work_dir: The directory to write into. The caller checks it with `validate_report_directory`.

    Returns:
        The metrics, as `mmfruit test --json` prints them.
    """
    metrics = _collect_metrics(evaluations, detector, split)
    write_metrics_file(metrics, work_dir)
    write_count_files(compare_box_counts(evaluations, detector.score), "annotated count", work_dir)
    if not can_plot():
        return metrics
    from mmfruit.visualization.plots import plot_confusion, plot_precision_recall

    curves = RankedDetections(evaluations).compute_curves()
    plot_precision_recall(curves, detector.classes, work_dir / _PRECISION_RECALL_FILE)
    plot_confusion(metrics["confusion"], detector.classes, work_dir / _CONFUSION_FILE)
    return metrics


def _collect_metrics(evaluations: Sequence[ImageEvaluation], detector: Detector, split: str) -> dict[str, Any]:
    unleaked_evaluations = [evaluation for evaluation in evaluations if not evaluation.record.leaked]
    is_partly_leaked = 0 < len(unleaked_evaluations) < len(evaluations)
    timed_paths = [evaluation.record.path for evaluation in evaluations[:_MAX_TIMED_IMAGES]]
    return {
        "split": split,
        **compute_metrics(evaluations, detector.score),
        "ap_by_nms": compute_ap_by_nms(evaluations, detector.class_agnostic_nms),
        **detector.describe(),
        "leaked_images": len(evaluations) - len(unleaked_evaluations),
        "without_leaks": compute_metrics(unleaked_evaluations, detector.score) if is_partly_leaked else None,
        "fps": compute_fps(measure_stage_seconds(detector, timed_paths, len(timed_paths))),
    }


def format_metrics(metrics: dict[str, Any]) -> str:
    """Format `metrics`, as `write_report` returns them, as text tables."""
    named_metrics = [*metrics["classes"].items(), ("all", metrics)]
    if metrics["without_leaks"]:
        named_metrics.append(("all, without leaks", metrics["without_leaks"]))
    class_rows = [["class", "boxes", *_COLUMN_TITLES.values()]]
    for name, row_metrics in named_metrics:
        percentages = [_format_percentage(row_metrics[key]) for key in _COLUMN_TITLES]
        class_rows.append([name, str(row_metrics["boxes"]), *percentages])

    nms_rows = [["NMS", "AP50", "AP"]]
    for rule, average_precision in metrics["ap_by_nms"].items():
        nms_rows.append([rule, *(_format_percentage((average_precision or {}).get(key)) for key in ("ap50", "ap"))])

    kind_rows = [["objects", "boxes", "recall"]]
    for kind, row_metrics in metrics["recall_by_kind"].items():
        kind_rows.append([kind, str(row_metrics["boxes"]), _format_percentage(row_metrics["recall"])])

    summary_rows = [
        ["images", f"{metrics['images']} ({metrics['split']})"],
        ["leaked images", str(metrics["leaked_images"])],
        ["score threshold", f"{metrics['score_threshold']:.3f}"],
        ["NMS", metrics["nms"]],
        ["class accuracy", _format_percentage(metrics["accuracy"])],
        ["parameters", f"{metrics['parameters']:,}"],
        ["MACs", f"{metrics['macs'] / 1e9:.3f} G"],
        ["FPS", f"{metrics['fps']:.1f} ({metrics['device']})"],
    ]
    # With one class, the two NMS rules are the same.
    nms_tables = [format_table(nms_rows)] if len(metrics["classes"]) > 1 else []
    last_tables = [format_count_table(metrics), format_table(kind_rows), format_table(summary_rows)]
    return "\n\n".join([format_table(class_rows), *nms_tables, *last_tables])


def _format_percentage(fraction: float | None) -> str:
    return "-" if fraction is None else f"{100 * fraction:.1f}"
