"""Measure a model's speed on your images and this machine."""

import argparse
import json
from pathlib import Path
from typing import Any

import mmfruit
from mmfruit.cli.arguments import add_device, add_engine, add_weights, create_positive_parser
from mmfruit.cli.error_handling import EXIT_INPUT_ERROR, EXIT_PARTIAL_FAILURE, EXIT_SUCCESS, print_message
from mmfruit.errors import InputError
from mmfruit.utils.table import format_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `mmfruit benchmark` to `parser`."""
    add_weights(parser)
    parser.add_argument("sources", metavar="SOURCE", nargs="+", type=Path, help="images, or directories of them")
    parser.add_argument(
        "--runs", type=create_positive_parser(int), default=100, metavar="N", help="images to time (default: 100)"
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    add_device(parser)
    add_engine(parser)


def run(args: argparse.Namespace) -> int:
    """Run `mmfruit benchmark` with the parsed `args`, and return its exit status."""
    from mmfruit.runtime.benchmark import benchmark_detector
    from mmfruit.runtime.inputs import find_images

    image_paths, errors = find_images(args.sources)
    detector = mmfruit.load(args.weights, device=args.device, engine=args.engine, tile=False)
    readable_paths = []
    for image_path in image_paths[: args.runs]:
        try:
            detector.read(image_path)
            readable_paths.append(image_path)
        except InputError as read_error:
            errors.append(read_error)
    for error in errors:
        print_message(error)
    if not readable_paths:
        return EXIT_INPUT_ERROR
    results = benchmark_detector(detector, readable_paths, args.runs)
    print(json.dumps(results) if args.json else _format_results(results))
    return EXIT_PARTIAL_FAILURE if errors else EXIT_SUCCESS


def _format_results(results: dict[str, Any]) -> str:
    stage_rows = [["ms", "median", "95%"]]
    for stage, milliseconds in results["milliseconds"].items():
        stage_rows.append([stage, f"{milliseconds['median']:.2f}", f"{milliseconds['p95']:.2f}"])
    summary_rows = [
        ["FPS, without decoding", f"{results['fps']:.1f}"],
        ["images per second, streamed", f"{results['photos_per_second']:.1f}"],
        ["memory", f"{results['memory_mb']:.0f} MB"],
    ]
    hardware = f"{results['device']} on {results['machine']}"
    return "\n\n".join([format_table(stage_rows), format_table(summary_rows), hardware])
