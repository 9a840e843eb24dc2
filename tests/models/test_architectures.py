from functools import cache
from typing import NamedTuple

import pytest
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine import ConfigDict
from mmengine.structures import InstanceData
from timm.models._efficientnet_blocks import SqueezeExcite
from torch.utils.flop_counter import FlopCounterMode

from helpers import build_model
from mmfruit.models import CBAM, SAM
from mmfruit.stack.stock_configs import stock_model

pytestmark = pytest.mark.usefixtures("mmdet_scope")


class ModelSize(NamedTuple):
    num_parameters: int
    num_parameters_with_folded_norms: int
    gmacs: float


@cache
def build_meta_model(name, num_classes=2):
    """Return a model that has shapes but no data, and so costs little to build and run, and an input for it."""
    with torch.device("meta"):
        model, cfg = build_model(name, classes=[str(index) for index in range(num_classes)])
        return model.to("meta").eval(), torch.zeros(1, 3, cfg.input_size, cfg.input_size)


def measure_model_size(name, num_classes=80, input_size=None):
    model, images = build_meta_model(name, num_classes)
    if input_size:
        images = images.new_zeros(1, 3, input_size, input_size)
    with FlopCounterMode(display=False) as flop_counter:
        model(images, mode="tensor")
    num_parameters = sum(parameter.numel() for parameter in model.parameters())
    norm_channels = sum(layer.num_features for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d))
    return ModelSize(num_parameters, num_parameters - norm_channels, flop_counter.get_total_flops() / 2e9)


def find_layer_names(name, layer_class):
    model, _ = build_meta_model(name)
    return [layer_name for layer_name, layer in model.named_modules() if isinstance(layer, layer_class)]


@pytest.mark.parametrize(
    ("name", "expected_sizes", "expected_prior_count"),
    [
        ("rc-ssd", [40, 20, 10, 5, 3, 1], 12_810),
        ("vgg16-ssd", [38, 19, 10, 5, 3, 1], 8_732),
        ("mobilenetv3-rfb-sam-ssd", [19, 10, 5, 3, 2, 1], 3_000),
    ],
)
def test_ssd_has_published_featmap_sizes_and_prior_count(name, expected_sizes, expected_prior_count):
    model, images = build_meta_model(name)
    feats = model.extract_feat(images)
    featmap_sizes = [tuple(feat.shape[2:]) for feat in feats]
    assert featmap_sizes == [(size, size) for size in expected_sizes]
    level_priors = model.bbox_head.prior_generator.grid_priors(featmap_sizes, device="meta")
    assert sum(map(len, level_priors)) == expected_prior_count
    cls_scores, _ = model.bbox_head(feats)
    assert sum(cls_score.numel() for cls_score in cls_scores) == expected_prior_count * 3


def test_rc_ssd_has_cbam_on_every_level():
    assert find_layer_names("rc-ssd", CBAM) == [f"neck.attention.{index}" for index in range(6)]
    assert find_layer_names("rc-ssd-no-cbam", CBAM) == []


def test_rc_ssd_has_fewer_parameters_than_vgg16_ssd():
    assert measure_model_size("rc-ssd", 2).num_parameters < measure_model_size("vgg16-ssd", 2).num_parameters


def test_jujube_ssd_replaces_each_se_block_with_sam():
    se_names = find_layer_names("mobilenetv3-ssd", SqueezeExcite)
    assert len(se_names) == 8
    assert find_layer_names("mobilenetv3-rfb-sam-ssd", SAM) == se_names
    assert find_layer_names("mobilenetv3-rfb-sam-ssd", SqueezeExcite) == []


@torch.no_grad()
def test_jujube_ssd_applies_rfb_to_first_level_only():
    neck = build_model("mobilenetv3-rfb-sam-ssd")[0].neck.eval()
    inputs = (torch.rand(1, 672, 19, 19), torch.rand(1, 960, 10, 10))
    outputs = neck(inputs)
    assert torch.equal(outputs[0], neck.rfb(inputs[0]))
    assert torch.equal(outputs[1], inputs[1])


def test_baselines_have_published_sizes():
    assert measure_model_size("yolov5s") == (7_235_389, 7_225_885, pytest.approx(16.5 / 2, rel=0.01))
    assert measure_model_size("yolox-s").num_parameters == 8_968_255

    yolov7_size = measure_model_size("yolov7-tiny")
    assert yolov7_size.num_parameters_with_folded_norms == 6_219_709
    assert yolov7_size.gmacs == pytest.approx(13.9 / 2, rel=0.02)

    efficientdet_size = measure_model_size("efficientdet-d0", num_classes=90, input_size=512)
    assert efficientdet_size.num_parameters == 3_880_067
    assert efficientdet_size.gmacs == pytest.approx(2.55, rel=0.03)


def test_yolov5s_bqc_adds_parameters_only_in_neck():
    b_size = measure_model_size("yolov5s-b")
    assert measure_model_size("yolov5s-bqc") == b_size
    assert b_size.num_parameters - measure_model_size("yolov5s").num_parameters == 86_841


def test_upstream_model_accepts_registered_losses_attention_and_nms():
    model_cfg = stock_model(
        "gfl/gfl_r50_fpn_1x_coco.py",
        backbone={"init_cfg": None, "plugins": [{"cfg": {"type": "CBAM"}, "position": "after_conv3"}]},
        bbox_head={
            "num_classes": 2,
            "loss_cls": {"_delete_": True, "type": "BalancedQualityFocalLoss"},
            "loss_bbox": {"type": "CompleteIoULoss"},
        },
        test_cfg={"score_thr": 0, "nms": {"type": "ciou_nms"}},
    )
    model = MODELS.build(ConfigDict(model_cfg))
    gt_instances = InstanceData(bboxes=torch.tensor([[8.0, 8, 50, 56]]), labels=torch.tensor([1]))
    data_sample = DetDataSample(gt_instances=gt_instances, metainfo={"img_shape": (64, 64), "scale_factor": (1, 1)})
    batch = {"inputs": [torch.zeros(3, 64, 64)] * 2, "data_samples": [data_sample] * 2}
    with torch.no_grad():
        loss, _ = model.parse_losses(model(**model.data_preprocessor(batch, True), mode="loss"))
        pred_instances = model.eval().test_step(batch)[0].pred_instances
    assert 0 < loss < torch.inf
    assert len(pred_instances) > 0
