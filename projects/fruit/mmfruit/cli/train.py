"""Train a model on annotated images."""

import argparse
import os
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from mmfruit.cli.arguments import add_cfg_options, add_device, add_group_by, create_positive_parser
from mmfruit.cli.error_handling import EXIT_SUCCESS, get_exit_status, print_message
from mmfruit.configs import PAPERS, find_config
from mmfruit.errors import InputError
from mmfruit.utils.work_dir import BEST_CHECKPOINT, RunFinished

if TYPE_CHECKING:
    from mmfruit.engine.runner import FruitRunner

# NumPy accepts no larger seed.
_MAX_SEED = 2**32 - 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `mmfruit train` to `parser`."""
    parser.add_argument("model", metavar="MODEL", help="a name from `mmfruit models`, or a config file")
    parser.add_argument("--data", action="append", default=[], help="a directory of annotated images; may be repeated")
    parser.add_argument("--work-dir", metavar="DIR", help="the run's directory (default: a new one in work_dirs)")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--epochs", type=create_positive_parser(int), metavar="N", help="train for N epochs")
    budget.add_argument(
        "--minutes", type=create_positive_parser(float), metavar="M", help="train for M minutes of wall time"
    )
    parser.add_argument("--recipe", choices=PAPERS, help="use this paper's training recipe, not the config's")
    parser.add_argument("--seed", type=int, metavar="S")
    parser.add_argument(
        "--from",
        dest="weights",
        metavar="WEIGHTS",
        help="start from this model's checkpoint, `fruit` or `strawberry`",
    )
    parser.add_argument("--resume", action="store_true", help="continue an interrupted run, with its own settings")
    parser.add_argument("--tensorboard", action="store_true", help="also log the losses and metrics for TensorBoard")
    add_group_by(parser)
    add_device(parser)
    add_cfg_options(parser)


def run(args: argparse.Namespace) -> int:
    """Run `mmfruit train` with the parsed `args`, and return its exit status."""
    if args.seed is not None and not 0 <= args.seed <= _MAX_SEED:
        raise InputError("--seed", f"expected an integer in [0, {_MAX_SEED}], got {args.seed}")
    flags = {
        **_build_data_options(args.data),
        "group_by": args.group_by,
        "work_dir": args.work_dir,
        "train_cfg.max_epochs": args.epochs,
        "train_cfg.minutes": args.minutes,
        "randomness.seed": args.seed,
        "resume": args.resume or None,
        "device": args.device,
        "visualizer": _build_tensorboard_visualizer() if args.tensorboard else None,
    }
    # A dumped config may have a budget in minutes, which would take precedence over `--epochs`.
    cfg_options = ["train_cfg.minutes=None", *args.cfg_options] if args.epochs else args.cfg_options
    return train_model(args.model, flags, cfg_options, args.recipe, args.weights, args.overwrite)


def _build_tensorboard_visualizer() -> dict[str, Any]:
    """Return the config's `visualizer`, with MMEngine's default backend too."""
    if not find_spec("tensorboard"):
        raise InputError("--tensorboard", "needs TensorBoard: pip install tensorboard")
    backends = [{"type": "LocalVisBackend"}, {"type": "TensorboardVisBackend"}]
    return {"type": "DetLocalVisualizer", "vis_backends": backends}


def _build_data_options(directories: Sequence[str]) -> dict[str, Any]:
    """Return the config's `data_root` and, for several `directories`, its `sources`."""
    if len(directories) < 2:
        return {"data_root": next(iter(directories), None)}
    paths = [Path(os.path.normpath(Path(directory).absolute())) for directory in directories]
    data_root = os.path.commonpath(paths)
    return {"data_root": data_root, "sources": [{"directory": str(path.relative_to(data_root))} for path in paths]}


def merge_options(cfg_options: Sequence[str], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return config overrides by dotted key: the `KEY=VALUE` `cfg_options`, then the `flags` that are not None."""
    from mmfruit.engine.config.overrides import parse_options

    return parse_options(cfg_options) | {key: value for key, value in flags.items() if value is not None}


def train_model(
    model: str,
    flags: Mapping[str, Any],
    cfg_options: Sequence[str],
    recipe: str | None = None,
    start_from: str | None = None,
    overwrite: bool = False,
) -> int:
    """Train a model, and print the path of its best checkpoint.

    Args:
        model: A built-in config's name, or a config file.
        flags: The values of command-line flags by config key. None stands for a flag that was not passed.
        cfg_options: `KEY=VALUE` overrides.
        recipe: As for `build_train_runner`.
        start_from: As for `build_train_runner`.
        overwrite: As for `build_train_runner`.

    Returns:
        The exit status.
    """
    start_time = monotonic()
    config_path = find_config(model)
    if flags["data_root"] and not Path(flags["data_root"]).exists():
        raise InputError(flags["data_root"], "no such directory")

    from mmfruit.apis.train import build_train_runner
    from mmfruit.engine.hooks.checkpoint_hook import select_best_validation
    from mmfruit.evaluation.diagnosis import MIN_USEFUL_AP50
    from mmfruit.structures.annotations import SPLITS

    try:
        runner = build_train_runner(config_path, merge_options(cfg_options, flags), recipe, start_from, overwrite)
    except RunFinished as error:
        # Not a failure: a job scheduler may restart a job that has finished.
        print_message(error)
        print(Path(error.source, BEST_CHECKPOINT))
        return EXIT_SUCCESS
    runner.started = start_time
    if runner.rank > 0:
        runner.train()
        return EXIT_SUCCESS
    if flags.get("resume") and not runner.resumed:
        print_message("nothing was saved that could be resumed, so the run starts")
    image_counts = ", ".join(f"{len(runner.dataset.filter_split(split))} {split}" for split in SPLITS)
    print_message(f"{runner.cfg.work_dir}: {image_counts} images of {', '.join(runner.cfg.classes)}")
    runner.train()
    best = select_best_validation(runner.message_hub.get_info("history"), len(runner.val_dataloader.dataset))
    metrics_text = f"val AP50 {100 * best['ap50']:.1f}, AP {100 * best['ap']:.1f}"
    print_message(f"kept epoch {best['epoch']:g} of {runner.epoch}: {metrics_text}")
    if best["ap50"] < MIN_USEFUL_AP50:
        print_message(f"this score is too low for the model to be of use. Likely cause: {_diagnose_run(runner)}")
    print(Path(runner.cfg.work_dir, BEST_CHECKPOINT))
    return get_exit_status(runner.dataset.issues)


def _diagnose_run(runner: FruitRunner) -> str:
    from mmfruit.engine.evaluator import get_fruit_metric
    from mmfruit.evaluation.diagnosis import RunSummary, diagnose_run

    summary = RunSummary(
        train_records=runner.dataset.filter_split("train"),
        evaluations=get_fruit_metric(runner.val_evaluator).image_evaluations,
        history=runner.message_hub.get_info("history"),
        input_size=runner.cfg.input_size,
        num_steps=runner.iter,
        is_pretrained=bool(runner.cfg.pretrained or runner.cfg.load_from),
    )
    return diagnose_run(summary)
