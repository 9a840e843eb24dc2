"""What every method shares: running on the windows that `predict` uses, and joining their maps."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mmfruit.apis.inference import TorchDetector
from mmfruit.explain.layers import Batch, prepare_batch
from mmfruit.explain.windows import detect_with_windows
from mmfruit.media.resize import resize_image
from mmfruit.structures.detections import Detections

# The long edge of every heatmap in pixels, which fills the widest panel of a figure at 300 dpi.
_HEATMAP_SIZE = 700


class Heatmap(NamedTuple):
    """One map over an image.

    Attributes:
        name: The class or the layer that it shows.
        caption: Its detection count, or its range before scaling.
        values: The map (H, W), scaled to [0, 1].
    """

    name: str
    caption: str
    values: np.ndarray


class Explanation(NamedTuple):
    """A model's response to one image.

    Attributes:
        image: The BGR image (H, W, 3), resized to the shape of the heatmaps.
        detections: In pixels of the original image.
        heatmaps: One for each class, or for each feature map.
    """

    image: np.ndarray
    detections: Detections
    heatmaps: list[Heatmap]


class Explainer(ABC):
    """Computes heatmaps by one method.

    Args:
        detector: The model. Its parameters are frozen, so that gradients are computed from the explained layer on.

    Attributes:
        quantity: What the heatmaps show, as the label of a color bar.
    """

    quantity: ClassVar[str]

    def __init__(self, detector: TorchDetector) -> None:
        self.detector = detector
        detector.model.requires_grad_(False)

    def explain(self, image: np.ndarray, score: float | None = None, tile: bool | int | None = None) -> Explanation:
        """Compute the heatmaps of one image.

        Args:
            image: The BGR image (H, W, 3), at its full resolution.
            score: The score threshold. By default the detector's.
            tile: As in `mmfruit.load`. Where tiles overlap, a heatmap has the larger of their values.

        Returns:
            The detections and the heatmaps.
        """
        score_threshold = self.detector.score if score is None else score
        detections, windows = detect_with_windows(self.detector, image, score_threshold, tile)
        scale_factor = _HEATMAP_SIZE / max(detections.width, detections.height)
        size = np.maximum(1, np.round(np.array([detections.width, detections.height]) * scale_factor)).astype(int)
        display_image = resize_image(image, *size)

        joined_maps: dict[str, np.ndarray] = {}
        for window in windows:
            x0, y0, x1, y1 = window
            batch = prepare_batch(self.detector, image[y0:y1, x0:x1])
            left, top = np.floor(window[:2] * size / image.shape[1::-1]).astype(int)
            right, bottom = np.ceil(window[2:] * size / image.shape[1::-1]).astype(int)
            for name, window_map in self._compute_maps(batch, detections, score_threshold).items():
                joined_map = joined_maps.setdefault(name, np.full(size[::-1], -np.inf, np.float32))
                region = joined_map[top:bottom, left:right]
                np.maximum(region, _resize_to_window(window_map, batch, region.shape), out=region)
        heatmaps = [self._scale_map(name, values, detections, score_threshold) for name, values in joined_maps.items()]
        return Explanation(display_image, detections, heatmaps)

    @abstractmethod
    def _compute_maps(self, batch: Batch, detections: Detections, score_threshold: float, /) -> dict[str, Tensor]:
        """Return maps (h, w) of any resolution that cover `batch`, by name. `detections` are the whole image's."""

    def _scale_map(self, name: str, values: np.ndarray, detections: Detections, score_threshold: float, /) -> Heatmap:
        """Stretch the range of `values` to [0, 1], and state it in the caption."""
        min_value = values.min()
        max_value = values.max()
        # Interpolating a constant map leaves rounding errors, which must not be stretched.
        is_constant = np.isclose(min_value, max_value, atol=0)
        scaled_values = np.zeros_like(values) if is_constant else (values - min_value) / (max_value - min_value)
        return Heatmap(name, f"{min_value:.3g} to {max_value:.3g}", scaled_values)


def resize_map(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Interpolate the map `values` (h, w) to `shape`, a height and a width."""
    return F.interpolate(values[None, None], shape, mode="bilinear", antialias=True)[0, 0]


@torch.no_grad()
def _resize_to_window(values: Tensor, batch: Batch, shape: tuple[int, ...]) -> np.ndarray:
    """Interpolate the map `values` (h, w) to `shape`, without the part that covers the padding of `batch`."""
    height, width = batch["data_samples"][0].img_shape
    if (height, width) != batch["inputs"].shape[2:]:
        values = resize_map(values, batch["inputs"].shape[2:])[:height, :width]
    return resize_map(values, shape).numpy(force=True)
