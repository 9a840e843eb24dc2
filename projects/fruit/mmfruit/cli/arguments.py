"""The command-line arguments that several commands take."""

import argparse
from collections.abc import Callable
from contextlib import suppress
from math import inf

from mmfruit.errors import InputError

ANNOTATION_FORMATS = ("labelme", "coco", "voc", "yolo")


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that every command takes. `run_command` applies `--import` and `--threads`."""
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="register your own modules, by name or .py path; may be repeated",
    )
    parser.add_argument("--threads", type=create_positive_parser(int), metavar="N", help="default: the usable CPUs")
    parser.add_argument("--overwrite", action="store_true", help="replace output files that mmfruit did not write")


def add_device(parser: argparse.ArgumentParser) -> None:
    """Add `--device` to `parser`."""
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU, if there is one)")


def add_engine(parser: argparse.ArgumentParser) -> None:
    """Add `--engine` to `parser`."""
    parser.add_argument(
        "--engine", choices=["onnxruntime", "openvino"], help="the backend for an export (default: the faster)"
    )


def add_score(parser: argparse.ArgumentParser) -> None:
    """Add `--score` to `parser`."""
    parser.add_argument(
        "--score", type=_parse_score, metavar="S", help="score threshold (default: the one selected on val)"
    )


def add_weights(parser: argparse.ArgumentParser) -> None:
    """Add the positional `WEIGHTS` to `parser`."""
    parser.add_argument("weights", metavar="WEIGHTS", help="a checkpoint, an export, `fruit` or `strawberry`")


def add_tiling(parser: argparse.ArgumentParser) -> None:
    """Add `--tile`, `--tile-size` and `--no-tile` to `parser`. `resolve_tiling` combines them."""
    parser.add_argument(
        "--tile",
        action=argparse.BooleanOptionalAction,
        help="always or never process large images in tiles (default: only those whose objects are too small)",
    )
    parser.add_argument(
        "--tile-size",
        type=create_positive_parser(int),
        metavar="PX",
        help="always use square tiles of this size (--tile alone uses the training images' size)",
    )


def resolve_tiling(args: argparse.Namespace) -> bool | int | None:
    """Return the `tile` argument of `mmfruit.load` for the flags of `add_tiling` in `args`."""
    if args.tile_size and args.tile is False:
        raise InputError("--no-tile", f"cannot be combined with --tile-size {args.tile_size}")
    return args.tile_size or args.tile


def add_cfg_options(parser: argparse.ArgumentParser) -> None:
    """Add `--cfg-options` to `parser`."""
    parser.add_argument("--cfg-options", nargs="+", action="extend", default=[], metavar="K=V", help="config overrides")


def add_group_by(parser: argparse.ArgumentParser) -> None:
    """Add `--group-by` to `parser`."""
    parser.add_argument("--group-by", choices=["folder"], help="keep each subdirectory (a tree, a day) in one split")


def add_launcher(parser: argparse.ArgumentParser) -> None:
    """Add `--launcher`, and the `--local-rank` that a launcher passes, to `parser`."""
    parser.add_argument("--launcher", choices=["none", "pytorch", "slurm", "mpi"], default="none")
    parser.add_argument("--local-rank", "--local_rank", type=int, default=0, help=argparse.SUPPRESS)


def create_positive_parser[Number: (int, float)](number_type: type[Number]) -> Callable[[str], Number]:
    """Return an argparse `type` that accepts a finite `number_type` above zero."""

    def parse_positive_number(text: str) -> Number:
        if not 0 < (value := number_type(text)) < inf:
            raise ValueError(text)
        return value

    # argparse puts this name in its error message.
    parse_positive_number.__name__ = f"positive {number_type.__name__}"
    return parse_positive_number


def _parse_score(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (score := float(text)) <= 1:
            return score
    raise argparse.ArgumentTypeError(f"expected a number in [0, 1], got {text}")
