"""Reading a config file, and the setup that training and testing have in common."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, cast

from mmdet.registry import RUNNERS
from mmengine import Config
from mmengine.dist import is_main_process

import mmfruit.plugins  # noqa: F401
from mmfruit.configs import get_recipe_path
from mmfruit.engine.checkpoint import Checkpoint, CheckpointMetadata
from mmfruit.engine.config.overrides import apply_options
from mmfruit.engine.config.tree import get_entry_class, is_entry_of
from mmfruit.engine.config.validation import load_detector_config
from mmfruit.engine.distributed import broadcast_from_rank_zero, init_distributed
from mmfruit.engine.resume import StartingPoint
from mmfruit.engine.runner import FruitRunner
from mmfruit.errors import InputError
from mmfruit.utils.atomic_write import translate_disk_full_error
from mmfruit.utils.work_dir import open_output_directory

# The keys that determine how the processes start.
PROCESS_KEYS = ("launcher", "device", "env_cfg")
# The keys that `--recipe` replaces.
_RECIPE_KEYS = (
    *("pretrained", "freeze_stem", "fit_priors", "prior_match_iou", "one_box_per_fruit", "joint_score"),
    *("train_pipeline", "train_dataloader", "train_cfg", "val_cfg", "custom_hooks"),
    *("optim_wrapper", "param_scheduler", "auto_scale_lr"),
)
# The size at which a paper trains all of its models. The YOLOv5s-BQC paper states none.
_RECIPE_INPUT_SIZES = {"strawberry": 320, "jujube": 300}


def read_config(config_path: Path, recipe: str | None = None) -> Config:
    """Read a config whose runner is a `FruitRunner`.

    Args:
        config_path: The config file.
        recipe: The name of a paper, whose training recipe replaces the config's.
    """
    try:
        cfg = Config.fromfile(config_path)
    except Exception as error:  # A config is a program, and can raise anything.
        raise InputError(config_path, f"cannot be read as a config: {type(error).__name__}: {error}") from None
    if not is_entry_of({"type": cfg.get("runner_type")}, RUNNERS, FruitRunner):
        raise InputError(
            config_path, "not an mmfruit config; inherit from one, whose path `mmfruit models NAME` prints"
        )
    if recipe:
        paper_input = cfg.pop("paper_input", None)
        if paper_input and "crop_size" in cfg:
            _restore_paper_input(cfg, paper_input)
        recipe_cfg = Config.fromfile(get_recipe_path(recipe))
        for key in _RECIPE_KEYS:
            cfg[key] = recipe_cfg.get(key)
        cfg.input_size = _RECIPE_INPUT_SIZES.get(recipe, cfg.input_size)
        # The papers start from ImageNet or from random weights.
        cfg.pop("pretrained_detector", None)
    return cfg


def _restore_paper_input(cfg: Config, paper_input: Mapping[str, Any]) -> None:
    """Undo the settings with which a paper's network trains on crops. An `input_size` that `cfg` sets stays."""
    cfg.pop("crop_size")
    cfg.pop("input_scale", None)
    cfg.keep_ratio = paper_input["keep_ratio"]
    cfg.input_size = cfg.input_size or paper_input["input_size"]


def copy_trained_input_size(cfg: Config, checkpoint: Checkpoint, checkpoint_path: object) -> None:
    """Set `input_size` and `keep_ratio` in `cfg` to the values that `checkpoint` was trained with."""
    cfg.input_size = load_detector_config(checkpoint, checkpoint_path, cfg).input_size
    cfg.keep_ratio = CheckpointMetadata.from_checkpoint(checkpoint).keep_ratio


def init_processes(cfg: Config, options: Mapping[str, Any]) -> None:
    """Apply those of `options` that are below `PROCESS_KEYS` to `cfg`, and initialize the process group."""
    apply_options(cfg, {key: value for key, value in options.items() if key.partition(".")[0] in PROCESS_KEYS})
    init_distributed(cfg)


@contextmanager
def open_distributed_work_dir(directory: str | Path | None, name: str) -> Iterator[Path]:
    """Like `open_output_directory`, but every rank gets the directory that rank 0 chose."""
    with open_output_directory(directory, name) if is_main_process() else nullcontext() as local_directory:
        work_dir = Path(broadcast_from_rank_zero(str(local_directory)))
        with translate_disk_full_error(work_dir):
            yield work_dir


def build_runner(cfg: Config, start: StartingPoint) -> FruitRunner:
    """Build the `runner_type` of `cfg`, which loads the checkpoint of `start`."""
    runner_class = cast("type[FruitRunner]", get_entry_class({"type": cfg.runner_type}, RUNNERS))
    return runner_class.from_cfg(cfg, start)
