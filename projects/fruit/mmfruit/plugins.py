"""The target of a config's `custom_imports`: importing it registers every module."""

from mmfruit.utils.memory import pause_garbage_collector

with pause_garbage_collector():
    from mmfruit import datasets, engine, models

__all__ = ["datasets", "engine", "models"]
