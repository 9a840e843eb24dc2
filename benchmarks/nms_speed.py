"""Compare the speed of CIoU-NMS with torchvision's compiled IoU-NMS, on 1,000 boxes in clusters.

    python benchmarks/nms_speed.py

torchvision's time grows with the number of kept boxes, so the ratio depends on the cluster count and the jitter.
"""

from functools import partial
from itertools import product
from timeit import repeat

import numpy as np
import torch
from torchvision.ops import nms

from mmfruit.models.layers.bbox_nms import ciou_nms
from mmfruit.utils.table import format_table
from timing import Workload

_NUM_BOXES = 1000
_IOU_THRESHOLD = 0.5


def _generate_clustered_boxes(num_clusters: int, jitter_std: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Return boxes (N, 4) and scores (N,). `jitter_std` is relative to the size of a cluster's boxes."""
    rng = np.random.default_rng(0)
    cluster_indices = rng.integers(num_clusters, size=_NUM_BOXES)
    cluster_sizes = rng.uniform(25, 90, (num_clusters, 1)) * rng.uniform(0.85, 1.15, (num_clusters, 2))
    cluster_centers = rng.uniform(0, 640, (num_clusters, 2))
    sizes = cluster_sizes[cluster_indices]
    centers = cluster_centers[cluster_indices] + rng.normal(0, jitter_std, (_NUM_BOXES, 2)) * sizes
    sizes *= np.exp(rng.normal(0, jitter_std, (_NUM_BOXES, 2)))
    boxes = np.hstack([centers - sizes / 2, centers + sizes / 2])
    return torch.tensor(boxes).float(), torch.tensor(rng.random(_NUM_BOXES)).float()


def _measure_milliseconds(workload: Workload, num_calls: int = 10) -> float:
    return 1000 * min(repeat(workload, number=num_calls, repeat=30)) / num_calls


def main() -> None:
    rows = [["clusters", "jitter", "kept", "torchvision ms", "ciou_nms ms", "ratio"]]
    for num_clusters, jitter_std in product((10, 30, 50, 100, 250), (0.05, 0.15)):
        boxes, scores = _generate_clustered_boxes(num_clusters, jitter_std)
        num_kept = len(nms(boxes, scores, _IOU_THRESHOLD))
        torchvision_ms = _measure_milliseconds(partial(nms, boxes, scores, _IOU_THRESHOLD))
        ciou_ms = _measure_milliseconds(partial(ciou_nms, boxes, scores, _IOU_THRESHOLD))
        time_cells = [f"{torchvision_ms:.2f}", f"{ciou_ms:.2f}", f"{ciou_ms / torchvision_ms:.1f}x"]
        rows.append([str(num_clusters), str(jitter_std), str(num_kept), *time_cells])
    print(format_table(rows))


if __name__ == "__main__":
    main()
