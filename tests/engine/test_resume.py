"""Killed processes, full disks, and concurrent runs."""

import random
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from mmengine.hooks import Hook

from helpers import TINY_ARGV, TINY_MODEL, make_runner, read_directory_contents
from mmfruit.engine.checkpoint import read_checkpoint
from mmfruit.errors import InputError
from mmfruit.utils.work_dir import find_saved_state, open_output_directory

UNFINISHED_CHECKPOINT = Path(__file__).parents[1] / "stored" / "format-1" / "unfinished-fruitnet.pth"
# Frozen and then unfrozen, with a learning rate that halves whenever the loss does not decrease.
TWO_STAGE_ARGV = ["mobilenetv3-rfb-sam-ssd-paper", *TINY_ARGV, "param_scheduler.0.patience=0"]


def assert_same_weights(expected_work_dir, work_dir):
    for name in ("best.pth", "last.pth"):
        expected = read_checkpoint(Path(expected_work_dir, name))["state_dict"]
        actual = read_checkpoint(Path(work_dir, name))["state_dict"]
        assert all(torch.equal(expected[key], actual[key]) for key in expected)


@pytest.fixture
def resume_argv(synthetic_dataset):
    """The arguments that resume an unfinished run in `run`."""
    Path("run").mkdir()
    shutil.copy(UNFINISHED_CHECKPOINT, "run/last.pth")
    return ["train", "fruitnet", "--data", synthetic_dataset, "--work-dir", "run", "--resume"]


class SimulatedKill(BaseException):
    pass


@pytest.mark.slow
def test_resume_after_kill_in_each_first_save_gives_same_weights(run_cli, synthetic_dataset, monkeypatch):
    argv = ["train", *TWO_STAGE_ARGV, "--data", synthetic_dataset, "--epochs", 2, "--seed", 5]
    assert run_cli(*argv, "--work-dir", "uninterrupted")[0] == 0
    replace = Path.replace

    def kill_on_write(name):
        def replace_or_kill(temporary_path, path):
            if path.name == name:
                # What SIGKILL would leave.
                shutil.copy(temporary_path, temporary_path.with_name(f".1-{name}"))
                raise SimulatedKill
            return replace(temporary_path, path)

        monkeypatch.setattr(Path, "replace", replace_or_kill)

    # Once a state is saved, the settings need not be passed again.
    short_argv = ["train", TWO_STAGE_ARGV[0], "--data", synthetic_dataset]
    for name in ("start.ckpt", "best.pth", "last.pth", "last_checkpoint"):
        kill_on_write(name)
        with pytest.raises(SimulatedKill):
            run_cli(*(short_argv if find_saved_state(Path("run")) else argv), "--work-dir", "run", "--resume")
    kill_on_write(None)
    assert run_cli(*argv, "--work-dir", "run", "--resume")[0] == 0
    assert_same_weights("uninterrupted", "run")
    assert not [*Path("run").glob(".*.pth"), *Path("run").glob("*.ckpt")]


@pytest.mark.slow
def test_resume_after_twenty_random_kills_gives_same_weights(synthetic_dataset):
    train_argv = ["train", *TWO_STAGE_ARGV, "--data", synthetic_dataset, "--epochs", "50", "--resume"]
    command = [sys.executable, "-m", "mmfruit", *train_argv]
    subprocess.run([*command, "--work-dir", "uninterrupted"], check=True)
    rng = random.Random(0)
    work_dir = Path("run")
    log_path = work_dir / "train.log"
    resume_seconds = []
    saved_epochs = []
    interrupted_save_count = 0

    def count_logged_epochs():
        return log_path.read_bytes().count(b"Epoch(train)") if log_path.exists() else 0

    def wait_until(predicate):
        while not predicate():
            assert process.poll() is None
            time.sleep(0.002)

    for kill_index in range(20):
        initial_count = count_logged_epochs()
        start_time = time.monotonic()
        process = subprocess.Popen([*command, "--work-dir", work_dir])
        if kill_index % 7 == 0:
            time.sleep(rng.uniform(0, 5))
        else:
            wait_until(lambda initial_count=initial_count: count_logged_epochs() > initial_count)
            resume_seconds.append(time.monotonic() - start_time)
            wait_until(lambda kill_index=kill_index: count_logged_epochs() >= 2 * kill_index)
            time.sleep(rng.uniform(0, 0.4))
            if kill_index % 2:
                wait_until(lambda: any(work_dir.glob(".*.pth")))
        process.kill()
        assert process.wait() < 0
        interrupted_save_count += any(work_dir.glob(".*.pth"))
        if state_path := find_saved_state(work_dir):
            saved_epochs.append(read_checkpoint(state_path)["meta"]["epoch"])
    subprocess.run([*command, "--work-dir", work_dir], check=True)
    print(f"{saved_epochs=}, {interrupted_save_count=}; resuming took up to {max(resume_seconds):.1f} s")
    assert interrupted_save_count >= 3 and saved_epochs[0] < 25 < saved_epochs[-1] and max(resume_seconds) < 30
    history = read_checkpoint(work_dir / "last.pth")["message_hub"]["runtime_info"]["history"]
    assert len({row["lr"] for row in history}) > 2
    assert_same_weights("uninterrupted", work_dir)


def test_resume_reads_checkpoint_once(run_cli, resume_argv, monkeypatch):
    loaded_paths = []
    load = torch.load
    monkeypatch.setattr(torch, "load", lambda path, **options: loaded_paths.append(path) or load(path, **options))
    status, _, lines = run_cli(*resume_argv)
    assert status == 0 and "WARNING" not in "".join(lines)
    assert list(map(Path, loaded_paths)) == [Path("run/last.pth")]


@contextmanager
def limit_file_size(max_bytes):
    resource = pytest.importorskip("resource")
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


def test_train_on_full_disk_keeps_last_checkpoint(run_cli, resume_argv):
    with limit_file_size(UNFINISHED_CHECKPOINT.stat().st_size * 3 // 4):
        status, _, lines = run_cli(*resume_argv)
    assert status == 2 and ".pth: cannot be written" in lines[-1]
    assert Path("run/last.pth").read_bytes() == UNFINISHED_CHECKPOINT.read_bytes()
    assert not list(Path("run").glob(".*.pth"))


def test_train_rejects_locked_work_dir(run_cli, synthetic_dataset):
    results = []
    argv = ["train", "fruitnet", "--data", synthetic_dataset, "--work-dir", "run"]

    class StartConcurrentRuns(Hook):
        def after_train_epoch(self, runner):
            contents = read_directory_contents(Path("run"))
            results.extend(run_cli(*argv, *flags) for flags in ([], ["--resume"], ["--overwrite"]))
            with pytest.raises(InputError, match="another run is training in it"):
                earlier_runner.train()
            assert read_directory_contents(Path("run")) == contents

    earlier_runner, runner = (
        make_runner(synthetic_dataset, "run", "fruitnet", train_cfg__max_epochs=1) for _ in range(2)
    )
    runner.register_hook(StartConcurrentRuns())
    runner.train()
    line = "mmfruit: run: another run is training in it; choose another --work-dir"
    assert results == [(2, "", [line])] * 3


def test_open_output_directory_gives_concurrent_commands_different_directories():
    with open_output_directory(None, "a") as first, open_output_directory(None, "a") as second:
        assert (first, second) == (Path("work_dirs/a"), Path("work_dirs/a-2"))
        (second / "result").touch()
    assert list(Path("work_dirs").iterdir()) == [second]


def test_train_reports_broken_work_dirs_link(run_cli, synthetic_dataset):
    Path("work_dirs").symlink_to("unmounted")
    status, _, (line,) = run_cli("train", TINY_MODEL, "--data", synthetic_dataset)
    assert status == 2 and line.startswith("mmfruit: work_dirs: ")
