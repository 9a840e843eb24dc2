"""MMEngine's `Runner`, with the classes, priors and splits taken from the dataset."""

import logging
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from pathlib import Path
from time import monotonic
from typing import Any, Self, override
from uuid import uuid4

import torch
from mmdet.registry import PARAM_SCHEDULERS
from mmengine import Config
from mmengine.dist import barrier, master_only
from mmengine.logging import MessageHub, MMLogger
from mmengine.model import is_model_wrapper, revert_sync_batchnorm
from mmengine.registry import RUNNERS
from mmengine.runner import Runner
from torch import nn

from mmfruit.data.dataset import AnnotatedDataset
from mmfruit.data.issues import report_issues
from mmfruit.data.merging import load_sources
from mmfruit.data.splits import has_declared_split, merge_split_history, split_for_testing, split_for_training
from mmfruit.engine.amp import keep_losses_in_float32
from mmfruit.engine.checkpoint import Checkpoint, CheckpointMetadata, load_weights, read_checkpoint
from mmfruit.engine.config.build_errors import translate_build_errors
from mmfruit.engine.config.dataset_defaults import fit_config
from mmfruit.engine.config.derived_values import remove_derived_values
from mmfruit.engine.config.dump import format_run_config, write_config_file
from mmfruit.engine.config.initial_weights import select_initial_weights
from mmfruit.engine.config.optional_parts import copy_optional_parts
from mmfruit.engine.config.propagation import build_detector_config, find_run_datasets, resolve_config
from mmfruit.engine.config.tree import is_entry_of, iter_config_dicts
from mmfruit.engine.config.validation import load_detector_config
from mmfruit.engine.device import limit_threads, select_device
from mmfruit.engine.distributed import init_distributed, wrap_distributed_model
from mmfruit.engine.resume import StartingPoint, find_starting_point, restore_random_state, validate_resumable
from mmfruit.engine.run_files import remove_run_files, validate_work_dir, write_split_file
from mmfruit.engine.run_log import FILE_HANDLER_CFG, DeferredFileHandler
from mmfruit.engine.schedulers import BudgetCosineLR, PlateauLR
from mmfruit.engine.weight_transfer import complete_weights, transfer_weights
from mmfruit.engine.work_dir_lock import lock_work_dir, validate_unlocked
from mmfruit.errors import InputError
from mmfruit.models.layers.depthwise_conv import speed_up_depthwise
from mmfruit.utils.atomic_write import translate_disk_full_error
from mmfruit.utils.memory import keep_freed_memory
from mmfruit.utils.work_dir import CONFIG_FILE, LOG_FILE


def _with_build_errors(build: Callable[..., Any]) -> Callable[..., Any]:
    """Return the runner method `build`, with its errors translated by `translate_build_errors`."""

    @wraps(build)
    def build_component(runner: FruitRunner, *args: Any, **options: Any) -> Any:
        with translate_build_errors(runner._resolved_cfg):
            return build(runner, *args, **options)

    return build_component


# In MMEngine's registry, not MMDetection's, because that is the one that MMDetection's tools/train.py uses.
@RUNNERS.register_module()
class FruitRunner(Runner):
    """Build it with `from_cfg`. Its `cfg` is the unresolved config, which checkpoints store.

    Attributes:
        dataset: The split dataset at `cfg.data_root`.
        image_splits: The split of each image in this run and in the runs of its initial weights, by content hash.
        checkpoint_metadata: The metadata of the checkpoint that was loaded last.
        started: When the budget in minutes began, on the monotonic clock.
        overwrite: Whether `train` may replace an earlier run or a user's files in the work directory.
    """

    dataset: AnnotatedDataset
    image_splits: dict[str, str]
    checkpoint_metadata: CheckpointMetadata
    started: float
    overwrite = False
    _start: StartingPoint
    # The contents of `_start.path`, until they are loaded.
    _unloaded_checkpoint: Checkpoint | None
    _random_state: dict[str, Any]
    _has_declared_split: bool
    _is_training = False
    # Only rank 0 has one.
    _log_handler: DeferredFileHandler | None = None

    def __init__(self, *, cfg: Config, **components: Any) -> None:
        self._resolved_cfg = cfg
        run_cfg = cfg.pop("unresolved_cfg")
        # MMEngine formats `cfg` twice for its logs, which with YAPF takes longer than building a model.
        run_cfg = Config(run_cfg.to_dict(), run_cfg.text, run_cfg.filename, format_python_code=False)
        super().__init__(cfg=run_cfg, **components)

    @classmethod
    @override
    def from_cfg(cls, cfg: Config, start: StartingPoint | None = None) -> Self:
        """Build a runner.

        Args:
            cfg: A config, resolved or not. One whose `train_cfg` is None is for testing only.
            start: The checkpoint to load, if it has been read already. By default `resume` and `load_from` decide.
        """
        start_time = monotonic()
        cfg = remove_derived_values(cfg)
        if cfg.data_root is None:
            raise InputError("data_root", "is not set; pass --data DIR, or --cfg-options data_root=DIR")
        cfg.data_root = str(cfg.data_root)
        device = select_device(cfg.device)
        limit_threads()
        init_distributed(cfg)
        if cfg.train_cfg:
            validate_unlocked(Path(cfg.work_dir))
            _validate_progress_based_schedulers(cfg)
        start = start or find_starting_point(Path(cfg.work_dir), cfg.resume, cfg.load_from, cfg.load_from)
        cfg.load_from = start.path
        if cfg.train_cfg and not start.path:
            start = find_starting_point(Path(cfg.work_dir), weights=select_initial_weights(cfg))
        cfg.resume = start.is_resume
        cfg.load_from = start.path

        history = CheckpointMetadata.from_checkpoint(start.checkpoint).image_splits if start.checkpoint else {}
        unsplit_dataset = load_sources(cfg.data_root, cfg.get("sources"), cfg.classes, history, cfg.get("group_by"))
        dataset, image_splits = _split_dataset(unsplit_dataset, cfg, history)
        checkpoint_cfg = _load_inherited_config(cfg, dataset, start)
        with translate_build_errors(cfg):
            fit_config(cfg, dataset, checkpoint_cfg)
            if start.checkpoint and start.is_resume:
                validate_resumable(cfg, start.checkpoint)
            resolved_cfg = resolve_config(cfg, dataset, device)
            for entry in find_run_datasets(resolved_cfg):
                entry["folder"] = dataset
            resolved_cfg.unresolved_cfg = cfg
            runner = super().from_cfg(resolved_cfg)

        runner.dataset = dataset
        runner.image_splits = image_splits
        runner.started = start_time
        runner._start = replace(start, checkpoint=None)
        runner._unloaded_checkpoint = start.checkpoint
        runner._has_declared_split = has_declared_split(unsplit_dataset)
        report_issues(dataset.issues if runner.rank == 0 else ())
        for issue in dataset.issues:
            runner.logger.info(issue)
        return runner

    @property
    def resumed(self) -> bool:
        return self._resume

    @property
    def detector(self) -> Any:
        """The model, without its distributed wrapper."""
        return self.model.module if is_model_wrapper(self.model) else self.model

    @override
    def build_logger(self, log_level: int | str = "INFO", log_file: str | None = None, **options: Any) -> MMLogger:
        """`log_level` applies to the console only."""
        # MMEngine's default name is the same for two runners that are built in the same second.
        defaults = {"name": uuid4().hex, "file_handler_cfg": dict(FILE_HANDLER_CFG)}
        logger = super().build_logger("INFO", log_file, **defaults | options)
        console_handler, *file_handlers = logger.handlers
        console_handler.stream = sys.stderr
        console_handler.setLevel(log_level if self.rank == 0 else logging.ERROR)
        if file_handlers:
            self._log_handler = DeferredFileHandler(file_handlers[0])
            logger.handlers = [console_handler, self._log_handler]
        return logger

    @override
    def build_message_hub(self, message_hub: dict[str, Any] | None = None) -> MessageHub:
        """With a unique name, as the logger has: a hub of the same name would bring another run's history."""
        return super().build_message_hub(message_hub or {"name": uuid4().hex})

    @override
    def _log_env(self, env_cfg: dict[str, Any]) -> None:
        """Shorter than MMEngine's, which runs the compiler and formats the config twice."""
        self.logger.info(f"Python {sys.version}, torch {torch.__version__}, {torch.get_num_threads()} threads")

    @override
    def dump_config(self) -> None:
        """Deferred to `train`: building a runner must not replace any file."""

    @override
    def wrap_model(self, model_wrapper_cfg: dict[str, Any] | None, model: nn.Module) -> nn.Module:
        device = select_device(self.cfg.device)
        if device.type == "cpu":
            keep_freed_memory()
            speed_up_depthwise(model)
        elif device.index is not None:
            torch.cuda.set_device(device)
        keep_losses_in_float32(model)
        # Activations take the memory format of the weights.
        nn.Module.to(model, memory_format=torch.channels_last)
        if self.distributed:
            return wrap_distributed_model(model.to(device), model_wrapper_cfg, self.cfg.get("sync_bn"))
        return revert_sync_batchnorm(model.to(device))

    # `Runner` builds these lazily, after `from_cfg` has returned.
    build_train_loop = _with_build_errors(Runner.build_train_loop)
    build_val_loop = _with_build_errors(Runner.build_val_loop)
    build_test_loop = _with_build_errors(Runner.build_test_loop)
    build_optim_wrapper = _with_build_errors(Runner.build_optim_wrapper)
    build_param_scheduler = _with_build_errors(Runner.build_param_scheduler)

    @override
    def load_checkpoint(self, filename: str, *_args: Any, **_options: Any) -> Checkpoint:
        checkpoint = self._unloaded_checkpoint if filename == self._start.path else None
        checkpoint = checkpoint or read_checkpoint(filename)
        self._unloaded_checkpoint = None
        metadata = CheckpointMetadata.from_checkpoint(checkpoint)
        if self._is_training and not self.resumed:
            detector_cfg = build_detector_config(self.cfg)
            source = checkpoint["state_dict"]
            checkpoint["state_dict"] = transfer_weights(self.detector, detector_cfg, source, metadata.classes)
            if filename == self.cfg.get("pretrained_detector"):
                checkpoint["state_dict"] = complete_weights(self.detector, checkpoint["state_dict"])
        elif metadata.classes != self.cfg.classes:
            raise InputError(filename, f"was trained on {metadata.classes}, not {self.cfg.classes}")
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint)
        load_weights(self.detector, checkpoint, filename)
        if self.resumed:
            # The classes are equal, but `Runner.resume` would also compare the palette, and warn.
            checkpoint["meta"]["dataset_meta"] = self.train_dataloader.dataset.metainfo
            self.train_loop.load_state_dict(checkpoint["budget"])
            self._random_state = checkpoint["random_state"]
        self._has_loaded = True
        self.checkpoint_metadata = metadata
        return checkpoint

    @override
    def resume(self, filename: str, *args: Any, **options: Any) -> None:
        self._resume = True
        super().resume(filename, *args, **options)
        restore_random_state(self._random_state)

    @override
    def load_or_resume(self) -> None:
        super().load_or_resume()
        # Only now is everything built and loaded, so that a run which cannot start replaces no file.
        if self._is_training:
            self._write_run_files()
        elif self._log_handler:
            self._log_handler.open()

    @override
    def train(self) -> nn.Module:
        work_dir = Path(self.cfg.work_dir)
        with translate_disk_full_error(work_dir), lock_work_dir(work_dir):
            validate_work_dir(work_dir, self._start, self.overwrite)
            # Rank 0 must not write before every rank has validated the directory.
            barrier()
            self._is_training = True
            try:
                return super().train()
            finally:
                self._is_training = False
                self.call_hook("close_progress")

    @override
    def test(self, print_metrics: bool = True) -> dict[str, float]:
        """MMDetection's tools/test.py shows the metrics only through the log, which the console's level hides."""
        metrics = super().test()
        if print_metrics and self.rank == 0:
            print(metrics)
        return metrics

    @master_only
    def _write_run_files(self) -> None:
        work_dir = Path(self.work_dir)
        if not self._start.is_in_work_dir:
            remove_run_files(work_dir)
        if self._log_handler:
            self._log_handler.open(work_dir / LOG_FILE)
        write_split_file(work_dir, self.dataset)
        if not (work_dir / CONFIG_FILE).exists():
            device = select_device(self.cfg.device)
            text = format_run_config(self.cfg, self.dataset, device, use_split_file=not self._has_declared_split)
            write_config_file(work_dir / CONFIG_FILE, text)


def _split_dataset(
    dataset: AnnotatedDataset, cfg: Config, image_splits: dict[str, str]
) -> tuple[AnnotatedDataset, dict[str, str]]:
    """Return the split dataset, and the value of `FruitRunner.image_splits`."""
    if not cfg.train_cfg:
        return split_for_testing(dataset, image_splits), image_splits
    dataset = split_for_training(dataset, image_splits, cfg.get("group_by"))
    return dataset, merge_split_history(dataset, image_splits)


def _load_inherited_config(cfg: Config, dataset: AnnotatedDataset, start: StartingPoint) -> Config | None:
    """Return the checkpoint's detector config, unless a new run trains classes that the checkpoint lacks.

    `cfg` takes the checkpoint's network, except from its `pretrained_detector`, which supplies only what fits.
    """
    if start.checkpoint is None:
        return None
    checkpoint_cfg = load_detector_config(start.checkpoint, start.path, cfg)
    if start.path != cfg.get("pretrained_detector"):
        copy_optional_parts(cfg, checkpoint_cfg)
    has_new_classes = not dataset.count_boxes_by_class().keys() <= set(checkpoint_cfg.classes)
    is_new_run = cfg.train_cfg and not start.is_resume
    return None if is_new_run and has_new_classes else checkpoint_cfg


def _validate_progress_based_schedulers(cfg: Config) -> None:
    if not cfg.train_cfg.get("minutes"):
        return
    for scheduler in iter_config_dicts(cfg.param_scheduler):
        if "type" in scheduler and not is_entry_of(scheduler, PARAM_SCHEDULERS, (BudgetCosineLR, PlateauLR)):
            cause = f"{scheduler['type']} counts steps; param_scheduler type must be BudgetCosineLR or PlateauLR"
            raise InputError("--minutes", cause)
