"""Fruit detection and grading, as an MMDetection project."""

from os import PathLike, fspath
from typing import TYPE_CHECKING

import mmfruit
from mmfruit.errors import InputError
from mmfruit.pretrained import resolve_weights_path

if TYPE_CHECKING:
    from mmfruit.runtime.base_detector import Detector
else:

    def __getattr__(name: str) -> type:
        """Import `Detector` on first use, such as when `load`'s annotations are evaluated: it needs NumPy."""
        if name != "Detector":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from mmfruit.runtime.base_detector import Detector

        return Detector


__all__ = ["Detector", "InputError", "load"]


def load(
    weights: str | PathLike[str],
    *,
    device: str | None = None,
    score: float | None = None,
    engine: str | None = None,
    tile: bool | int | None = None,
) -> mmfruit.Detector:
    """Load a detector.

    Args:
        weights: A checkpoint's path, an ONNX export's path, or a pretrained model's name.
        device: "cpu", "cuda" or "cuda:N". By default a GPU, if there is one.
        score: The score threshold. By default the one that was selected on the validation split.
        engine: The backend for an export: "onnxruntime" or "openvino".
        tile: By default, only an image whose objects are too small for the network is tiled. False never tiles.
            True always uses tiles of the training images' size, and an integer square tiles of that many pixels.

    Returns:
        The detector. Call it with an image, or use its `stream` for many.

    Raises:
        InputError: If `weights` cannot be read, or an argument is invalid.
    """
    weights = resolve_weights_path(weights, ".onnx")
    # Imported here so that `import mmfruit` is instant, and an export needs no torch.
    from mmfruit.utils.threads import limit_opencv_threads

    if fspath(weights).lower().endswith(".onnx"):
        from mmfruit.runtime.onnx_detector import OnnxDetector

        detector: Detector = OnnxDetector(weights, device, engine)
    elif engine:
        raise InputError(weights, f"engine {engine} expects an ONNX export, which `mmfruit export` writes")
    else:
        from mmfruit.apis.inference import load_detector

        detector = load_detector(weights, device)
    limit_opencv_threads()
    if tile is None:
        from mmfruit.runtime.auto_tiling import AutoTiledDetector

        detector = AutoTiledDetector(detector)
    elif tile:
        from mmfruit.runtime.tiled_detector import TiledDetector

        detector = TiledDetector(detector, None if tile is True else tile)
    if score is not None:
        detector.score = score
    return detector
