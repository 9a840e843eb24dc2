"""Evaluate a trained model on annotated images, or against manual counts."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import mmfruit
from mmfruit.cli.arguments import add_device, add_engine, add_score, add_tiling, add_weights, resolve_tiling
from mmfruit.cli.error_handling import EXIT_PARTIAL_FAILURE, EXIT_SUCCESS, get_exit_status, print_message
from mmfruit.errors import InputError
from mmfruit.utils.work_dir import open_output_directory

if TYPE_CHECKING:
    from mmfruit.data.dataset import AnnotatedDataset
    from mmfruit.evaluation.matching import ImageEvaluation
    from mmfruit.runtime.base_detector import Detector


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `mmfruit test` to `parser`."""
    add_weights(parser)
    parser.add_argument("--data", required=True, type=Path, help="a directory of annotated or counted images")
    reference = parser.add_mutually_exclusive_group()
    reference.add_argument("--split", choices=["train", "val", "test"], help="default: test")
    reference.add_argument(
        "--manual-counts",
        type=Path,
        metavar="FILE",
        help="compare with the counts in a CSV or xlsx file, not with boxes",
    )
    parser.add_argument("--json", action="store_true", help="print the metrics as JSON")
    parser.add_argument("--draw", type=Path, metavar="DIR", help="draw the detection errors, worst image first")
    parser.add_argument("--work-dir", type=Path, metavar="DIR", help="for the plots (default: a new one in work_dirs)")
    add_score(parser)
    add_tiling(parser)
    add_device(parser)
    add_engine(parser)


def run(args: argparse.Namespace) -> int:
    """Run `mmfruit test` with the parsed `args`, and return its exit status."""
    if args.manual_counts:
        return _evaluate_manual_counts(args)
    return evaluate_weights(
        args.weights,
        args.data,
        split=args.split or "test",
        work_dir=args.work_dir,
        draw_directory=args.draw,
        as_json=args.json,
        device=args.device,
        score_threshold=args.score,
        backend=args.engine,
        tile=resolve_tiling(args),
        overwrite=args.overwrite,
    )


def _evaluate_manual_counts(args: argparse.Namespace) -> int:
    from mmfruit.reports.manual_count_report import format_manual_count_metrics, write_manual_count_report
    from mmfruit.runtime.inputs import find_images

    if args.draw:
        raise InputError("--draw", "needs boxes, which --manual-counts has not; use `mmfruit predict --draw`")
    validate_report_outputs(args.work_dir, None, args.overwrite)
    if not args.data.is_dir():
        raise InputError(args.data, "no such directory")
    image_paths, errors = find_images([args.data])
    if errors:
        raise errors[0]
    tile = resolve_tiling(args)
    detector = mmfruit.load(args.weights, device=args.device, score=args.score, engine=args.engine, tile=tile)
    with open_output_directory(args.work_dir, f"test-{args.data.resolve().name}") as work_dir:
        metrics = write_manual_count_report(detector, args.manual_counts, args.data, image_paths, work_dir)
    print(json.dumps(metrics) if args.json else format_manual_count_metrics(metrics))
    print_message(f"metrics and plots are in {work_dir}")
    return EXIT_PARTIAL_FAILURE if metrics["skipped_rows"] else EXIT_SUCCESS


def evaluate_weights(
    weights: str | Path,
    data_root: Path,
    *,
    split: str = "test",
    work_dir: Path | None = None,
    draw_directory: Path | None = None,
    as_json: bool = False,
    device: str | None = None,
    score_threshold: float | None = None,
    backend: str | None = None,
    tile: bool | int | None = None,
    overwrite: bool = False,
) -> int:
    """Evaluate a model on a dataset, and print and write the report.

    Args:
        weights: A checkpoint, an export, or a pretrained model's name.
        data_root: The dataset's directory.
        split: "train", "val" or "test".
        work_dir: The directory for the metrics and plots. By default a new one in `work_dirs`.
        draw_directory: The directory for images of the detection errors, if they are to be drawn.
        as_json: Print JSON instead of tables.
        device: As for `mmfruit.load`.
        score_threshold: `score` of `mmfruit.load`.
        backend: `engine` of `mmfruit.load`.
        tile: As for `mmfruit.load`.
        overwrite: Allow replacing files that are read-only, or that this command did not write.

    Returns:
        The exit status.
    """
    from mmfruit.data.issues import report_issues
    from mmfruit.data.loader import load_dataset
    from mmfruit.data.splits import split_for_testing
    from mmfruit.evaluation.inference import detect_on_split

    validate_report_outputs(work_dir, draw_directory, overwrite)
    dataset = load_dataset(data_root)
    detector = mmfruit.load(weights, device=device, score=score_threshold, engine=backend, tile=tile)
    dataset = split_for_testing(dataset, detector.image_splits)
    validate_test_split(dataset, split, "--split val")
    evaluations = detect_on_split(detector, dataset, split)
    report_issues(dataset.issues)
    with open_output_directory(work_dir, f"test-{data_root.resolve().name}") as output_directory:
        print_report(evaluations, detector, split, output_directory, draw_directory, as_json, overwrite)
    return get_exit_status(dataset.issues)


def validate_test_split(dataset: AnnotatedDataset, split: str, val_option: str) -> None:
    """Raise `InputError` that names `val_option` if `split` is "test" and `dataset` has only val images."""
    if split == "test" and not dataset.filter_split("test") and dataset.filter_split("val"):
        caveat = "training selected the checkpoint and its threshold on them, so the metrics are optimistic"
        raise InputError(dataset.root, f"has no test images; pass {val_option} to use the val images ({caveat})")


def validate_report_outputs(work_dir: Path | None, draw_directory: Path | None, overwrite: bool = False) -> None:
    """Raise `InputError` unless `print_report` may write into `work_dir` and `draw_directory`, given `overwrite`."""
    from mmfruit.reports.evaluation_report import validate_report_directory
    from mmfruit.visualization.detection_errors import validate_draw_directory

    if work_dir:
        validate_report_directory(work_dir, overwrite)
    if draw_directory:
        validate_draw_directory(draw_directory, overwrite)


def print_report(
    evaluations: Sequence[ImageEvaluation],
    detector: Detector,
    split: str,
    work_dir: Path,
    draw_directory: Path | None,
    as_json: bool = False,
    overwrite: bool = False,
) -> None:
    """Print the metrics, and write the report's files.

    Args:
        evaluations: The ground truth and detections of each image.
        detector: The detector that made the detections.
        split: The name of the evaluated split.
        work_dir: The directory for the metrics and plots.
        draw_directory: The directory for images of the detection errors, if they are to be drawn.
        as_json: Print JSON instead of tables.
        overwrite: Allow replacing files that are read-only, or that this command did not write.
    """
    from mmfruit.reports.evaluation_report import format_metrics, write_report
    from mmfruit.visualization.detection_errors import draw_detection_errors

    validate_report_outputs(work_dir, draw_directory, overwrite)
    metrics = write_report(evaluations, detector, split, work_dir)
    print(json.dumps(metrics) if as_json else format_metrics(metrics))
    print_message(f"metrics and plots are in {work_dir}")
    if draw_directory:
        draw_detection_errors(evaluations, detector.score, draw_directory)
        print_message(f"detection errors are drawn in {draw_directory}")
