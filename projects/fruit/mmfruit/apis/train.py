"""Building a training runner from a config file and command-line options."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine import Config

from mmfruit.apis.config import PROCESS_KEYS, build_runner, init_processes, open_distributed_work_dir, read_config
from mmfruit.engine.checkpoint import Checkpoint
from mmfruit.engine.config.derived_values import remove_derived_values
from mmfruit.engine.config.overrides import apply_options
from mmfruit.engine.config.validation import load_run_config
from mmfruit.engine.resume import find_starting_point
from mmfruit.engine.run_files import validate_work_dir
from mmfruit.engine.runner import FruitRunner
from mmfruit.engine.work_dir_lock import validate_unlocked
from mmfruit.errors import InputError
from mmfruit.utils.work_dir import find_latest_run


def build_train_runner(
    config_path: Path,
    options: Mapping[str, Any],
    recipe: str | None = None,
    start_from: str | None = None,
    overwrite: bool = False,
) -> FruitRunner:
    """Build a runner whose `train` starts or resumes a run. A resumed run takes its settings from its checkpoint.

    Args:
        config_path: The config file.
        options: Config overrides, by dotted key. With `resume`, `load_from` names the checkpoint to resume.
        recipe: The name of a paper, whose training recipe replaces the config's.
        start_from: The initial weights of a run that is not resumed.
        overwrite: Allow replacing an earlier run or a user's files in the work directory.
    """
    cfg = read_config(config_path, recipe)
    cfg.setdefault("model_name", config_path.stem)
    cfg.setdefault("sources", None)
    init_processes(cfg, options)
    resume = options.get("resume", cfg.resume)
    directory = options.get("work_dir") or cfg.get("work_dir")
    if resume and not directory:
        directory = find_latest_run(cfg.model_name)
    with open_distributed_work_dir(directory, cfg.model_name) as work_dir:
        validate_unlocked(work_dir)
        weights = options.get("load_from") or start_from or options.get("load_from", cfg.load_from)
        start = find_starting_point(work_dir, resume, options.get("load_from"), weights)
        # `train` validates the directory too, but only after the dataset has been read.
        if not start.is_in_work_dir:
            validate_work_dir(work_dir, start, overwrite)
        if start.checkpoint and start.is_resume:
            cfg = _merge_resumed_config(cfg, start.checkpoint, start.path)
        apply_options(cfg, {**options, "work_dir": str(work_dir)})
        runner = build_runner(cfg, start)
        runner.overwrite = overwrite
        return runner


def _merge_resumed_config(cfg: Config, checkpoint: Checkpoint, checkpoint_path: object) -> Config:
    cfg = remove_derived_values(cfg)
    checkpoint_cfg = load_run_config(checkpoint, checkpoint_path, cfg)
    if checkpoint_cfg.get("model_name", cfg.model_name) != cfg.model_name:
        raise InputError(checkpoint_path, f"is a run of {checkpoint_cfg.model_name}, not of {cfg.model_name}")
    # How processes start depends on this machine, not on the one that saved the checkpoint.
    for key in checkpoint_cfg.keys() - {*PROCESS_KEYS}:
        cfg[key] = checkpoint_cfg[key]
    return cfg
