"""Multi-process training and testing, other start methods, and other locales."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from helpers import TINY_ARGV, TINY_MODEL
from mmfruit.cli import scripts
from mmfruit.engine.checkpoint import read_checkpoint

TOOLS_DIRECTORY = Path(__file__).parents[2] / "tools"
# Runs tools/train.py, and saves each rank's final state. The clock advances each time it is read, and rank 1's faster:
# the run takes a few epochs on any machine, and the ranks' own clocks disagree on the budget.
RECORDING_SCRIPT = f"""
import itertools, os, runpy, torch
import mmfruit.plugins
from mmfruit.engine import ProgressHook, loops

def save_state(hook, runner):
    state = runner.iter, runner.optim_wrapper.get_lr(), runner.message_hub.get_info("history")[-1]["val_loss"]
    torch.save((state, runner.detector.state_dict()), f"rank{{runner.rank}}.pt")

loops.monotonic = itertools.count(0, 1 + int(os.environ["RANK"])).__next__
ProgressHook.before_run = lambda hook, runner: setattr(runner, "started", 0)
ProgressHook.after_train = save_state
runpy.run_path({str(TOOLS_DIRECTORY / "train.py")!r}, run_name="__main__")
"""


def run_two_ranks(*argv):
    launcher_argv = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher_argv, "--nproc-per-node=2", *map(str, argv), "--launcher", "pytorch", "--device", "cpu"]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=300).stdout


def test_two_ranks_train_one_model_and_stop_together(synthetic_dataset):
    Path("record.py").write_text(RECORDING_SCRIPT, encoding="utf-8")
    # The backbone is unfrozen after the first epoch.
    options = [*TINY_ARGV, "train_cfg.minutes=0.3", "custom_hooks.0.at=1e-9", "param_scheduler.0.patience=0"]
    stdout = run_two_ranks("record.py", f"{TINY_MODEL}-paper", "--data", synthetic_dataset, *options)
    (work_dir,) = Path("work_dirs").iterdir()
    assert stdout.splitlines()[-1] == str(work_dir / "best.pth")
    assert stdout.count("best.pth") == 1
    first_state, first_weights = torch.load("rank0.pt")
    second_state, second_weights = torch.load("rank1.pt")
    checkpoint = read_checkpoint(work_dir / "last.pth")
    assert first_state == second_state
    assert checkpoint["budget"]["progress"] == 1
    assert checkpoint["message_hub"]["runtime_info"]["unfrozen"]
    for name, saved_tensor in checkpoint["state_dict"].items():
        assert torch.equal(first_weights[name], saved_tensor)
        assert torch.equal(second_weights[name], saved_tensor)
    assert "launcher" not in (work_dir / "config.py").read_text(encoding="utf-8")


@pytest.mark.slow
def test_two_ranks_give_metrics_of_one_rank(run_cli, trained_work_dir):
    data_root = Path(shutil.copytree(trained_work_dir / "scenes", "data"))
    # With an odd number of images, the sampler gives one rank a duplicate.
    for path in data_root.glob("test/0000.*"):
        path.unlink()
    argv = [TINY_MODEL, trained_work_dir / "best.pth", "--data", data_root]
    assert run_cli(*argv, "--work-dir", "one", entry=scripts.test_main)[0] == 0
    run_two_ranks(TOOLS_DIRECTORY / "test.py", *argv, "--work-dir", "two", "--out", "all.pkl")
    expected = json.loads(Path("one/figures.json").read_bytes())
    actual = json.loads(Path("two/figures.json").read_bytes())
    assert expected["ap50"] > 0
    assert actual["confusion"] == expected["confusion"]
    assert [actual["ap50"], actual["ap"]] == pytest.approx([expected["ap50"], expected["ap"]], abs=1e-6)
    assert len(pickle.loads(Path("all.pkl").read_bytes())) == 15


def test_pytorch_launcher_without_torchrun_is_reported(run_cli, synthetic_dataset):
    argv = [TINY_MODEL, "--data", synthetic_dataset, "--launcher", "pytorch"]
    status, _, (message,) = run_cli(*argv, entry=scripts.train_main)
    assert status == 2
    assert "torchrun" in message


@pytest.mark.slow
def test_training_needs_neither_fork_nor_utf_8(mutable_dataset):
    (mutable_dataset / "classes.txt").write_text("成熟\nmûre\n", encoding="utf-8")
    for path in mutable_dataset.glob("train/0000.*"):
        path.rename(path.with_stem("草莓 1"))
    shutil.copy(mutable_dataset / "train/0001.jpg", mutable_dataset / "train/未标注.jpg")
    data_root = mutable_dataset.rename("数据")
    command = [sys.executable, "-m", "mmfruit", "train", TINY_MODEL, "--data", data_root, "--work-dir", "运行"]
    options = [*TINY_ARGV, "train_dataloader.num_workers=1", "env_cfg.mp_cfg.mp_start_method=spawn"]
    ascii_environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run([*command, "--epochs", "1", *options], env=ascii_environment, check=True)
    assert read_checkpoint("运行/best.pth")["meta"]["dataset_meta"]["classes"] == ("成熟", "mûre")
    log_text = Path("运行/train.log").read_text(encoding="utf-8")
    # The issue about the unlabeled image, and a line from after it.
    assert ".jpg" in log_text
    assert "Epoch(val)" in log_text
