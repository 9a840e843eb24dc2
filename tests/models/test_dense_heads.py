from copy import deepcopy
from functools import cache
from math import log

import pytest
import torch
from mmengine.structures import InstanceData

from helpers import build_model

pytestmark = pytest.mark.usefixtures("mmdet_scope")
SSD_FEATMAP_SIZES = (19, 10, 5, 3, 2, 1)
SSD_MIN_NEGATIVES = 16


@cache
def build_shared_head(name):
    """The result is cached, so a test must not modify it."""
    return build_model(name)[0].bbox_head


def make_instances(bboxes, label=0):
    return InstanceData(bboxes=torch.tensor(bboxes).view(-1, 4), labels=torch.full((len(bboxes),), label))


def compute_ssd_losses(batch_gt_bboxes, ignored_bboxes=None):
    """Return the losses at zero outputs, and the gradient (B, P, 3) of the class logits."""
    batch_size = len(batch_gt_bboxes)
    cls_scores = [torch.zeros(batch_size, 18, size, size, requires_grad=True) for size in SSD_FEATMAP_SIZES]
    bbox_preds = [torch.zeros(batch_size, 24, size, size) for size in SSD_FEATMAP_SIZES]
    batch_gt_instances = [make_instances(gt_bboxes) for gt_bboxes in batch_gt_bboxes]
    batch_ignored = [make_instances(ignored_bboxes)] * batch_size if ignored_bboxes else None
    head = build_shared_head("mobilenetv3-ssd-paper")
    losses = head.loss_by_feat(cls_scores, bbox_preds, batch_gt_instances, [{}] * batch_size, batch_ignored)
    losses["loss_cls"].backward()
    level_grads = [cls_score.grad.permute(0, 2, 3, 1).reshape(batch_size, -1, 3) for cls_score in cls_scores]
    return losses, torch.cat(level_grads, 1)


def test_ssd_head_mines_negatives_in_background_image():
    losses, logit_grads = compute_ssd_losses([[[40.0, 40, 90, 90]], []])
    num_negatives = (logit_grads[..., 2] < 0).sum(1)
    num_positives = (logit_grads[0, :, 0] < 0).sum()
    assert num_negatives.tolist() == [max(SSD_MIN_NEGATIVES, 3 * num_positives), SSD_MIN_NEGATIVES]
    assert losses["loss_bbox"] > 0


def test_ssd_head_averages_background_batch_by_image_count():
    losses, _ = compute_ssd_losses([[], []])
    assert losses["loss_cls"].item() == pytest.approx(SSD_MIN_NEGATIVES * log(3))
    assert losses["loss_bbox"] == 0


def test_ssd_head_excludes_ignored_box_from_background():
    losses, _ = compute_ssd_losses([[]], ignored_bboxes=[[-400.0, -400, 700, 700]])
    assert losses["loss_cls"] == 0


def test_fruitnet_head_excludes_ignored_box_from_background():
    head = build_model("fruitnet", input_size=64, **{"model.bbox_head.refiner_channels": 0})[0].bbox_head
    pred_maps = [torch.zeros(1, 6, size, size, requires_grad=True) for size in (8, 4, 2)]
    ignored_instances = make_instances([[0.0, 0, 32, 64]])
    head.loss_by_feat(pred_maps, [make_instances([])], [{}], [ignored_instances])["loss_cls"].backward()
    is_negative = pred_maps[0].grad[0, 4:] > 0
    assert is_negative[..., 4:].all()
    assert not is_negative[..., :4].any()


@pytest.mark.parametrize("name", ["yolov5s", "yolov5s-bq"])
def test_yolov5_head_loss_converges_to_gt_on_wide_input(name):
    head = deepcopy(build_shared_head(name))
    pred_maps = [torch.full((2, 21, 64 // stride, 128 // stride), -1.0, requires_grad=True) for stride in head.strides]
    gt_bbox = [70.0, 10, 100, 50]
    batch_gt_instances = [make_instances([]), make_instances([gt_bbox], label=1)]
    optimizer = torch.optim.Adam(pred_maps, 0.1)
    for _ in range(100):
        optimizer.zero_grad()
        sum(head.loss_by_feat(pred_maps, batch_gt_instances, []).values()).backward()
        optimizer.step()

    head.test_cfg.score_thr = 0.3
    pred_maps = [pred_map.detach() for pred_map in pred_maps]
    background_preds, object_preds = head.predict_by_feat(pred_maps, [{"img_shape": (64, 128)}] * 2)
    assert len(background_preds) == 0
    assert object_preds.labels.tolist() == [1]
    assert object_preds.bboxes[0].tolist() == pytest.approx(gt_bbox, abs=2)


@pytest.mark.parametrize("name", ["yolov5s", "yolov5s-bq"])
def test_yolov5_head_excludes_ignored_box_from_background(name):
    head = build_shared_head(name)
    pred_maps = [torch.zeros(1, 21, 64 // stride, 64 // stride, requires_grad=True) for stride in head.strides]
    ignored_instances = InstanceData(bboxes=torch.tensor([[0.0, 0, 32, 32]]))
    sum(head.loss_by_feat(pred_maps, [make_instances([])], [], [ignored_instances]).values()).backward()
    objectness_grads = pred_maps[0].grad[0, 4]
    assert objectness_grads[1, 1] == 0
    assert objectness_grads[6, 6] > 0


@pytest.mark.parametrize("name", ["yolov5s", "yolov5s-bq"])
def test_yolov5_head_applies_class_and_objectness_weights(name):
    head = deepcopy(build_shared_head(name))

    def compute_gradients():
        pred_maps = [torch.zeros(1, 21, 64 // stride, 64 // stride, requires_grad=True) for stride in head.strides]
        sum(head.loss_by_feat(pred_maps, [make_instances([[8.0, 8, 40, 50]])], []).values()).backward()
        return torch.stack([pred_map.grad.view(3, 7, -1).abs().sum((0, 2)) for pred_map in pred_maps])

    gradients = compute_gradients()
    head.train_cfg.update(class_weight=1.5, objectness_weights=[8, 1, 0])
    expected_factors = torch.tensor([[1, 1, 1, 1, objectness_factor, 3, 3] for objectness_factor in (2, 1, 0)])
    assert gradients[:, 4].all() and gradients[:, 5].any()
    assert torch.allclose(compute_gradients(), gradients * expected_factors)


@pytest.mark.parametrize(
    ("name", "expected_score"), [("yolov5s-bq-paper", 0.5), ("yolov5s-bq", 0.25), ("yolov5s-paper", 0.25)]
)
def test_yolov5_head_omits_objectness_only_with_joint_score_and_quality_loss(name, expected_score):
    assert build_shared_head(name).compute_scores(torch.zeros(1, 7)).tolist() == [[expected_score, expected_score]]
