"""The report of `test --manual-counts`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmfruit.data.splits import find_known_splits
from mmfruit.errors import InputError
from mmfruit.evaluation.count_metrics import compute_count_metrics
from mmfruit.evaluation.manual_counts import ManualCount, compare_manual_counts, read_manual_counts
from mmfruit.reports.count_report import format_count_table, write_count_files
from mmfruit.reports.evaluation_report import write_metrics_file
from mmfruit.runtime.base_detector import Detector
from mmfruit.structures.annotations import ImageRecord
from mmfruit.structures.detections import Detections
from mmfruit.utils.logging import logger
from mmfruit.utils.progress import create_progress_bar
from mmfruit.utils.table import format_table


def write_manual_count_report(
    detector: Detector, counts_path: Path, root: Path, image_paths: Sequence[Path], work_dir: Path
) -> dict[str, Any]:
    """Compare a detector's counts with manual ones, log each row that is left out, and write the report's files.

    Args:
        detector: The detector, at its own score threshold.
        counts_path: The spreadsheet.
        root: The directory of the images.
        image_paths: The images, each starting with `root`. Only those that the spreadsheet covers are read.
        work_dir: The directory to write into. The caller checks it with `validate_report_directory`.

    Returns:
        The metrics, as `mmfruit test --manual-counts FILE --json` prints them.
    """
    manual_counts = read_manual_counts(counts_path, root, image_paths, detector.classes)
    detections, errors = _detect_in_rows(detector, manual_counts.rows)
    skipped_rows = dict(sorted((manual_counts.skipped_rows | errors).items()))
    for row_number, cause in skipped_rows.items():
        logger.warning("%s: row %d is left out: %s", counts_path, row_number, cause)
    rows = [row for row in manual_counts.rows if row.row_number not in errors]
    if not rows:
        raise InputError(counts_path, "no row can be compared with detections")
    covered_paths = {path for row in manual_counts.rows for path in row.image_paths}
    if uncounted_paths := [path for path in image_paths if path not in covered_paths]:
        message = "%s: has no count for %d of the %d images, such as %s"
        logger.warning(message, counts_path, len(uncounted_paths), len(image_paths), uncounted_paths[0])

    leaked_paths = _find_leaked_images(detections, detector)
    unleaked_rows = [row for row in rows if leaked_paths.isdisjoint(row.image_paths)]
    comparison = compare_manual_counts(rows, detections)
    metrics: dict[str, Any] = {
        "images": len(detections),
        "score_threshold": detector.score,
        "count": compute_count_metrics(comparison),
        "skipped_rows": [{"row": row_number, "cause": cause} for row_number, cause in skipped_rows.items()],
        "uncounted_images": len(uncounted_paths),
        "leaked_images": len(leaked_paths),
        "without_leaks": None,
    }
    if leaked_paths and unleaked_rows:
        metrics["without_leaks"] = {"count": compute_count_metrics(compare_manual_counts(unleaked_rows, detections))}
    write_metrics_file(metrics, work_dir)
    write_count_files(comparison, "manual count", work_dir)
    return metrics


def _detect_in_rows(detector: Detector, rows: Sequence[ManualCount]) -> tuple[dict[Path, Detections], dict[int, str]]:
    """Return the detections by image, and by row number the error of each row that has an unreadable image."""
    row_numbers = {path: row.row_number for row in rows for path in row.image_paths}
    results = create_progress_bar(detector.stream(list(row_numbers)), total=len(row_numbers), desc="test", unit="image")
    detections = {}
    errors = {}
    for (path, row_number), result in zip(row_numbers.items(), results, strict=True):
        if isinstance(result, InputError):
            errors[row_number] = str(result)
        else:
            detections[path] = result
    return {path: result for path, result in detections.items() if row_numbers[path] not in errors}, errors


def _find_leaked_images(detections: Mapping[Path, Detections], detector: Detector) -> set[Path]:
    records = [ImageRecord(path, result.width, result.height, ()) for path, result in detections.items()]
    splits = find_known_splits(records, detector.image_splits)
    leaked_paths = [record.path for record, split in zip(records, splits, strict=True) if split not in {None, "test"}]
    if leaked_paths:
        message = "this model was trained or validated on %d of the counted images, such as %s"
        logger.warning(message, len(leaked_paths), leaked_paths[0])
    return set(leaked_paths)


def format_manual_count_metrics(metrics: Mapping[str, Any]) -> str:
    """Format `metrics`, as `write_manual_count_report` returns them, as text tables."""
    summary_rows = [
        ["compared rows", str(metrics["count"]["samples"])],
        ["skipped rows", str(len(metrics["skipped_rows"]))],
        ["images", str(metrics["images"])],
        ["uncounted images", str(metrics["uncounted_images"])],
        ["leaked images", str(metrics["leaked_images"])],
        ["score threshold", f"{metrics['score_threshold']:.3f}"],
    ]
    return f"{format_count_table(metrics)}\n\n{format_table(summary_rows)}"
