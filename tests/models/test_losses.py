from math import log

import pytest
import torch
from mmdet.registry import MODELS
from torchvision.ops import complete_box_iou_loss

from mmfruit.models import CompleteIoULoss

pytestmark = pytest.mark.usefixtures("mmdet_scope")


def test_ciou_loss_keeps_aspect_penalty_at_low_iou():
    pred_bboxes = torch.tensor([[0.0, 0, 10, 40], [0, 0, 5, 5]])
    # The second target is an anchor head's padding.
    target_bboxes = torch.tensor([[0.0, 0, 40, 10], [0, 0, 0, 0]])
    weights = torch.tensor([[1.0] * 4, [0] * 4])
    expected_loss = complete_box_iou_loss(pred_bboxes[:1], target_bboxes[:1]).item()
    assert CompleteIoULoss()(pred_bboxes, target_bboxes, weights, avg_factor=1).item() == pytest.approx(expected_loss)
    upstream_loss = MODELS.build({"type": "CIoULoss"})
    assert upstream_loss(pred_bboxes[:1], target_bboxes[:1]).item() < expected_loss - 0.05


def test_ciou_loss_has_finite_gradient_for_degenerate_box():
    pred_bboxes = torch.tensor([[10.0, 20, 30, 20], [900, 900, 900, 900]], requires_grad=True)
    CompleteIoULoss()(pred_bboxes, torch.tensor([[5.0, 5, 40, 40]] * 2)).backward()
    assert pred_bboxes.grad.isfinite().all()
    assert pred_bboxes.grad.any(1).all()


@pytest.mark.parametrize(
    ("loss_type", "expected_loss"), [("QualityFocalLoss", 0.005675), ("BalancedQualityFocalLoss", 0.004860)]
)
def test_quality_focal_loss_matches_worked_example(loss_type, expected_loss):
    logits = torch.tensor([[log(0.7773 / 0.2227)]])
    labels = torch.tensor([0])
    quality_scores = torch.tensor([0.9])
    for target in (quality_scores[:, None], (labels, quality_scores)):
        assert MODELS.build({"type": loss_type})(logits, target).item() == pytest.approx(expected_loss, abs=3e-6)
