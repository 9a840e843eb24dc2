"""Inheriting a model from MMDetection's own configs.

`_base_ = "mmdet::..."` brings that config's data and schedule too, and fails on current Python unless this package was
imported first, which MMDetection's own tools do not do.
"""

from importlib.resources import files
from typing import Any

from mmengine import Config


def stock_model(path: str, **changes: Any) -> dict[str, Any]:
    """Return the `model` of one of MMDetection's configs.

    Args:
        path: The config's path, relative to MMDetection's `configs` directory.
        changes: Merged into the model, as a child config's are.
    """
    upstream_model = Config.fromfile(str(files("mmdet") / ".mim" / "configs" / path)).model.to_dict()
    return Config._merge_a_into_b(changes, upstream_model)
