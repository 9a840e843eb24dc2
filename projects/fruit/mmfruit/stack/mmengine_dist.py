"""MMEngine's launchers select a CUDA device before they start the process group, even where there is none."""

from typing import Any
from unittest.mock import patch

from mmengine.dist import init_dist


def init_dist_on_cpu(launcher: str, **options: Any) -> None:
    """Call `init_dist` with `launcher` and `options`, for the gloo backend and without selecting a GPU."""
    with patch("torch.cuda.set_device"):
        init_dist(launcher, **options | {"backend": "gloo"})
