from math import log

import pytest
import timm
import torch
from mmengine.structures import InstanceData

from helpers import build_model
from mmfruit.models import CBAM, ImageNetEfficientNetB0, ImageNetMobileNetV4

pytestmark = pytest.mark.usefixtures("mmdet_scope")


@pytest.mark.parametrize(
    ("backbone_class", "out_indices"), [(ImageNetMobileNetV4, (2, 3)), (ImageNetEfficientNetB0, (2, 3, 4))]
)
@torch.no_grad()
def test_backbone_matches_timm_features(backbone_class, out_indices):
    torch.manual_seed(0)
    backbone = backbone_class()
    reference = timm.create_model(backbone.model_name, features_only=True, out_indices=out_indices)
    images = torch.randn(4, 3, 64, 96)
    # One pass then sets the running statistics, so that folding BatchNorm is not trivial.
    for layer in reference.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    reference(images)
    backbone.load_pretrained_weights(reference.eval())
    feats = backbone.eval()(images)[: len(out_indices)]
    torch.testing.assert_close(list(feats), reference(images), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("name", ["fruitnet", "fruitnet-l"])
def test_attention_trains_while_backbone_is_frozen(name):
    torch.manual_seed(0)
    slots = {"model.backbone.attention": {"type": "CBAM"}, "model.neck.attention": {"type": "CBAM"}}
    model, _ = build_model(name, input_size=64, **slots)
    plugins = [*model.backbone.attention, *model.neck.attention]
    assert [type(plugin) for plugin in plugins] == [CBAM] * 6
    assert model.backbone.freeze_stem

    # As `UnfreezeHook` does in its first stage.
    model.backbone.requires_grad_(False)
    for layer in model.backbone.get_new_layers():
        layer.requires_grad_(True)
    feats = model.train().extract_feat(torch.randn(2, 3, 64, 64))
    sum(feat.square().sum() for feat in feats).backward()

    for plugin in plugins:
        _, spatial_attention = plugin
        assert spatial_attention.conv.weight.grad.any()
        assert all(parameter.grad is not None for parameter in plugin.parameters())
    assert all(parameter.grad is None for parameter in model.backbone.timm_model.parameters())


def build_head_with_logits(class_logits):
    """Return the default head, and prediction maps of a 64 px image whose every cell has `class_logits`."""
    head = build_model("fruitnet", input_size=64, **{"model.bbox_head.refiner_channels": 0})[0].bbox_head
    cell = torch.tensor([0.0, 0, 0, 0, *class_logits])[None, :, None, None]
    return head, [cell.repeat(1, 1, size, size) for size in (8, 4, 2)]


def test_head_has_one_softmax_over_classes_and_background():
    head, pred_maps = build_head_with_logits([log(6), log(3)])
    scores = head.compute_scores(head.flatten(pred_maps)[0])
    torch.testing.assert_close(scores[0, 0], torch.tensor([0.6, 0.3]))


def test_head_penalizes_wrong_class_in_label_loss_only():
    head, pred_maps = build_head_with_logits([log(6), log(3)])
    bboxes = torch.tensor([[12.0, 12, 28, 28]])
    correct, wrong = (
        head.loss_by_feat(pred_maps, [InstanceData(bboxes=bboxes, labels=torch.tensor([label]))], [{}])
        for label in (0, 1)
    )
    assert wrong["loss_cls"] == correct["loss_cls"]
    # The smoothed prior doubles the odds of the batch's only label: 12 to 3, and 6 to 6.
    assert wrong["loss_label"] / correct["loss_label"] == pytest.approx(log(2) / log(15 / 12))


def test_label_loss_does_not_favor_majority_class():
    head, pred_maps = build_head_with_logits([0, 0])
    class_bias = torch.zeros(2, requires_grad=True)
    offset = torch.cat([torch.zeros(4), class_bias])[:, None, None]
    labels = [0] * 90 + [1] * 10
    batch_pred_maps = [pred_map.expand(len(labels), -1, -1, -1) + offset for pred_map in pred_maps]
    bboxes = torch.tensor([[12.0, 12, 28, 28]])
    batch_gt_instances = [InstanceData(bboxes=bboxes, labels=torch.tensor([label])) for label in labels]
    loss = head.loss_by_feat(batch_pred_maps, batch_gt_instances, [{}] * len(labels))["loss_label"]
    loss.backward()
    # Without logit adjustment, the gradient is more than half of the loss.
    assert class_bias.grad.abs().max() < 0.05 * loss


@pytest.mark.parametrize("step_count", [1, 2])
@torch.no_grad()
def test_head_applies_refiner_once_per_step(step_count):
    head = build_model("fruitnet", input_size=64, **{"model.bbox_head.refiner_steps": step_count})[0].bbox_head
    # Each step moves every edge by the square root of the box's size, which is 4 px.
    for output in head.refiner.output:
        output.bias.fill_(1)
    bboxes = torch.tensor([[12.0, 12, 28, 28]])
    refined = head.refine([torch.rand(1, 32, 8, 8)], bboxes, torch.tensor([0]))
    torch.testing.assert_close(refined, bboxes + 4 * step_count)


@pytest.mark.parametrize("step_count", [0, 10**9])
def test_head_rejects_refiner_steps_out_of_range(step_count):
    with pytest.raises(ValueError, match=f"refiner_steps must be from 1 to 8, got {step_count}"):
        build_model("fruitnet", input_size=64, **{"model.bbox_head.refiner_steps": step_count})


@pytest.mark.parametrize(("is_class_agnostic", "expected_count"), [(True, 84), (False, 168)])
def test_head_refines_each_prior_once_under_class_agnostic_nms(is_class_agnostic, expected_count, monkeypatch):
    head, pred_maps = build_head_with_logits([log(6), log(3)])
    head.test_cfg.nms.class_agnostic = is_class_agnostic
    box_counts = []
    monkeypatch.setattr(head, "refine", lambda _, bboxes, __: box_counts.append(len(bboxes)) or bboxes)
    (result,) = head.predict_by_feat(pred_maps, [{"img_shape": (64, 64)}])
    assert box_counts == [expected_count]
    assert set(result.labels.tolist()) == ({0} if is_class_agnostic else {0, 1})
