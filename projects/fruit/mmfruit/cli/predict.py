"""Detect and classify the fruit in images and videos."""

import argparse
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

import mmfruit
from mmfruit.cli.arguments import (
    ANNOTATION_FORMATS,
    add_device,
    add_engine,
    add_score,
    add_tiling,
    add_weights,
    create_positive_parser,
    resolve_tiling,
)
from mmfruit.cli.error_handling import EXIT_INPUT_ERROR, EXIT_PARTIAL_FAILURE, EXIT_SUCCESS, print_message
from mmfruit.errors import InputError
from mmfruit.utils.output_guard import validate_output_directory, validate_output_file

if TYPE_CHECKING:
    from mmfruit.reports.count_table import CountTable
    from mmfruit.runtime.result_writers import ResultWriter


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `mmfruit predict` to `parser`."""
    add_weights(parser)
    parser.add_argument("sources", metavar="SOURCE", nargs="+", type=Path, help="images, directories, or videos")
    parser.add_argument("--out", type=Path, help="a .jsonl or .csv file (default: JSON lines on standard output)")
    parser.add_argument(
        "--to", choices=ANNOTATION_FORMATS, help="write pseudo-labels into the directory that --out names"
    )
    parser.add_argument("--draw", type=Path, metavar="DIR", help="draw the boxes on copies of the images")
    parser.add_argument("--counts", type=Path, metavar="FILE.csv", help="write each image's counts and fruit sizes")
    parser.add_argument("--group-by", choices=["folder"], help="sum --counts over each directory (a plot, a tree)")
    parser.add_argument(
        "--pixels-per-mm", type=create_positive_parser(float), metavar="X", help="for the sizes of --counts in mm"
    )
    add_score(parser)
    add_tiling(parser)
    add_device(parser)
    add_engine(parser)


class _NoResultsError(Exception):
    """Aborts the result writer, which leaves an existing `--out` file unchanged."""


def run(args: argparse.Namespace) -> int:
    """Run `mmfruit predict` with the parsed `args`, and return its exit status."""
    from mmfruit.runtime.inputs import find_images, is_video
    from mmfruit.utils.progress import create_progress_bar

    _validate_output(args)
    _validate_count_options(args)
    input_paths, errors = find_images(args.sources)
    for error in errors:
        print_message(error)
    if not input_paths:
        return EXIT_INPUT_ERROR
    video_path = next(filter(is_video, input_paths), None)
    if video_path and (args.draw or args.to):
        raise InputError(video_path, "--draw and --to expect images, got a video")
    if video_path and args.counts:
        raise InputError(video_path, "--counts expects images; `mmfruit count` counts each fruit of a video once")
    annotated_paths = _prepare_annotated_paths(input_paths, args) if args.draw else {}

    tile = resolve_tiling(args)
    detector = mmfruit.load(args.weights, device=args.device, score=args.score, engine=args.engine, tile=tile)
    class_counts = Counter(dict.fromkeys(detector.classes, 0))
    count_table = _create_count_table(args, detector.classes) if args.counts else None
    num_processed = 0
    num_failed = len(errors)
    try:
        with _open_writer(args, detector.classes, with_frames=bool(video_path)) as write_result:
            num_images = None if video_path else len(input_paths)
            results = detector.stream(input_paths)
            if args.draw:
                from mmfruit.visualization.drawing_stream import draw_results

                results = draw_results(results, annotated_paths)
            for result in create_progress_bar(results, total=num_images, desc="predict", unit="image"):
                if isinstance(result, InputError):
                    print_message(result)
                    num_failed += 1
                    continue
                write_result(result.path, result)
                num_processed += 1
                class_counts.update(result.labels)
                if count_table:
                    count_table.add_image(result.path, result)
            if not num_processed:
                raise _NoResultsError
    except _NoResultsError:
        return EXIT_INPUT_ERROR
    if count_table:
        count_table.write_csv(args.counts)
    # A video shows each object in many frames, so its totals need `mmfruit count`.
    if not video_path:
        print_message(_format_totals(class_counts, num_processed))
    return EXIT_PARTIAL_FAILURE if num_failed else EXIT_SUCCESS


def _validate_output(args: argparse.Namespace) -> None:
    if args.to:
        from mmfruit.data.writer import validate_new_directory

        if not args.out:
            raise InputError("--to", "needs --out with a new directory")
        validate_output_directory(args.out)
        validate_new_directory(args.out, args.sources, args.overwrite)
        for flag, path in {"--draw": args.draw, "--counts": args.counts}.items():
            if path and path.resolve().is_relative_to(args.out.resolve()):
                raise InputError(path, f"{flag} must be outside --out {args.out}")
    elif args.out:
        from mmfruit.runtime.result_writers import validate_result_file

        validate_result_file(args.out, args.overwrite)


def _validate_count_options(args: argparse.Namespace) -> None:
    if args.counts:
        from mmfruit.reports.count_table import validate_count_table

        if args.out and args.counts.resolve() == args.out.resolve():
            raise InputError(args.counts, "--counts and --out must be different files")
        validate_count_table(args.counts, args.overwrite)
    elif args.group_by or args.pixels_per_mm:
        raise InputError("--group-by" if args.group_by else "--pixels-per-mm", "needs --counts FILE.csv")


def _create_count_table(args: argparse.Namespace, classes: Sequence[str]) -> CountTable:
    from mmfruit.reports.count_table import CountTable

    return CountTable(classes, bool(args.group_by), args.pixels_per_mm)


def _prepare_annotated_paths(image_paths: Sequence[Path], args: argparse.Namespace) -> dict[Path, Path]:
    """Return the file that `--draw` writes for each of `image_paths`, having checked that it may be written."""
    from mmfruit.visualization.boxes import get_annotated_image_names, is_annotated_image

    annotated_paths = {path: args.draw / name for path, name in get_annotated_image_names(image_paths).items()}
    for annotated_path in annotated_paths.values():
        validate_output_file(annotated_path, is_annotated_image, args.overwrite)
    return annotated_paths


def _open_writer(
    args: argparse.Namespace, classes: Sequence[str], with_frames: bool
) -> AbstractContextManager[ResultWriter]:
    if args.to:
        from mmfruit.reports.pseudo_labels import open_pseudo_label_writer

        return open_pseudo_label_writer(args.out, args.to, classes, args.overwrite, args.sources)
    from mmfruit.runtime.result_writers import open_result_writer

    return open_result_writer(args.out, with_frames, args.overwrite)


def _format_totals(class_counts: Mapping[str, int], num_images: int) -> str:
    totals = ", ".join(f"{count} {class_name}" for class_name, count in class_counts.items())
    return f"{totals} in {num_images} {'image' if num_images == 1 else 'images'}"
