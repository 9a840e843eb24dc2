"""The pretrained models in the package, each as an export and as a checkpoint."""

from os import PathLike, fspath
from pathlib import Path
from typing import Literal

PRETRAINED_MODELS = ("fruit", "strawberry")


def resolve_weights_path(weights: str | PathLike[str], suffix: Literal[".onnx", ".pth"]) -> str | PathLike[str]:
    """Map a pretrained model's name to its file.

    Args:
        weights: A path, or a name in `PRETRAINED_MODELS`. An existing file takes precedence over the name. A directory
            does not, since datasets often have the same name.
        suffix: Selects the pretrained model's export or its checkpoint.

    Returns:
        The pretrained model's path, or `weights` unchanged.
    """
    if fspath(weights) in PRETRAINED_MODELS and not Path(weights).is_file():
        return Path(__file__).with_name(fspath(weights) + suffix)
    return weights
