"""Logging and warning filters."""

import logging
import warnings

logger = logging.getLogger("mmfruit")

# A compile-time warning has its file's path as its module name.
_UPSTREAM_MODULE_PATTERN = r"(.*(site|dist)-packages.)?mm(cv|deploy|det|engine|pretrain)\W"


def hide_upstream_syntax_warnings() -> None:
    """Filter out the `SyntaxWarning`s of OpenMMLab's sources, which are compiled on import after an install by uv."""
    warnings.filterwarnings("ignore", category=SyntaxWarning, module=_UPSTREAM_MODULE_PATTERN)


def hide_upstream_warnings() -> None:
    """Filter out the dependencies' warnings that a command's user cannot act on."""
    warnings.filterwarnings("ignore", module=_UPSTREAM_MODULE_PATTERN)
    # DistributedDataParallel raises this for the size-1 dimension of a depthwise weight.
    warnings.filterwarnings("ignore", message="Grad strides do not match")
    # Pillow raises this for a large image, for which mmfruit has its own limit and message.
    warnings.filterwarnings("ignore", message="Image size .* exceeds limit")
