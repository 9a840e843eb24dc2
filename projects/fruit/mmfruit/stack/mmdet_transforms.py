"""`YOLOXHSVRandomAug` writes into its input, which OpenCV 5 refuses for the view that `RandomFlip` leaves."""

from typing import Any

import numpy as np


def apply_patch() -> None:
    """Give the transform a contiguous array."""
    from mmdet.datasets.transforms import YOLOXHSVRandomAug

    upstream_transform = YOLOXHSVRandomAug.transform

    def transform(self: YOLOXHSVRandomAug, results: dict[str, Any]) -> dict[str, Any]:
        results["img"] = np.ascontiguousarray(results["img"])
        return upstream_transform(self, results)

    YOLOXHSVRandomAug.transform = transform
