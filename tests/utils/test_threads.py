import os
import subprocess
import sys
from pathlib import Path

import pytest

from mmfruit.utils import threads
from mmfruit.utils.atomic_write import write_text

V1_PERIOD = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("process_cgroups", "files", "expected_count"),
    [
        ("0::/", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/", {"cpu.max": "9900000 100000\n"}, 64),
        ("0::/a/b", {"a/cpu.max": "250000 100000\n", "a/b/cpu.max": "800000 100000\n"}, 3),
        ("5:cpuset:/\n4:cpu,cpuacct:/docker/abc\n0::/", {"cpu/cpu.cfs_quota_us": "400000\n", **V1_PERIOD}, 4),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", **V1_PERIOD}, 64),
        (None, {}, 64),
    ],
)
def test_thread_count_honors_cpu_quota(tmp_path, monkeypatch, process_cgroups, files, expected_count):
    if process_cgroups:
        write_text(tmp_path / "cgroup", process_cgroups)
    for name, text in files.items():
        write_text(Path("root", name), text)
    monkeypatch.setattr(threads, "_PROCESS_CGROUP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(threads, "_CGROUP_ROOT", tmp_path / "root")
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(os, "environ", {})
    assert threads.get_thread_count() == expected_count
    threads.set_thread_count(7)
    assert threads.get_thread_count() == 7


@pytest.mark.parametrize("first_statement", ["pass", "import cv2; cv2.setNumThreads(4)"])
def test_threads_flag_limits_opencv(first_statement):
    run_command = "from mmfruit.cli import main; main(['models', '--threads', '1'])"
    code = f"{first_statement}; {run_command}; import cv2; print(cv2.getNumThreads())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split()[-1] == "1"
