"""Tuning of the memory allocator and the garbage collector."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# The `mallopt` parameter for the amount of free memory above which the heap shrinks.
_M_TRIM_THRESHOLD = -1
# The `mallopt` parameter for the maximum number of allocations made with `mmap`.
_M_MMAP_MAX = -4


def keep_freed_memory() -> None:
    """Stop glibc from returning large buffers to the system, which costs page faults at every step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


@contextmanager
def pause_garbage_collector() -> Iterator[None]:
    """Disable the garbage collector within the block."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
