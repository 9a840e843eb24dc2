"""Atomic file writes: a reader sees the old content or the new, never a truncated file."""

import errno
import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mmfruit.errors import InputError

_DISK_FULL_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


@contextmanager
def translate_disk_full_error(path: Path) -> Iterator[None]:
    """Raise `InputError` for `path` if the disk fills in the block, since the `OSError` names no file."""
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_FULL_ERRNOS:
            raise
        raise InputError(path, f"cannot be written: {error.strerror}; what was saved before is intact") from None


def get_temporary_path(path: Path) -> Path:
    """Return a hidden sibling of `path` for this process. It keeps the suffix, from which libraries infer formats."""
    return path.with_name(f".{os.getpid()}-{path.name}")


def remove_temporary_files(path: Path) -> None:
    """Delete the temporary files of killed writers of `path`. The caller must know that no writer is running."""
    for temporary_path in _resolve_link(path).parent.glob(f".[0-9]*-{glob.escape(path.name)}"):
        temporary_path.unlink()


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Write a file atomically, creating its directory if needed.

    Args:
        path: The file to create or replace. An existing file keeps its permissions, a symbolic link keeps pointing
            to the file, and a device or a pipe is written to directly.

    Yields:
        A temporary path to write to, which becomes `path` only if the block succeeds.
    """
    if path.is_char_device() or path.is_fifo():
        yield path
        return
    target_path = _resolve_link(path)
    # Beside the target, since a rename cannot cross file systems, but with the suffix that the caller chose.
    temporary_path = get_temporary_path(target_path.with_name(path.name))
    with translate_disk_full_error(path):
        target_path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            # The target may be new, or on a file system without permissions, such as FAT.
            with suppress(FileNotFoundError, PermissionError):
                shutil.copymode(target_path, temporary_path)
            temporary_path.replace(target_path)
        finally:
            temporary_path.unlink(missing_ok=True)


def _resolve_link(path: Path) -> Path:
    return path.resolve() if path.is_symlink() else path


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, in UTF-8."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")
