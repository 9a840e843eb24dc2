"""The rule for replacing an output path: only this program's own output of that kind, or with `--overwrite`."""

import stat
from collections.abc import Callable
from pathlib import Path

from mmfruit.errors import InputError


def validate_output_directory(directory: Path) -> None:
    """Raise `InputError` if a file or a broken link prevents `directory` from being created or written into."""
    for path in (directory, *directory.parents):
        if path.is_dir():
            return
        if path.exists(follow_symlinks=False):
            raise InputError(path, "expected a directory, got a file or a broken link")


def validate_output_file(path: Path, is_own_output: Callable[[Path], bool], overwrite: bool = False) -> None:
    """Raise `InputError` unless `path` may be written.

    Args:
        path: The file that a command is about to write.
        is_own_output: Whether an existing file's content is what this command writes.
        overwrite: Allow replacing any file, as `--overwrite` does.
    """
    if path.is_dir():
        raise InputError(path, "expected a file, got a directory")
    validate_output_directory(path.parent)
    if overwrite or not path.is_file():
        return
    # The permission bits, since `os.access` allows root everything.
    if not path.stat().st_mode & stat.S_IWUSR:
        raise InputError(path, "is read-only; choose another path, or pass --overwrite")
    # An empty file, such as `mktemp` creates, has nothing to lose.
    if path.stat().st_size and not is_own_output(path):
        raise InputError(path, "exists and was not written by this command; choose another path, or pass --overwrite")
