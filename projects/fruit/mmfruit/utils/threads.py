"""The number of threads that decoding, inference and training use."""

import os
import sys
from contextlib import suppress
from functools import cache
from math import ceil, inf
from pathlib import Path

# In the environment, so that worker processes inherit it.
_THREADS_VARIABLE = "MMFRUIT_THREADS"
# OpenCV reads this when it is imported.
_OPENCV_THREADS_VARIABLE = "OPENCV_FOR_THREADS_NUM"
# Lists this process's control group in each hierarchy.
_PROCESS_CGROUP_FILE = Path("/proc/self/cgroup")
# The mount point of cgroup v2, or the parent of each v1 controller's.
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def set_thread_count(thread_count: int) -> None:
    """Limit this process and its workers to `thread_count` threads, as `--threads` does."""
    os.environ[_THREADS_VARIABLE] = str(thread_count)


def get_thread_count() -> int:
    """Return the count given to `set_thread_count`, or else the CPUs that the affinity and the CPU quota allow."""
    if thread_count := os.environ.get(_THREADS_VARIABLE):
        return int(thread_count)
    return ceil(min(os.process_cpu_count() or 1, _read_cpu_quota(_PROCESS_CGROUP_FILE, _CGROUP_ROOT)))


def limit_opencv_threads() -> None:
    """Keep OpenCV within `get_thread_count()`, without importing it."""
    thread_count = get_thread_count()
    if "cv2" not in sys.modules:
        os.environ.setdefault(_OPENCV_THREADS_VARIABLE, str(thread_count))
    elif (cv2 := sys.modules["cv2"]).getNumThreads() > thread_count:
        cv2.setNumThreads(thread_count)


@cache
def _read_cpu_quota(process_cgroup_file: Path, cgroup_root: Path) -> float:
    """Return the lowest quota, in CPUs, of this process's control groups and their ancestors, or infinity."""
    try:
        lines = process_cgroup_file.read_text(encoding="utf-8", errors="surrogateescape").splitlines()
    except OSError:
        return inf
    quotas = [inf]
    for line in lines:
        _, controllers, group_path = line.split(":", 2)
        if not controllers:
            mount_point = cgroup_root
            file_names = ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount_point = cgroup_root / "cpu"
            file_names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = Path(group_path.lstrip("/"))
        # A container may see the host's path for its group, which is mounted as the root of the hierarchy.
        quotas += [_read_group_quota(mount_point / ancestor, file_names) for ancestor in (group, *group.parents)]
    return min(quotas)


def _read_group_quota(directory: Path, file_names: list[str]) -> float:
    """`file_names` hold the quota and the period. An unlimited quota is "max" in cgroup v2, and -1 in v1."""
    with suppress(OSError, ValueError):
        text = " ".join((directory / name).read_text(encoding="ascii") for name in file_names)
        quota, period = map(int, text.split())
        if quota > 0:
            return quota / period
    return inf
