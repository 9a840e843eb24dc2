"""Count and grade each fruit once, as it crosses a line."""

import argparse
import json
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import mmfruit
from mmfruit.cli.arguments import add_device, add_engine, add_score, add_weights, create_positive_parser
from mmfruit.cli.error_handling import EXIT_INTERRUPTED, EXIT_PARTIAL_FAILURE, EXIT_SUCCESS, print_message
from mmfruit.counting.defaults import DEFECT_FRAMES, RECONNECT_TIMEOUT
from mmfruit.errors import InputError
from mmfruit.utils.output_guard import validate_output_file
from mmfruit.utils.table import format_table

if TYPE_CHECKING:
    from mmfruit.counting import Event
    from mmfruit.counting.config import CountingConfig
    from mmfruit.counting.pipeline import CountingPipeline
    from mmfruit.counting.video_sources import DetectedFrame


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `mmfruit count` to `parser`."""
    positive_float = create_positive_parser(float)
    add_weights(parser)
    parser.add_argument("source", metavar="VIDEO", help="a file, a camera's number, or a stream's URL")
    parser.add_argument("--config", type=Path, metavar="FILE.toml", help="the lines and settings; flags override it")
    parser.add_argument(
        "--line",
        type=_parse_line,
        action="append",
        metavar="[NAME=]X0,Y0,X1,Y1",
        help="its endpoints, in pixels; may be repeated",
    )
    parser.add_argument("--direction", choices=["left", "right", "up", "down"], help="count only this (default: both)")
    parser.add_argument("--out", type=Path, help="a .jsonl or .csv file for the events (default: printed)")
    parser.add_argument(
        "--publish",
        action="append",
        metavar="URL",
        help="also send the events to mqtt://HOST/TOPIC or modbus://HOST[:PORT]; may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print only the totals, as JSON")
    parser.add_argument("--draw", type=Path, metavar="FILE.mp4", help="write a copy of the video with the tracks")
    parser.add_argument(
        "--rule", choices=["vote", "defect"], help="how frames give a grade (default: defect, if a class is one)"
    )
    parser.add_argument(
        "--defects", nargs="+", metavar="CLASS", help="the classes that overrule the vote (default: by their names)"
    )
    parser.add_argument(
        "--defect-frames",
        type=create_positive_parser(int),
        metavar="N",
        help=f"the frames that must show a defect (default: {DEFECT_FRAMES})",
    )
    parser.add_argument("--pixels-per-mm", type=positive_float, metavar="X", help="the image's scale at the line")
    parser.add_argument(
        "--size-bands", type=_parse_numbers, metavar="MM,MM...", help="the diameters between size bands"
    )
    parser.add_argument("--ejector-distance-mm", type=positive_float, metavar="X", help="from the line to the ejector")
    parser.add_argument(
        "--wait",
        type=positive_float,
        metavar="S",
        help=f"seconds to retry a live source that is down (default: {RECONNECT_TIMEOUT})",
    )
    add_score(parser)
    add_device(parser)
    add_engine(parser)


def run(args: argparse.Namespace) -> int:
    """Run `mmfruit count`, and return its exit status."""
    from mmfruit.counting.pipeline import create_pipeline
    from mmfruit.media.live_video import is_live

    is_live_source = is_live(args.source)
    _validate_outputs(args, is_live_source)
    config = _resolve_config(args)
    # Tiling would divide the frame rate by the number of tiles.
    detector = mmfruit.load(args.weights, device=args.device, score=config.score, engine=args.engine, tile=False)
    stop_event = threading.Event()
    pipeline, frames = create_pipeline(detector, args.source, config, stop_event)
    if (rule := pipeline.counter.rule).is_inferred and rule.defects:
        print_message(f"defects that overrule the vote: {', '.join(rule.defects)} (--defects sets them)")
    with _set_on_signals(stop_event), closing(frames):
        try:
            status = _run_pipeline(pipeline, frames, config, args, is_live_source)
        finally:
            if pipeline.frame_count:
                _print_summary(pipeline, args)
    # A signal is the normal end of a live source.
    return EXIT_INTERRUPTED if status == EXIT_SUCCESS and stop_event.is_set() and not is_live_source else status


def _parse_numbers(text: str) -> list[float]:
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers separated by commas, got {text!r}") from None


def _parse_line(text: str) -> tuple[str, list[float]]:
    name, _, endpoints = text.rpartition("=")
    return name, _parse_numbers(endpoints)


def _validate_outputs(args: argparse.Namespace, is_live_source: bool) -> None:
    from mmfruit.counting.event_writer import is_event_file
    from mmfruit.runtime.result_writers import is_csv
    from mmfruit.visualization.tracks import is_annotated_video

    source_path = Path(args.source)
    for path in (args.out, args.draw):
        if path and path.exists() and source_path.exists() and path.samefile(source_path):
            raise InputError(path, "is the video itself; choose another path")
    if args.out:
        is_csv(args.out)
        validate_output_file(args.out, is_event_file, args.overwrite)
    if args.draw:
        if args.draw.suffix.lower() != ".mp4":
            raise InputError(args.draw, "expected a file name that ends in .mp4")
        validate_output_file(args.draw, is_annotated_video, args.overwrite)
        if is_live_source and args.draw.exists() and not args.overwrite:
            cause = "exists, and a live source cannot be recorded again; choose another path, or pass --overwrite"
            raise InputError(args.draw, cause)


def _resolve_config(args: argparse.Namespace) -> CountingConfig:
    """Return the settings of `--config`, overridden by the flags."""
    from mmfruit.counting.config import SETTING_NAMES, CountingConfig, apply_overrides, read_config

    overrides = {name: getattr(args, name) for name in SETTING_NAMES if name != "lines"}
    if args.line:
        overrides["lines"] = {name or str(number): endpoints for number, (name, endpoints) in enumerate(args.line, 1)}
        if len(overrides["lines"]) < len(args.line):
            raise InputError("--line", "expected a different name for each line")
    config = apply_overrides(read_config(args.config) if args.config else CountingConfig(), **overrides)
    if not config.lines:
        raise InputError(
            args.config or "--line", "expected a line: pass --line X0,Y0,X1,Y1, or a --config with `lines`"
        )
    return config


@contextmanager
def _set_on_signals(event: threading.Event) -> Iterator[None]:
    """Make SIGINT and SIGTERM set `event` inside the block."""
    signal_numbers = (signal.SIGINT, signal.SIGTERM)
    previous_handlers = {number: signal.signal(number, lambda *_: event.set()) for number in signal_numbers}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _run_pipeline(
    pipeline: CountingPipeline,
    frames: Iterator[DetectedFrame],
    config: CountingConfig,
    args: argparse.Namespace,
    is_live_source: bool,
) -> int:
    """Count `frames` into the files of `args` and the receivers of `config`, and return the exit status."""
    from mmfruit.counting.event_writer import scan_event_file
    from mmfruit.counting.publishing.endpoint import parse_endpoints
    from mmfruit.counting.publishing.publisher import Publisher

    # What a live source showed cannot be counted again, so its events are kept.
    append = bool(is_live_source and args.out and args.out.is_file() and not args.overwrite)
    record_count, max_id = scan_event_file(args.out) if append else (0, 0)
    pipeline.counter.next_id = max_id + 1
    endpoints = parse_endpoints(config.publish)
    if any(endpoint.scheme == "modbus" for endpoint in endpoints):
        grades = ", ".join(f"{index} {name}" for index, name in enumerate(pipeline.counter.counts))
        print_message(f"grades in the Modbus registers: {grades}")
    # Before the first frame, so that the heartbeat reports a camera that is down at the start.
    with closing(Publisher(endpoints, pipeline, record_count + 1)) as publisher:
        status = _count_frames(pipeline, frames, publisher.publish_event, args, append)
    # A live run outlasts its receivers' outages, which were reported as they happened.
    return status if is_live_source or publisher.is_complete else EXIT_PARTIAL_FAILURE


def _count_frames(
    pipeline: CountingPipeline,
    frames: Iterator[DetectedFrame],
    publish_event: Callable[[Event], None],
    args: argparse.Namespace,
    append: bool,
) -> int:
    from mmfruit.counting.event_writer import open_event_writer
    from mmfruit.visualization.tracks import open_annotated_video

    # No file is changed until the source and the lines have proved usable.
    if (first_frame := next(frames, None)) is None:
        return EXIT_SUCCESS
    _, detections = first_frame
    size = (detections.width, detections.height)
    counter = pipeline.counter
    for line in counter.lines:
        line.validate_inside_frame(*size)

    with ExitStack() as outputs:
        on_frame = outputs.enter_context(open_annotated_video(args.draw, counter, size)) if args.draw else None
        write_event = None
        if args.out or not args.json:
            write_event = outputs.enter_context(open_event_writer(args.out, counter.detector.classes, append))

        def on_event(event: Event) -> None:
            # Written first, so that no sequence number is published again after a kill.
            if write_event:
                write_event(event)
            publish_event(event)

        try:
            pipeline.count_frames(chain([first_frame], frames), on_event, on_frame)
        except InputError as error:
            print_message(error)
            return EXIT_PARTIAL_FAILURE
    return EXIT_SUCCESS


def _print_summary(pipeline: CountingPipeline, args: argparse.Namespace) -> None:
    if dropped_count := pipeline.dropped_frame_count:
        total_count = dropped_count + pipeline.frame_count
        print_message(f"{dropped_count} of {total_count} frames were dropped, as detection is slower than the source")
    if args.json:
        print(json.dumps(pipeline.get_summary()))
        return
    counter = pipeline.counter
    columns = [("fruit", counter.counts)]
    if len(counter.lines) > 1:
        columns += [(f"line {name}", counts) for name, counts in counter.counts_by_line.items()]
    rows = [["grade", *(title for title, _ in columns)]]
    rows += [[grade, *(str(counts[grade]) for _, counts in columns)] for grade in counter.counts]
    rows.append(["all", *(str(sum(counts.values())) for _, counts in columns)])
    # Without --out, standard output has the events.
    print(format_table(rows), file=sys.stdout if args.out else sys.stderr)
