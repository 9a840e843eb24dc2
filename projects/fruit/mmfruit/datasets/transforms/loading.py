"""Loading and resizing images, in uint8. A `size` is the long edge of the network's input, in pixels."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, override

import numpy as np
import psutil
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS
from mmdet.structures.bbox import HorizontalBoxes, get_box_tensor

from mmfruit.media.image_io import DecodedImage, create_decoder_pool, read_image, to_decoded_image
from mmfruit.media.resize import get_input_shape, resize_image
from mmfruit.utils.progress import create_progress_bar

type Sample = dict[str, Any]

# The most dataloader workers that a run starts by default.
MAX_WORKERS = 8
# OpenCV's `warpAffine` accepts no larger width or height.
_MAX_WARP_SIZE = 2**15 - 2


def get_gt_bboxes(sample: Sample) -> np.ndarray:
    """Return the ground truth boxes (N, 4) of `sample`."""
    return get_box_tensor(sample["gt_bboxes"]).numpy()


def _set_resized_image(sample: Sample, image: np.ndarray) -> Sample:
    """Return `sample` with the resized `image`, and with its boxes and `scale_factor` scaled to match."""
    xy_scale = np.divide(image.shape[1::-1], sample["img_shape"][::-1])
    if "gt_bboxes" in sample:
        sample["gt_bboxes"] = HorizontalBoxes((get_gt_bboxes(sample) * np.tile(xy_scale, 2)).astype(np.float32))
    scale_factor = tuple((xy_scale * sample.get("scale_factor", 1)).tolist())
    return sample | {"img": image, "img_shape": image.shape[:2], "scale_factor": scale_factor}


def _build_cache(images: Iterable[tuple[str, DecodedImage]], available_bytes: float) -> dict[str, DecodedImage]:
    """Return the first of `images`, by path, that together fit into `available_bytes`."""
    cache = {}
    for image_path, decoded in images:
        available_bytes -= decoded.image.nbytes
        if available_bytes < 0:
            break
        cache[image_path] = decoded
    return cache


@TRANSFORMS.register_module()
class LoadPhoto(BaseTransform):
    """Decodes the EXIF-transposed image at no more than the size needed, and caches it.

    After `LoadImageFromFile` it decodes the file again, so that the network's input is the same as in `predict`.

    Args:
        size: The size needed, in pixels.
        headroom: A factor on `size`, for a later transform that enlarges the image.
        cache_mb: The cache's size in megabytes, by default a third of the available memory. Nothing is evicted,
            because every epoch visits every image.
        keep_ratio: Whether `size` applies to the long edge, and not the short one.
        copy: False returns the cached array itself, for a next transform that does not write to it.
    """

    def __init__(
        self,
        size: int,
        headroom: float = 1.0,
        cache_mb: float | None = None,
        keep_ratio: bool = False,
        copy: bool = True,
    ) -> None:
        self.min_size = round(size * headroom)
        self.cache_mb = cache_mb
        self.keep_ratio = keep_ratio
        self.copy = copy
        self.cache: dict[str, DecodedImage] = {}
        self.cache_bytes = 0.0

    def preload(self, image_paths: Sequence[Path]) -> None:
        """Fill the cache from `image_paths` now, so that the dataloader's workers inherit it."""
        self.cache_bytes = psutil.virtual_memory().available / 3 if self.cache_mb is None else self.cache_mb * 1e6
        with create_decoder_pool() as decoders:
            images = decoders.map(self._decode_file, image_paths, buffersize=16)
            keys = map(str, create_progress_bar(image_paths, desc="decode", unit="image"))
            self.cache = _build_cache(zip(keys, images, strict=True), self.cache_bytes)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker gets a copy of the cache, so each copy is limited to a fraction of `cache_bytes`."""
        return vars(self) | {"cache": _build_cache(self.cache.items(), self.cache_bytes / MAX_WORKERS)}

    def _decode_file(self, image_path: Path) -> DecodedImage:
        decoded = read_image(image_path, self.min_size, self.keep_ratio)
        height, width, _ = decoded.image.shape
        scale = self.min_size / (max(width, height) if self.keep_ratio else min(width, height))
        # A JPEG has been reduced to less than twice the size needed. Other formats are decoded at full size.
        if scale > 0.5:
            scale = 1
        new_width = min(max(1, round(width * scale)), _MAX_WARP_SIZE)
        new_height = min(max(1, round(height * scale)), _MAX_WARP_SIZE)
        if (new_width, new_height) == (width, height):
            return decoded
        return decoded._replace(image=resize_image(decoded.image, new_width, new_height))

    def _load_image(self, sample: Sample) -> DecodedImage:
        if "decoded_image" in sample:
            return sample.pop("decoded_image")
        image_path = sample.get("img_path") or ""
        if image_path in self.cache:
            return self.cache[image_path]
        if sample.get("img") is None:
            return self._decode_file(Path(image_path))
        # From MMDetection's inference APIs, which also accept an array or a URL.
        source = image_path if Path(image_path).is_file() else sample["img"]
        return to_decoded_image(source, self.min_size, self.keep_ratio)

    @override
    def transform(self, results: Sample) -> Sample:
        image, width, height = self._load_image(results)
        shapes = {"ori_shape": (height, width), "img_shape": (height, width)}
        return _set_resized_image(results | shapes, image.copy() if self.copy else image)


@TRANSFORMS.register_module()
class ResizePhoto(BaseTransform):
    """Resizes the image to the network's input shape.

    Args:
        size: The input's long edge, in pixels.
        keep_ratio: Keep the aspect ratio. Otherwise the image is stretched to a square, as in SSD.
    """

    def __init__(self, size: int, keep_ratio: bool = False) -> None:
        self.size = size
        self.keep_ratio = keep_ratio

    @override
    def transform(self, results: Sample) -> Sample:
        height, width = results["ori_shape"]
        input_shape = get_input_shape(width, height, self.size, self.keep_ratio)
        return _set_resized_image(results, resize_image(results["img"], *input_shape))
