"""The files in a run's work directory, and the check that none of them replaces a user's file."""

import csv
import json
import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from io import StringIO
from pathlib import Path

from mmfruit.data.dataset import AnnotatedDataset
from mmfruit.engine.config.dump import is_generated_config
from mmfruit.engine.resume import StartingPoint
from mmfruit.errors import InputError
from mmfruit.structures.annotations import SPLITS
from mmfruit.utils.atomic_write import write_text
from mmfruit.utils.output_guard import validate_output_file
from mmfruit.utils.work_dir import (
    BEST_CHECKPOINT,
    CONFIG_FILE,
    CURVES_FILE,
    HISTORY_FILE,
    LAST_CHECKPOINT,
    LAST_CHECKPOINT_POINTER,
    LOG_FILE,
    SPLIT_FILE,
    START_CHECKPOINT,
    has_run,
)
from mmfruit.visualization.plot_files import is_own_plot, list_plot_files

# The first line of `HISTORY_FILE`.
_HISTORY_HEADER = re.compile(rb"epoch,minutes,lr,loss,\S*score_threshold")
# The first line of `LOG_FILE`, from `FruitRunner._log_env`.
_LOG_HEADER = re.compile(rb"[\d/]+ [\d:]+ - mmengine - INFO - Python .*, torch \S+, \d+ threads")


def write_split_file(work_dir: Path, dataset: AnnotatedDataset) -> None:
    """Write the image paths of each split of `dataset`, relative to its root."""
    image_paths = {
        split: [record.path.relative_to(dataset.root).as_posix() for record in dataset.filter_split(split)]
        for split in SPLITS
    }
    write_text(work_dir / SPLIT_FILE, _format_splits(image_paths))


def write_history_file(work_dir: Path, history: Sequence[Mapping[str, float]]) -> None:
    """Write `history`, which has one row of metrics per validation."""
    buffer = StringIO()
    writer = csv.DictWriter(buffer, list(history[0]), extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: f"{value:.5g}" for key, value in row.items()} for row in history)
    write_text(work_dir / HISTORY_FILE, buffer.getvalue())


def validate_work_dir(work_dir: Path, start: StartingPoint, overwrite: bool) -> None:
    """Raise `InputError` if training in `work_dir` would replace another run, or a file that mmfruit did not write.

    Args:
        work_dir: The run's directory, which need not exist.
        start: How the run starts.
        overwrite: Allow replacing both, as `--overwrite` does.
    """
    if work_dir.is_file():
        raise InputError(work_dir, "expected a directory, got a file")
    if has_run(work_dir) and not (start.is_in_work_dir or overwrite):
        advice = "continue it with --resume, choose another --work-dir, or pass --overwrite"
        raise InputError(work_dir, f"already holds a run; {advice}")
    for name, is_own_output in _RUN_FILES.items():
        # A continued run leaves its config as it is.
        if not (start.is_in_work_dir and name == CONFIG_FILE):
            validate_output_file(work_dir / name, is_own_output, overwrite)


def remove_run_files(work_dir: Path) -> None:
    """Remove what an earlier run left in `work_dir`, after `validate_work_dir` has allowed replacing it."""
    for name in _RUN_FILES:
        (work_dir / name).unlink(missing_ok=True)


def _format_splits(image_paths: object) -> str:
    return json.dumps(image_paths, indent=1) + "\n"


def _read_first_line(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.readline(4096)


def _is_checkpoint(path: Path) -> bool:
    """Decided from the pickle's bytes, without loading any tensor."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(b"mmfruit" in archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))


def _is_log(path: Path) -> bool:
    """An empty one too, which a killed run can leave."""
    first_line = _read_first_line(path)
    return not first_line or _LOG_HEADER.match(first_line) is not None


def _is_history(path: Path) -> bool:
    return path.is_file() and _HISTORY_HEADER.match(_read_first_line(path)) is not None


def _is_split_file(path: Path) -> bool:
    """A user's file may have the same keys, so the formatting must match too, and a run's log must be beside it."""
    text = path.read_text(encoding="utf-8", errors="replace")
    try:
        image_paths = json.loads(text)
    except ValueError:
        return False
    has_split_keys = isinstance(image_paths, dict) and tuple(image_paths) == SPLITS
    is_in_run = path.with_name(LOG_FILE).is_file() or has_run(path.parent)
    return has_split_keys and is_in_run and text == _format_splits(image_paths)


# Each file that training writes, and whether an existing file of that name is training's own.
_RUN_FILES: dict[str, Callable[[Path], bool]] = {
    CONFIG_FILE: is_generated_config,
    SPLIT_FILE: _is_split_file,
    **{path.name: is_own_plot for path in list_plot_files(Path(CURVES_FILE)) if path.name != CURVES_FILE},
    CURVES_FILE: lambda path: _is_history(path.with_name(HISTORY_FILE)),
    HISTORY_FILE: _is_history,
    LOG_FILE: _is_log,
    LAST_CHECKPOINT_POINTER: lambda path: _read_first_line(path) == LAST_CHECKPOINT.encode(),
    START_CHECKPOINT: _is_checkpoint,
    LAST_CHECKPOINT: _is_checkpoint,
    BEST_CHECKPOINT: _is_checkpoint,
}
