import tracemalloc

import numpy as np
import pytest
import torch
from torchvision import ops

from helpers import build_model
from mmfruit.models import ciou_nms, diou_nms
from mmfruit.structures.box_ops import compute_iou
from mmfruit.structures.nms import run_nms

TORCHVISION_IOU_FUNCTIONS = {"iou": ops.box_iou, "diou": ops.distance_box_iou, "ciou": ops.complete_box_iou}


def make_clustered_boxes(seed, num_boxes, num_clusters, image_size=640):
    rng = np.random.default_rng(seed)
    cluster_indices = rng.integers(num_clusters, size=num_boxes)
    sizes = rng.uniform(20, 90, (num_clusters, 2))[cluster_indices]
    centers = rng.uniform(0, image_size, (num_clusters, 2))[cluster_indices]
    centers += rng.normal(0, 0.2, (num_boxes, 2)) * sizes
    sizes *= np.exp(rng.normal(0, 0.3, (num_boxes, 2)))
    boxes = np.hstack([centers - sizes / 2, centers + sizes / 2])
    return torch.tensor(boxes), torch.tensor(rng.random(num_boxes))


@pytest.mark.parametrize("iou_type", TORCHVISION_IOU_FUNCTIONS)
def test_compute_iou_matches_torchvision(iou_type):
    boxes, _ = make_clustered_boxes(0, num_boxes=80, num_clusters=4)
    expected_ious = TORCHVISION_IOU_FUNCTIONS[iou_type](boxes, boxes).numpy()
    np.testing.assert_allclose(compute_iou(boxes.numpy()[:, None], boxes.numpy(), iou_type), expected_ious, 0, 1e-5)


@pytest.mark.parametrize("iou_type", TORCHVISION_IOU_FUNCTIONS)
@pytest.mark.parametrize(("num_boxes", "num_clusters"), [(0, 1), (1, 1), (60, 3), (900, 40)])
def test_run_nms_matches_naive_greedy_loop(iou_type, num_boxes, num_clusters):
    boxes, scores = make_clustered_boxes(num_boxes, num_boxes, num_clusters)
    iou_matrix = TORCHVISION_IOU_FUNCTIONS[iou_type](boxes, boxes).numpy()
    for iou_threshold in (0, 0.1, 0.3, 0.5, 0.8):
        expected_indices = []
        for index in scores.argsort(descending=True).tolist():
            if not (iou_matrix[expected_indices, index] > iou_threshold).any():
                expected_indices.append(index)
        keep_indices = run_nms(boxes.numpy(), scores.numpy(), iou_threshold, iou_type)
        assert keep_indices.tolist() == expected_indices, f"{iou_threshold=}"


def test_run_nms_compares_only_boxes_of_same_group():
    boxes, scores = make_clustered_boxes(0, num_boxes=400, num_clusters=5)
    groups = torch.arange(400) % 3
    expected_indices = ops.batched_nms(boxes, scores, groups, 0.4).tolist()
    assert run_nms(boxes.numpy(), scores.numpy(), 0.4, groups=groups.numpy()).tolist() == expected_indices


@pytest.mark.parametrize("nms_op", [ciou_nms, diou_nms])
def test_nms_op_keeps_occluded_object_and_suppresses_duplicate(nms_op):
    boxes = torch.tensor([[0.0, 0, 100, 100], [32, 0, 132, 100], [2, 1, 101, 100]])
    scores = torch.tensor([0.9, 0.8, 0.7])
    assert ops.nms(boxes, scores, 0.5).tolist() == [0]
    dets, keep_indices = nms_op(boxes, scores, 0.5)
    assert keep_indices.tolist() == [0, 1]
    assert dets.equal(torch.cat([boxes, scores[:, None]], 1)[:2])
    assert nms_op(boxes, scores, 0.5, max_num=1)[1].tolist() == [0]
    assert nms_op(boxes, scores, 0.5, score_threshold=0.85)[1].tolist() == [0]


@pytest.mark.parametrize("num_clusters", [1, 3000])
def test_ciou_nms_uses_under_500_mb_for_30000_boxes(num_clusters):
    boxes, scores = make_clustered_boxes(0, 30_000, num_clusters, image_size=4000)
    tracemalloc.start()
    _, keep_indices = ciou_nms(boxes, scores, 0.5)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(keep_indices) >= num_clusters
    assert peak_bytes < 500e6


@pytest.mark.parametrize(("class_agnostic", "expected_indices"), [(True, [0]), (False, [0, 1])])
def test_batched_nms_resolves_ciou_nms_by_type(class_agnostic, expected_indices):
    from mmcv.ops import batched_nms

    boxes = torch.tensor([[0.0, 0, 9, 9]] * 2)
    scores = torch.tensor([0.9, 0.8])
    nms_cfg = {"type": "ciou_nms", "iou_threshold": 0.5, "class_agnostic": class_agnostic}
    assert batched_nms(boxes, scores, torch.tensor([0, 1]), nms_cfg)[1].tolist() == expected_indices


@pytest.mark.usefixtures("mmdet_scope")
@pytest.mark.parametrize(("name", "expected_count"), [("mobilenetv3-ssd", 1), ("mobilenetv3-ssd-paper", 2)])
def test_class_agnostic_nms_holds_above_mmcv_split_threshold(name, expected_count):
    from mmcv.ops import batched_nms

    num_boxes = 12_000
    boxes = torch.tensor([[0.0, 0, 9, 9]]).repeat(num_boxes, 1)
    labels = torch.arange(num_boxes) % 2
    nms_cfg = build_model(name)[0].test_cfg.nms
    _, keep_indices = batched_nms(boxes, torch.ones(num_boxes), labels, nms_cfg)
    assert len(keep_indices) == expected_count
