import argparse
import csv
import json
import re
import shutil
import sys
from functools import partial
from pathlib import Path

import cv2
import pytest
import torch
from mmengine import Config
from mmfruit.configs import find_config

import mmfruit
from helpers import TINY_ARGV, TINY_MODEL, read_directory_contents, truncate_file, write_image
from mmfruit.cli.error_handling import run_command
from mmfruit.cli.scripts import deploy_main, train_main
from mmfruit.cli.scripts import test_main as tools_test_main

REPOSITORY = Path(__file__).parents[2]
# One epoch of the model that trains fastest.
SHORT_RUN_ARGV = ["fruitnet", "--epochs", 1, *TINY_ARGV]
# By name, a user's file that is as similar to a run's as it plausibly could be.
USER_FILES = {
    "config.py": f"_base_ = {str(find_config('fruitnet'))!r}\nrunner_type = 'FruitRunner'\n",
    "history.csv": "epoch,loss\n1,0.5\n",
    "split.json": json.dumps({"train": ["a.jpg"], "val": [], "test": []}, indent=1) + "\n",
    "train.log": "2027/01/01 10:00:00 - mmengine - INFO - System environment\n",
    "curves.png": "a plot",
    "curves.pdf": "a plot",
    "last_checkpoint": "/runs/epoch_12.pth",
    "start.ckpt": "other weights",
}


def test_train_writes_run_files_to_new_directory(run_cli, synthetic_dataset):
    for name in ("fruitnet", "fruitnet-2"):
        status, output, lines = run_cli("train", *SHORT_RUN_ARGV, "--data", synthetic_dataset)
        work_dir = Path("work_dirs", name)
        assert "too low for the model to be of use. Likely cause: " in lines[-1]
        assert (status, output) == (0, f"{work_dir / 'best.pth'}\n")
    names = {path.name for path in work_dir.iterdir()}
    assert names >= {"best.pth", "last.pth", "config.py", "split.json", "curves.png", "history.csv", "train.log"}
    assert len(json.loads((work_dir / "split.json").read_text())["train"]) == 17
    (row,) = csv.DictReader((work_dir / "history.csv").read_text().splitlines())
    assert list(row) == ["epoch", "minutes", "lr", "loss", "ap50", "ap", "score_threshold"] and row["epoch"] == "1"


def test_train_logs_losses_and_metrics_for_tensorboard(run_cli, synthetic_dataset):
    event_accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    argv = ["train", *SHORT_RUN_ARGV, "--data", synthetic_dataset, "--work-dir", "run", "--tensorboard"]
    assert run_cli(*argv)[0] == 0
    (event_path,) = Path("run").rglob("events.out.tfevents.*")
    events = event_accumulator.EventAccumulator(str(event_path)).Reload()
    (row,) = csv.DictReader(Path("run/history.csv").read_text().splitlines())
    assert {"loss", "lr", "ap50", "ap"} <= set(events.Tags()["scalars"])
    assert events.Scalars("score_threshold")[-1].value == pytest.approx(float(row["score_threshold"]), rel=1e-3)
    # The checkpoint, whose config now has the visualizer, is accepted.
    assert "has finished" in run_cli(*argv, "--resume")[2][-1]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([TINY_MODEL, "--data", "nowhere"], "nowhere: no such directory"),
        (["rc-sd", "--data", "."], "did you mean rc-ssd?"),
        ([TINY_MODEL], "pass --data DIR"),
        ([TINY_MODEL, "--data", ".", "--cfg-options", "train_cfg.max_epoch=1"], "did you mean train_cfg.max_epochs?"),
        ([TINY_MODEL, "--data", ".", "--device", "cuda:99"], "not on this machine"),
    ],
)
def test_train_with_invalid_input_prints_one_line_and_writes_nothing(run_cli, argv, message):
    status, output, (line,) = run_cli("train", *argv)
    assert (status, output) == (2, "") and message in line
    assert not list(Path().iterdir())


def test_train_reports_corrupt_image_and_uses_the_others(run_cli, mutable_dataset):
    truncate_file(mutable_dataset / "train/0003.jpg")
    status, output, lines = run_cli("train", *SHORT_RUN_ARGV, "--data", mutable_dataset)
    assert status == 1 and Path(output.strip()).exists()
    assert sum("0003.jpg" in line for line in lines) == 1


@pytest.mark.parametrize("model_name", ["fruitnet", TINY_MODEL])
def test_train_accepts_extreme_aspect_ratios(run_cli, mutable_dataset, model_name):
    sizes = {"wide.png": (20000, 50), "tall.jpg": (50, 20000), "line.png": (40000, 2)}
    for seed, split in enumerate(["train", "val"]):
        for name, size in sizes.items():
            image_path = write_image(mutable_dataset / split / name, size, seed=seed)
            image_path.with_suffix(".txt").write_text("0 0.5 0.5 0.5 0.9\n")
    status, output, _ = run_cli("train", model_name, *SHORT_RUN_ARGV[1:], "--data", mutable_dataset)
    assert status == 0
    train_images = json.loads(Path(output.strip()).with_name("split.json").read_bytes())["train"]
    assert {f"train/{name}" for name in sizes} <= set(train_images)


def test_train_stops_at_nan_loss_without_saving(run_cli, synthetic_dataset):
    argv = [*SHORT_RUN_ARGV, "optim_wrapper.optimizer.lr=1e30", "--data", synthetic_dataset, "--work-dir", "run"]
    status, output, lines = run_cli("train", *argv)
    assert (status, output) == (2, "") and "became NaN" in lines[-1]
    assert not list(Path().rglob("*.pth"))

    # The failed run's files are its own, and so replaceable, until the user edits one.
    assert "became NaN" in run_cli("train", *argv)[2][-1]
    with Path("run/config.py").open("a") as file:
        file.write("input_size = 96\n")
    status, _, (line,) = run_cli("train", *argv)
    assert status == 2 and "config.py" in line


def test_train_does_not_replace_finished_run(run_cli, trained_work_dir):
    contents = read_directory_contents(trained_work_dir)
    argv = ["train", TINY_MODEL, "--data", trained_work_dir / "scenes", "--work-dir", trained_work_dir]
    for flags, message in (
        ([], "already holds a run"),
        (["--from", trained_work_dir / "best.pth"], "already holds a run"),
        (["--resume", "--epochs", 99], "was trained with another `train_cfg`"),
    ):
        status, _, (line,) = run_cli(*argv, *flags)
        assert status == 2 and message in line
    assert run_cli(*argv, "--resume")[:2] == (0, f"{trained_work_dir / 'best.pth'}\n")
    assert read_directory_contents(trained_work_dir) == contents


@pytest.mark.parametrize("name", USER_FILES)
def test_train_does_not_replace_user_file(run_cli, synthetic_dataset, name):
    Path(name).write_text(USER_FILES[name])
    argv = ["fruitnet", "--data", synthetic_dataset, "--work-dir", ".", *TINY_ARGV, "train_cfg.max_epochs=1"]
    for status, _, (line,) in (run_cli("train", *argv), run_cli(*argv, "--resume", entry=train_main)):
        assert status == 2 and name in line
    assert read_directory_contents(Path()) == {Path(name): USER_FILES[name].encode()}


def test_train_with_overwrite_replaces_user_files_and_earlier_run(run_cli, synthetic_dataset):
    for name, text in (USER_FILES | {"best.pth": "earlier", "notes.txt": "notes"}).items():
        Path(name).write_text(text)
    argv = ["train", *SHORT_RUN_ARGV, "--data", synthetic_dataset, "--work-dir", ".", "--overwrite"]
    contents = read_directory_contents(Path())
    # A run that cannot start replaces nothing.
    assert run_cli(*argv, "--cfg-options", "optim_wrapper.optimizer.lr=-1")[0] == 2
    assert contents.items() <= read_directory_contents(Path()).items()

    assert run_cli(*argv)[0] == 0
    assert mmfruit.load("best.pth").classes == ("ripe", "unripe")
    assert contents.items() & read_directory_contents(Path()).items() == {(Path("notes.txt"), b"notes")}
    assert "System environment" not in Path("train.log").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["results.pkl", "results.csv", "results.jsonl", "figures.json"])
def test_tools_test_does_not_replace_user_file(run_cli, trained_work_dir, name):
    Path(name).write_text("mine")
    output_argv = ["--work-dir", "."] if name == "figures.json" else ["--out", name]
    argv = [trained_work_dir / "config.py", trained_work_dir / "best.pth", *output_argv]
    status, _, (line,) = run_cli(*argv, entry=tools_test_main)
    assert status == 2 and name in line
    assert read_directory_contents(Path()) == {Path(name): b"mine"}


def test_tools_test_replaces_file_with_overwrite_and_then_its_own(run_cli, trained_work_dir, synthetic_dataset):
    Path("results.pkl").write_text("mine")
    argv = [trained_work_dir / "config.py", trained_work_dir / "best.pth", "--data", synthetic_dataset]
    argv += ["--work-dir", ".", "--out", "results.pkl"]
    assert [run_cli(*argv, *flags, entry=tools_test_main)[0] for flags in (["--overwrite"], [])] == [0, 0]
    assert json.loads(Path("figures.json").read_bytes())["images"] == 4


@pytest.mark.parametrize("name", ["model.py", "end2end.onnx", "pipeline.json"])
def test_tools_deploy_does_not_replace_user_file(run_cli, trained_work_dir, name):
    Path(name).write_text('{"pipeline": "mine"}')
    argv = ["onnxruntime", TINY_MODEL, trained_work_dir / "best.pth", trained_work_dir / "scenes/test/0000.jpg"]
    status, _, (line,) = run_cli(*argv, "--work-dir", ".", "--dump-info", entry=deploy_main)
    assert status == 2 and name in line
    assert read_directory_contents(Path()) == {Path(name): b'{"pipeline": "mine"}'}


def test_demo_rejects_directory_that_is_not_empty(run_cli):
    Path("config.py").write_text("mine")
    status, _, (line,) = run_cli("demo", "--work-dir", ".")
    assert status == 2 and "--overwrite" in line
    assert read_directory_contents(Path()) == {Path("config.py"): b"mine"}


def test_train_resume_without_saved_state_starts_run(run_cli, synthetic_dataset):
    argv = ["train", *SHORT_RUN_ARGV, "--data", synthetic_dataset, "--from", "strawberry", "--resume"]
    status, output, lines = run_cli(*argv)
    assert status == 0 and "nothing was saved" in lines[0]
    assert mmfruit.load("strawberry").image_splits.keys() < mmfruit.load(output.strip()).image_splits.keys()
    status, second_output, (line,) = run_cli(*argv)
    assert (status, second_output) == (0, output) and "has finished" in line


def test_train_from_checkpoint_keeps_class_names_as_text(run_cli, mutable_dataset):
    classes = ("成熟", "it's $x^$ {{fileDirname}}")
    (mutable_dataset / "classes.txt").write_text("\n".join([*classes, "unused"]), encoding="utf-8")
    status, output, _ = run_cli("train", *SHORT_RUN_ARGV, "--data", mutable_dataset, "--from", "strawberry")
    checkpoint_path = Path(output.strip())
    assert status == 0 and mmfruit.load(checkpoint_path).classes == classes
    assert Config.fromfile(checkpoint_path.with_name("config.py")).classes == list(classes)
    assert Config.fromstring(torch.load(checkpoint_path)["meta"]["cfg"], ".py").classes == list(classes)
    assert run_cli("test", checkpoint_path, "--data", mutable_dataset, "--draw", "drawn")[0] == 0


def test_train_reports_dataset_too_small_to_split(run_cli, mutable_dataset):
    data_root = Path(shutil.move(mutable_dataset / "val", "few"))
    shutil.move(mutable_dataset / "classes.txt", data_root)
    status, _, lines = run_cli("train", *SHORT_RUN_ARGV, "--data", data_root)
    assert status == 0 and "too few" in lines[0]


def test_tools_train_accepts_upstream_flags(run_cli, synthetic_dataset):
    argv = [find_config("fruitnet"), "--data", synthetic_dataset, "--amp", "--auto-scale-lr", *TINY_ARGV]
    status, output, _ = run_cli(*argv, "train_cfg.max_epochs=1", entry=train_main)
    assert status == 0
    assert "Scaling the original LR by 0.5" in Path(output.strip()).with_name("train.log").read_text(encoding="utf-8")


@pytest.mark.parametrize("command", ["train", "predict"])
def test_threads_flag_limits_torch_and_opencv(run_cli, synthetic_dataset, monkeypatch, request, command):
    monkeypatch.setenv("MMFRUIT_THREADS", "3")
    for get_count, set_count in (
        (torch.get_num_threads, torch.set_num_threads),
        (cv2.getNumThreads, cv2.setNumThreads),
    ):
        request.addfinalizer(partial(set_count, get_count()))
        set_count(3)
    argv = {
        "train": [*SHORT_RUN_ARGV, "--data", synthetic_dataset],
        "predict": [REPOSITORY / "tests/stored/format-1/fruitnet.pth", synthetic_dataset / "test/0000.jpg"],
    }
    assert run_cli(command, *argv[command], "--threads", 1)[0] == 0
    assert (torch.get_num_threads(), cv2.getNumThreads()) == (1, 1)


@pytest.mark.slow
def test_documented_user_module_runs_through_every_command(run_cli, synthetic_dataset, monkeypatch, request):
    from mmdet.registry import MODELS

    section = (REPOSITORY / "docs/configs.md").read_text(encoding="utf-8").partition("## Adding a module")[2]
    module_text, config_text, study_text, commands = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)[:4]
    Path("my_attention.py").write_text(module_text)
    Path("mine.py").write_text(config_text.replace("/path/to", REPOSITORY.as_posix()))
    Path("mine.toml").write_text(study_text)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def forget_user_module():
        """As in a new process."""
        sys.modules.pop("my_attention", None)
        MODELS.module_dict.pop("PixelGate", None)

    request.addfinalizer(forget_user_module)
    values = {"DATA": synthetic_dataset, "IMAGE": synthetic_dataset / "test/0000.jpg"}
    short_run_flags = {"train": ["--epochs", 1, *TINY_ARGV], "study": ["--epochs", 1, "--seeds", 1, *TINY_ARGV]}
    outputs = {}
    for _, command, *argv in map(str.split, commands.splitlines()):
        forget_user_module()
        argv = [values.get(argument, argument) for argument in argv]
        status, outputs[command], lines = run_cli(command, *argv, *short_run_flags.get(command, []))
        assert status == 0, lines
    assert outputs.keys() == {"train", "test", "predict", "export", "study"} and "+PixelGate" in outputs["study"]
    assert torch.load("run/best.pth")["state_dict"]["neck.attention.0.weight"].shape == (1, 64, 1, 1)

    forget_user_module()
    status, _, (line,) = run_cli("predict", "run/best.pth", values["IMAGE"])
    assert status == 2 and "PixelGate" in line


def test_models_lists_names_and_prints_paths(run_cli):
    assert {"rc-ssd", "rc-ssd-paper", TINY_MODEL} <= set(run_cli("models")[1].split())
    assert Path(run_cli("models", "rc-ssd")[1].strip()).is_file()


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (ImportError("libGL.so.1: cannot open shared object file"), "apt-get install libgl1"),
        (ModuleNotFoundError(name="torch"), 'pip install ".[all]"'),
    ],
)
def test_run_command_names_missing_library(capsys, error, advice):
    def raise_error(_):
        raise error

    args = argparse.Namespace(threads=None, imports=[])
    assert run_command(raise_error, args) == 2 and advice in capsys.readouterr().err
