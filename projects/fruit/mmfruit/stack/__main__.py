"""Run one of MMDetection's own tools with the patches applied, which its imports need before it reads a config."""

import argparse
import runpy
import sys
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path


def main(argv: Sequence[str] | None = None) -> None:
    """Run the tool that the first of `argv` names, with the others as its arguments."""
    parser = argparse.ArgumentParser(prog="python -m mmfruit.stack", description=__doc__)
    parser.add_argument("tool", metavar="TOOL", help="a script's path, or a name such as `test` or `get_flops`")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="...", help="the tool's arguments")
    args = parser.parse_args(argv)
    tools_directory = Path(str(files("mmdet")), ".mim", "tools")
    # Not deeper, where the tracking tools have the same names.
    script_paths = {path.stem: path for pattern in ("*/*.py", "*.py") for path in tools_directory.glob(pattern)}
    script_path = script_paths.get(args.tool, Path(args.tool))
    if not script_path.is_file():
        parser.error(f"{args.tool} is neither a file nor the name of a script in {tools_directory}")
    sys.argv = [str(script_path), *args.arguments]
    runpy.run_path(str(script_path), run_name="__main__")


if __name__ == "__main__":
    main()
