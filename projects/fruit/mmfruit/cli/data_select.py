"""Select the images or video frames most worth labelling, and write them with model-labelled boxes to correct."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import mmfruit
from mmfruit.cli.arguments import (
    ANNOTATION_FORMATS,
    add_device,
    add_engine,
    add_score,
    add_tiling,
    create_positive_parser,
    resolve_tiling,
)
from mmfruit.cli.error_handling import EXIT_INPUT_ERROR, EXIT_PARTIAL_FAILURE, EXIT_SUCCESS, print_message
from mmfruit.errors import InputError
from mmfruit.utils.output_guard import validate_output_directory

if TYPE_CHECKING:
    from mmfruit.data.selection import Candidate
    from mmfruit.runtime.base_detector import Detector

# The model for a user who has none yet.
_DEFAULT_WEIGHTS = "fruit"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `mmfruit data select` to `parser`."""
    parser.add_argument("sources", metavar="SOURCE", nargs="+", type=Path, help="images, directories, or videos")
    parser.add_argument(
        "--count", required=True, type=create_positive_parser(int), metavar="N", help="the number of images to select"
    )
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new directory")
    parser.add_argument(
        "--weights",
        default=_DEFAULT_WEIGHTS,
        help="your own model, to select the images that it is least sure of (default: fruit)",
    )
    parser.add_argument("--to", default="labelme", choices=ANNOTATION_FORMATS, help="default: labelme")
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="another seed gives another selection")
    add_score(parser)
    add_tiling(parser)
    add_device(parser)
    add_engine(parser)


def run(args: argparse.Namespace) -> int:
    """Run `mmfruit data select` with the parsed `args`, and return its exit status."""
    from mmfruit.data.selection import select_candidates
    from mmfruit.data.writer import validate_new_directory
    from mmfruit.runtime.inputs import find_images

    validate_output_directory(args.out)
    validate_new_directory(args.out, args.sources, args.overwrite)
    if pipe_path := next(filter(Path.is_fifo, args.sources), None):
        raise InputError(pipe_path, "expected a file or a directory, got a pipe, which cannot be read twice")
    input_paths, errors = find_images(args.sources)
    for error in errors:
        print_message(error)
    if not input_paths:
        return EXIT_INPUT_ERROR

    detector = mmfruit.load(args.weights, device=args.device, engine=args.engine, tile=resolve_tiling(args))
    use_uncertainty = args.weights != _DEFAULT_WEIGHTS
    candidates, num_failed = _read_candidates(detector, list(dict.fromkeys(input_paths)), use_uncertainty)
    if not candidates:
        return EXIT_INPUT_ERROR
    selected_candidates = select_candidates(candidates, args.count, args.seed)
    if not selected_candidates:
        print_message(f"{args.weights}: its dataset has every image or a near-duplicate, so these are selected again")
        candidates = [replace(candidate, is_labeled=False) for candidate in candidates]
        selected_candidates = select_candidates(candidates, args.count, args.seed)

    _write_pseudo_labels(detector, selected_candidates, args)
    print_message(_describe_selection(candidates, len(selected_candidates), args.count))
    print_message("correct the model-labelled boxes, then run `mmfruit train fruitnet --data DIR`")
    print(args.out)
    return EXIT_PARTIAL_FAILURE if errors or num_failed else EXIT_SUCCESS


def _read_candidates(detector: Detector, paths: Sequence[Path], use_uncertainty: bool) -> tuple[list[Candidate], int]:
    """Return the candidates, and the number of files whose error was printed."""
    from mmfruit.evaluation.selection_candidates import iter_candidates
    from mmfruit.runtime.inputs import is_video
    from mmfruit.utils.progress import create_progress_bar

    candidates = []
    num_failed = 0
    num_images = None if any(map(is_video, paths)) else len(paths)
    results = iter_candidates(detector, paths, use_uncertainty)
    for result in create_progress_bar(results, total=num_images, desc="select", unit="image"):
        if isinstance(result, InputError):
            print_message(result)
            num_failed += 1
        else:
            candidates.append(result)
    return candidates, num_failed


def _write_pseudo_labels(detector: Detector, candidates: Sequence[Candidate], args: argparse.Namespace) -> None:
    from tempfile import TemporaryDirectory

    from mmfruit.evaluation.selection_candidates import extract_images
    from mmfruit.reports.pseudo_labels import open_pseudo_label_writer

    with (
        TemporaryDirectory(prefix="mmfruit-") as frame_directory,
        open_pseudo_label_writer(args.out, args.to, detector.classes, args.overwrite, args.sources) as write_result,
    ):
        image_paths = extract_images(candidates, Path(frame_directory))
        results = detector.stream(image_paths, args.score)
        for candidate, image_path, result in zip(candidates, image_paths, results, strict=True):
            if isinstance(result, InputError):
                raise result
            write_result(image_path, replace(result, path=candidate.path))


def _describe_selection(candidates: Sequence[Candidate], num_selected: int, count: int) -> str:
    description = f"selected {num_selected} of {len(candidates)} images"
    num_labeled = sum(candidate.is_labeled for candidate in candidates)
    if num_labeled:
        description += f"; the model's dataset already has {num_labeled}"
    if num_selected < min(count, len(candidates) - num_labeled):
        description += "; the others are near-duplicates"
    return description
