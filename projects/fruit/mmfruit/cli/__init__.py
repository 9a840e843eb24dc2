"""The `mmfruit` command: argument parsing and printing. Each command imports its dependencies when it runs."""

import argparse
from collections.abc import Sequence
from typing import override

from mmfruit.cli import benchmark, count, data, demo, explain, export, models, predict, serve, study, test, train
from mmfruit.cli.arguments import add_common_arguments
from mmfruit.cli.error_handling import run_command

_COMMANDS = {
    "demo": demo,
    "models": models,
    "data": data,
    "train": train,
    "test": test,
    "predict": predict,
    "count": count,
    "serve": serve,
    "explain": explain,
    "export": export,
    "benchmark": benchmark,
    "study": study,
}


class _VersionAction(argparse.Action):
    """Unlike argparse's version action, this imports the slow `importlib.metadata` only when it is used."""

    @override
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"mmfruit {version('mmfruit')}")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command.

    Args:
        argv: The command-line arguments. By default those of this process.

    Returns:
        The exit status.
    """
    parser = argparse.ArgumentParser(prog="mmfruit", description="Detect and grade fruit.", suggest_on_error=True)
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="print the version and exit")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
        # `data` adds the common arguments to its own subparsers.
        if module is not data:
            add_common_arguments(subparser)
        subparser.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    return run_command(args.run, args)
