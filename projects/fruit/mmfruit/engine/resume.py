"""Deciding between resuming a run, starting one and refusing, and the state that MMEngine's `resume` omits."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine import Config

from mmfruit.engine.checkpoint import Checkpoint, CheckpointMetadata, read_checkpoint, to_builtin_types
from mmfruit.errors import InputError
from mmfruit.utils.work_dir import LAST_CHECKPOINT, RunFinished, find_saved_state, has_run

# A resumed run's config must equal its checkpoint's in these keys.
_IMMUTABLE_KEYS = (
    "model",
    "pretrained",
    "freeze_stem",
    "prior_match_iou",
    "classes",
    "input_size",
    "crop_size",
    "keep_ratio",
    "train_cfg",
    "optim_wrapper",
    "param_scheduler",
    "randomness",
)


@dataclass(frozen=True)
class StartingPoint:
    """The checkpoint that a runner loads.

    Args:
        path: Its path or pretrained model name, or None for a run that starts from no checkpoint.
        checkpoint: Its contents.
        is_resume: Whether the optimizer, schedule and random state are restored too, not only the weights.
        is_in_work_dir: Whether it is the saved state of the run in the work directory, which is then continued.
    """

    path: str | None = None
    checkpoint: Checkpoint | None = None
    is_resume: bool = False
    is_in_work_dir: bool = False


def find_starting_point(
    work_dir: Path, resume: bool = False, resume_from: str | None = None, weights: str | None = None
) -> StartingPoint:
    """Decide how a run starts, and read its checkpoint.

    Args:
        work_dir: The run's directory.
        resume: Whether to resume. If nothing was saved in `work_dir`, the run starts instead.
        resume_from: With `resume`, the checkpoint to resume instead of the one in `work_dir`.
        weights: The initial weights of a run that is not resumed.
    """
    saved_state = find_saved_state(work_dir)
    if not (resume and (resume_from or saved_state or has_run(work_dir))):
        return StartingPoint(str(weights), read_checkpoint(weights)) if weights else StartingPoint()
    path = Path(resume_from or saved_state or work_dir / LAST_CHECKPOINT)
    if not path.is_file():
        raise InputError(path, "no such file, so there is no run to resume")
    checkpoint = read_checkpoint(path)
    if "budget" not in checkpoint:
        raise InputError(path, f"holds weights only; resume from {LAST_CHECKPOINT}")
    is_in_work_dir = saved_state is not None and path.samefile(saved_state)
    return StartingPoint(str(path), checkpoint, is_resume=True, is_in_work_dir=is_in_work_dir)


def validate_resumable(cfg: Config, checkpoint: Checkpoint) -> None:
    """Raise `InputError` if `cfg` differs from the run that saved `checkpoint`, or `RunFinished` if that is done."""
    checkpoint_cfg = CheckpointMetadata.from_checkpoint(checkpoint).run_config
    for key in _IMMUTABLE_KEYS:
        if key in checkpoint_cfg and to_builtin_types(cfg.get(key)) != checkpoint_cfg[key]:
            raise InputError(cfg.load_from, f"was trained with another `{key}`; to change it, start a run with --from")
    if checkpoint["budget"]["progress"] >= 1:
        raise RunFinished(Path(cfg.load_from).parent, "this run has finished; to train further, start one with --from")


def get_random_state() -> dict[str, Any]:
    """Return the state of Python's, NumPy's and PyTorch's random number generators."""
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def restore_random_state(state: dict[str, Any]) -> None:
    """Restore a `state` that `get_random_state` returned."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])
