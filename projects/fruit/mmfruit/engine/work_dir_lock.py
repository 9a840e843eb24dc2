"""The lock that lets one process at a time train in a work directory. The system releases it when the process ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from mmengine.dist import is_main_process

from mmfruit.errors import InputError
from mmfruit.utils.atomic_write import remove_temporary_files
from mmfruit.utils.work_dir import BEST_CHECKPOINT, LAST_CHECKPOINT, START_CHECKPOINT

_LOCK_FILE = ".lock"


@contextmanager
def lock_work_dir(work_dir: Path) -> Iterator[None]:
    """Hold the lock on `work_dir`, or raise `InputError` if another run does. Rank 0 holds it for all ranks."""
    if not is_main_process():
        yield
        return
    try:
        lock = FileLock(work_dir / _LOCK_FILE, blocking=False).acquire()
    except Timeout:
        raise InputError(work_dir, "another run is training in it; choose another --work-dir") from None
    with lock:
        for name in (BEST_CHECKPOINT, LAST_CHECKPOINT, START_CHECKPOINT):
            remove_temporary_files(work_dir / name)
        yield


def validate_unlocked(work_dir: Path) -> None:
    """Raise `InputError` if another run is training in `work_dir`, without creating any file."""
    if (work_dir / _LOCK_FILE).exists():
        with lock_work_dir(work_dir):
            pass
