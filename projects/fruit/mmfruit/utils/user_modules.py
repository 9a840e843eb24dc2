"""Importing the modules that `--import` names."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from mmfruit.errors import InputError


def import_user_modules(names: Sequence[str]) -> None:
    """Import the user's modules, which register their classes.

    Args:
        names: Each is a .py file's path, or the name of a module on `sys.path` or in the current directory.
    """
    # A user's module may import `mmdet.models`, which needs the patches.
    if names and find_spec("mmdet"):
        import_module("mmfruit.plugins")
    for name in names:
        if name.endswith(".py"):
            _import_file(name)
        else:
            _import_from_directory(name, Path.cwd(), source=name)


def _import_file(name: str) -> None:
    path = Path(name).absolute()
    if not path.is_file():
        raise InputError(f"--import {name}", "no such file")
    # By module name, so that worker processes and a config's `custom_imports` get the same module.
    imported_path = _import_from_directory(path.stem, path.parent, source=name)
    if not (imported_path and path.samefile(imported_path)):
        raise InputError(f"--import {name}", f"another module is already called {path.stem}; rename the file")


def _import_from_directory(module_name: str, directory: Path, source: str) -> str | None:
    """Import `module_name` with `directory` last on `sys.path`, and return the module's file."""
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
    try:
        return getattr(import_module(module_name), "__file__", None)
    except Exception as error:  # A module is a program, and can raise anything.
        raise InputError(f"--import {source}", f"{type(error).__name__}: {error}") from error
