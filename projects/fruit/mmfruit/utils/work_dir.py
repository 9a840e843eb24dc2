"""Work directories: creating one, finding a saved run, and the names of a run's files."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from mmfruit.errors import InputError

# The weights with the highest selection score on the validation split.
BEST_CHECKPOINT = "best.pth"
# The latest training state.
LAST_CHECKPOINT = "last.pth"
# The state before the first step, until there is a `LAST_CHECKPOINT`. It is untrained, so a new run may replace it.
START_CHECKPOINT = "start.ckpt"
# MMEngine's pointer to the checkpoint to resume.
LAST_CHECKPOINT_POINTER = "last_checkpoint"
# The resolved config.
CONFIG_FILE = "config.py"
# The image paths of each split.
SPLIT_FILE = "split.json"
# One row of metrics per validation.
HISTORY_FILE = "history.csv"
# The plot of `HISTORY_FILE`.
CURVES_FILE = "curves.png"
# MMEngine's log.
LOG_FILE = "train.log"
# The parent of the default work directories.
_WORK_DIRS = Path("work_dirs")


class RunFinished(InputError):
    """The run to resume has used its whole budget."""


@contextmanager
def open_output_directory(directory: str | Path | None, name: str) -> Iterator[Path]:
    """Yield a command's output directory.

    Args:
        directory: The directory that the user chose, if any.
        name: Otherwise a new `work_dirs/NAME`, `NAME-2`, ... is created, and removed again if it stays empty.
    """
    if directory:
        yield Path(directory)
        return
    _WORK_DIRS.mkdir(exist_ok=True)
    for number in count(1):
        new_directory = _WORK_DIRS / (name if number == 1 else f"{name}-{number}")
        # `mkdir` is atomic, so two concurrent commands get different directories.
        with suppress(FileExistsError):
            new_directory.mkdir(parents=True)
            break
    try:
        yield new_directory
    finally:
        with suppress(OSError):
            os.removedirs(new_directory)


def find_saved_state(work_dir: Path) -> Path | None:
    """Return the checkpoint in `work_dir` that its run resumes from, if there is one."""
    candidates = (work_dir / LAST_CHECKPOINT, work_dir / START_CHECKPOINT)
    return next(filter(Path.is_file, candidates), None)


def find_latest_run(name: str) -> Path | None:
    """Return the most recently saved of the directories that `open_output_directory` created for `name`."""
    pattern = re.compile(rf"{re.escape(name)}(-\d+)?")
    work_dirs = [path for path in _WORK_DIRS.glob("*") if pattern.fullmatch(path.name)]
    saved_states = list(filter(None, map(find_saved_state, work_dirs)))
    return max(saved_states, key=lambda path: path.stat().st_mtime).parent if saved_states else None


def has_run(work_dir: Path) -> bool:
    """Return whether `work_dir` holds any trained weights."""
    return any(work_dir.glob("[!.]*.pth"))
