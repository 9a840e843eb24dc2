"""List the built-in models, or print the path of one's config."""

import argparse

from mmfruit.cli.error_handling import EXIT_SUCCESS
from mmfruit.configs import find_config, list_builtin_configs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `mmfruit models` to `parser`."""
    parser.add_argument("name", nargs="?", metavar="NAME")


def run(args: argparse.Namespace) -> int:
    """Run `mmfruit models` with the parsed `args`, and return its exit status."""
    print(find_config(args.name) if args.name else "\n".join(list_builtin_configs()))
    return EXIT_SUCCESS
