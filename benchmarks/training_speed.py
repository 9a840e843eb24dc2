"""Training images per second: mmfruit's whole-image recipe against the same network in MMDetection's SSD setup.

    python benchmarks/training_speed.py DATA... [--model NAME] [--steps N] [--rounds N]

The upstream variant takes its pipeline, data loader, optimizer, head loss and environment from MMDetection's own
`ssd300_coco.py`, and runs in MMEngine's own Runner. A third variant, mmfruit with no layer frozen, shows how much of
the gain comes from freezing. Each run has its own process, because the allocator's settings are global.
"""

import argparse
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from math import ceil
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

from mmengine import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmfruit.configs import find_config

from mmfruit.apis.config import read_config
from mmfruit.apis.train import build_train_runner
from mmfruit.data.loader import load_dataset
from mmfruit.data.splits import split_for_training
from mmfruit.data.writer import write_dataset
from mmfruit.engine.config.propagation import resolve_model
from timing import format_markdown_table

_WARM_UP_STEPS = 5


class _TimingComplete(Exception):
    """Stops the runner."""


class _ThroughputHook(Hook):
    """Times `num_steps` steps after the warm-up, including data loading and epoch changes, then stops the run."""

    def __init__(self, num_steps: int) -> None:
        self.num_steps = num_steps
        self.image_count = 0

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        timed_step_count = runner.iter + 1 - _WARM_UP_STEPS
        if timed_step_count == 0:
            self.start_time = perf_counter()
        elif timed_step_count > 0:
            self.image_count += len(data_batch["inputs"])
        if timed_step_count == self.num_steps:
            self.images_per_second = self.image_count / (perf_counter() - self.start_time)
            raise _TimingComplete


def _write_whole_image_config(model_name: str, work_dir: Path) -> Path:
    """Write a config of the network that trains on whole images, as the upstream variant does, and not on crops."""
    base_directory = find_config(model_name).parents[1] / "_base_"
    base_paths = [str(base_directory / "models" / f"{model_name}.py"), str(base_directory / "schedules/default.py")]
    config_path = work_dir / f"{model_name}.py"
    config_path.write_text(f"_base_ = {base_paths}", encoding="utf-8")
    return config_path


def _build_upstream_runner(config_path: Path, data_root: Path, work_dir: Path) -> Runner:
    import mmdet

    dataset = split_for_training(load_dataset(data_root))
    train_records = dataset.select_split("train")
    write_dataset(train_records, dataset.classes, work_dir / "coco", "coco")

    cfg = Config.fromfile(Path(mmdet.__file__).parent / ".mim/configs/ssd/ssd300_coco.py")
    mmfruit_cfg = read_config(config_path)
    mmfruit_cfg.merge_from_dict({"classes": list(dataset.classes), "freeze_stem": False})
    model_cfg = resolve_model(mmfruit_cfg, imagenet=True)
    model_cfg.bbox_head.type = "SSDHead"
    model_cfg.train_cfg = cfg.model.train_cfg
    cfg.model = model_cfg

    dataset_cfg = cfg.train_dataloader.dataset.dataset
    dataset_cfg.update(data_root=str(work_dir / "coco"), ann_file="annotations/instances_train.json")
    dataset_cfg.data_prefix = {"img": "images/train"}
    dataset_cfg.metainfo = {"classes": dataset.classes}
    resize_cfg = next(transform for transform in dataset_cfg.pipeline if transform.type == "Resize")
    resize_cfg.scale = (mmfruit_cfg.input_size, mmfruit_cfg.input_size)
    # One long epoch, so that the timed steps never wait for the workers to restart.
    cfg.train_dataloader.dataset.times = ceil(2000 / len(train_records))
    for suffix in ("cfg", "dataloader", "evaluator"):
        cfg[f"val_{suffix}"] = None
        cfg[f"test_{suffix}"] = None
    cfg.update(work_dir=str(work_dir), log_level="ERROR")
    return Runner.from_cfg(cfg)


def _measure_throughput(variant: str, model_name: str, data_root: Path, num_steps: int) -> float:
    """Return the training images per second of `variant`: "upstream", "mmfruit" or "unfrozen"."""
    # A spawned process inherits its start method, which would replace MMDetection's default.
    multiprocessing.set_start_method(None, force=True)
    with tempfile.TemporaryDirectory() as work_dir, redirect_stdout(sys.stderr):
        config_path = _write_whole_image_config(model_name, Path(work_dir))
        if variant == "upstream":
            runner = _build_upstream_runner(config_path, data_root, Path(work_dir))
        else:
            options = {"data_root": str(data_root), "work_dir": work_dir, "freeze_stem": variant == "mmfruit"}
            runner = build_train_runner(config_path, options | {"train_cfg.max_epochs": 10**5})
        hook = _ThroughputHook(num_steps)
        runner.register_hook(hook)
        try:
            runner.train()
        except _TimingComplete:
            return hook.images_per_second
    raise RuntimeError(f"the {variant} run ended after {runner.iter} steps, expected {_WARM_UP_STEPS + num_steps}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--model", default="mobilenetv3-rfb-sam-ssd")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=1, help="interleaved runs per variant; the median is reported")
    args = parser.parse_args()

    rows = []
    for data_root in args.data:
        throughputs: dict[str, list[float]] = {"upstream": [], "mmfruit": [], "unfrozen": []}
        for variant in list(throughputs) * args.rounds:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                future = executor.submit(_measure_throughput, variant, args.model, data_root, args.steps)
                throughputs[variant].append(future.result())
        upstream_throughput, *mmfruit_throughputs = map(median, throughputs.values())
        row = [data_root.name, f"{upstream_throughput:.2f}"]
        for throughput in mmfruit_throughputs:
            row += [f"{throughput:.1f}", f"{throughput / upstream_throughput:.1f}x"]
        rows.append(row)
    print(format_markdown_table(["Data", "Upstream", "mmfruit", "Ratio", "mmfruit, nothing frozen", "Ratio"], rows))


if __name__ == "__main__":
    main()
