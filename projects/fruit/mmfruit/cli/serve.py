"""Detect over HTTP, and position counting lines on a live page."""

import argparse
import os
import re
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import mmfruit
from mmfruit.cli.arguments import (
    add_device,
    add_engine,
    add_score,
    add_tiling,
    add_weights,
    create_positive_parser,
    resolve_tiling,
)
from mmfruit.cli.error_handling import EXIT_SUCCESS, print_message
from mmfruit.errors import InputError
from mmfruit.serving.limits import Limits

if TYPE_CHECKING:
    from mmfruit.counting.config import CountingConfig
    from mmfruit.serving.live_view import LiveView

# The environment variable that holds the token. Unlike a flag, other users of the machine cannot read it.
_TOKEN_VARIABLE = "MMFRUIT_TOKEN"
# The modules that the `serve` extra installs.
_DEPENDENCIES = ("starlette", "uvicorn", "python_multipart", "tomlkit")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `mmfruit serve` to `parser`."""
    add_weights(parser)
    parser.add_argument(
        "source", metavar="SOURCE", nargs="?", help="for the live view: a video, a camera's number, or a stream's URL"
    )
    parser.add_argument("--host", default="127.0.0.1", help="any but loopback needs a token (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8000, help="0 selects a free one (default: %(default)s)")
    parser.add_argument(
        "--token", help=f"what clients must send (default: ${_TOKEN_VARIABLE}, or a random one if --host needs it)"
    )
    parser.add_argument(
        "--config", type=Path, metavar="FILE.toml", help="the settings of `count`, in which the page saves the lines"
    )
    parser.set_defaults(**Limits()._asdict())
    for flag, number_type, description in [
        ("--max-upload-mb", float, "the largest request"),
        ("--max-megapixels", float, "the largest image"),
        ("--max-queue", int, "the images in progress, beyond which requests get 503"),
    ]:
        help_text = f"{description} (default: %(default)s)"
        parser.add_argument(flag, type=create_positive_parser(number_type), metavar="N", help=help_text)
    add_score(parser)
    add_tiling(parser)
    add_device(parser)
    add_engine(parser)


def run(args: argparse.Namespace) -> int:
    """Run `mmfruit serve` with the parsed `args` until SIGINT or SIGTERM, and return its exit status."""
    if missing_names := [name for name in _DEPENDENCIES if not find_spec(name)]:
        cause = f'needs {", ".join(missing_names)}: in the project\'s directory, run pip install ".[serve]"'
        raise InputError("serve", cause)
    from secrets import token_urlsafe

    from mmfruit.serving.access import is_loopback_host
    from mmfruit.serving.app import create_app
    from mmfruit.serving.detection_queue import DetectionQueue
    from mmfruit.serving.server import Server, create_listener

    config = _read_config(args)
    user_token = _get_user_token(args)
    with ExitStack() as resources:
        listener = resources.enter_context(create_listener(args.host, args.port))
        address, port, *_ = listener.getsockname()
        generated_token = None if user_token or is_loopback_host(address) else token_urlsafe(24)
        detector = _load_detector(args, config, resolve_tiling(args))
        limits = Limits(args.max_upload_mb, args.max_megapixels, args.max_queue)
        queue = resources.enter_context(DetectionQueue(detector, limits))
        live_view = resources.enter_context(_create_live_view(args, config)) if args.source else None
        app = create_app(queue, live_view, Path(args.weights).name, user_token or generated_token)
        server = Server(app, lambda: _print_address(address, port, generated_token), queue.close)
        server.run([listener])
    return EXIT_SUCCESS


def _read_config(args: argparse.Namespace) -> CountingConfig:
    from mmfruit.counting.config import CountingConfig, apply_overrides, read_config

    if args.config and args.source and not args.config.exists():
        print_message(f"{args.config}: does not exist yet; saving the lines creates it")
        return CountingConfig(score=args.score)
    return apply_overrides(read_config(args.config) if args.config else CountingConfig(), score=args.score)


def _get_user_token(args: argparse.Namespace) -> str | None:
    source, token = ("--token", args.token)
    if token is None:
        source, token = (_TOKEN_VARIABLE, os.environ.get(_TOKEN_VARIABLE) or None)
    if token is not None and not re.fullmatch("[!-~]+", token):
        raise InputError(source, "expected printable ASCII characters without spaces")
    return token


def _load_detector(args: argparse.Namespace, config: CountingConfig, tile: bool | int | None) -> mmfruit.Detector:
    return mmfruit.load(args.weights, device=args.device, score=config.score, engine=args.engine, tile=tile)


def _create_live_view(args: argparse.Namespace, config: CountingConfig) -> LiveView:
    from mmfruit.serving.line_editor import LineEditor
    from mmfruit.serving.live_view import LiveView

    # A detector of its own: a checkpoint's is not thread-safe.
    detector = _load_detector(args, config, tile=False)
    return LiveView(args.source, LineEditor(detector, config, args.config, args.overwrite))


def _print_address(address: str, port: int, generated_token: str | None) -> None:
    from socket import gethostname

    host = f"[{address}]" if ":" in address else address
    if address in {"0.0.0.0", "::"}:
        host = gethostname()
    # A browser does not send a URL's fragment, so no proxy logs it.
    fragment = f"#token={generated_token}" if generated_token else ""
    print_message(f"serving at http://{host}:{port}/{fragment} (Ctrl-C stops it)")
    if generated_token:
        print_message(f"programs send `Authorization: Bearer {generated_token}`; set {_TOKEN_VARIABLE} to keep a token")
