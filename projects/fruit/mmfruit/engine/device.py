"""Selecting the device, and limiting the number of CPU threads."""

import torch

from mmfruit.errors import InputError
from mmfruit.utils.threads import get_thread_count, limit_opencv_threads


def select_device(name: str | None) -> torch.device:
    """Return the device `name`, which is "cpu", "cuda" or "cuda:N". None selects a GPU if there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    gpu_names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    available_names = ["cpu", "cuda", *gpu_names] if gpu_names else ["cpu"]
    if name not in available_names:
        raise InputError(f"device {name}", f"not on this machine, which has {', '.join(available_names)}")
    return torch.device(name)


def limit_threads() -> None:
    """Lower PyTorch's and OpenCV's thread counts to `get_thread_count()`. A lower count stays."""
    thread_count = get_thread_count()
    if torch.get_num_threads() > thread_count:
        torch.set_num_threads(thread_count)
    limit_opencv_threads()
