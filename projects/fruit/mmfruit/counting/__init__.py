"""Tracking, line crossing and grading: detections over time become one event for each fruit."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mmfruit.counting.counter import Counter, Event

__all__ = ["Counter", "Event"]


def __getattr__(name: str) -> object:
    # Imported on first use, so that the command line can read `defaults` without loading NumPy.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("mmfruit.counting.counter"), name)
