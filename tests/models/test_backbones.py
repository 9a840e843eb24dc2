import numpy as np
import pytest
import timm
import torch
from mmdet.registry import MODELS

from helpers import build_model
from mmfruit.data.synthetic import draw_synthetic_image
from mmfruit.errors import InputError
from mmfruit.models import BalancedResNet50, SSDMobileNetV2, SSDMobileNetV3

pytestmark = pytest.mark.usefixtures("mmdet_scope")


def test_imagenet_weights_load_in_init_weights_and_survive_detector_init_cfg(monkeypatch):
    init_cfg = {"type": "Constant", "val": 1, "layer": "Conv2d"}
    imagenet_model = timm.create_model("mobilenetv3_large_100")
    create_model = timm.create_model
    downloaded_names = []

    def create_model_offline(model_name, pretrained, **kwargs):
        if not pretrained:
            return create_model(model_name, **kwargs)
        downloaded_names.append(model_name)
        return imagenet_model

    monkeypatch.setattr(timm, "create_model", create_model_offline)
    model, _ = build_model("mobilenetv3-ssd", **{"model.init_cfg": init_cfg})
    model.backbone = SSDMobileNetV3(pretrained=True)
    assert not downloaded_names
    model.init_weights()
    assert torch.equal(model.backbone.timm_model.conv_stem.weight, imagenet_model.conv_stem.weight)


def test_init_weights_suggests_random_weights_when_download_fails(monkeypatch):
    backbone = SSDMobileNetV2(pretrained=True)

    def raise_connection_error(*_args, **_kwargs):
        raise ConnectionError

    monkeypatch.setattr(timm, "create_model", raise_connection_error)
    with pytest.raises(InputError, match=r"mobilenetv2_100.*pretrained=False"):
        backbone.init_weights()


@torch.no_grad()
def test_balanced_resnet_scales_only_its_last_output():
    torch.manual_seed(0)
    backbone = BalancedResNet50().eval()
    for name, tensor in backbone.timm_model.layer4.state_dict().items():
        if name.endswith(("bn3.weight", "bias", "running_mean")):
            tensor.normal_(std=0.1)
    images = torch.randn(1, 3, 32, 32)
    expected_feats = backbone(images)
    backbone.load_pretrained_weights(backbone.timm_model)
    for feat, expected_feat, gain in zip(backbone(images), expected_feats, (1, 1, 1, 6), strict=True):
        assert expected_feat.any()
        assert torch.allclose(feat, gain * expected_feat, atol=1e-4 * feat.max())


@pytest.mark.hub
@pytest.mark.parametrize("backbone_type", ["RCSSDResNet", "SSDVGG16", "SSDMobileNetV2", "SSDMobileNetV3"])
def test_init_weights_loads_every_parameter_from_imagenet(backbone_type):
    backbone = MODELS.build({"type": backbone_type, "pretrained": True})
    for parameter in backbone.parameters():
        parameter.data.fill_(torch.nan)
    backbone.init_weights()
    assert all(parameter.isfinite().all() for parameter in backbone.parameters())


@pytest.mark.hub
@torch.no_grad()
def test_mobilenetv3_keeps_imagenet_features_when_sam_replaces_se():
    image = draw_synthetic_image(np.random.default_rng(0))[0]
    inputs = (torch.tensor(image).permute(2, 0, 1)[None] - 115.0) / 58
    original = SSDMobileNetV3(pretrained=True).eval()
    original.init_weights()
    with_folded_gates = SSDMobileNetV3({"type": "SAM"}, pretrained=True).eval()
    with_folded_gates.init_weights()
    without_folded_gates = SSDMobileNetV3({"type": "SAM"}).eval()
    without_folded_gates.load_state_dict(original.state_dict(), strict=False)

    def compute_similarity(backbone):
        return torch.cosine_similarity(backbone(inputs)[0], original(inputs)[0]).mean()

    assert compute_similarity(with_folded_gates) > compute_similarity(without_folded_gates) + 0.1


@torch.no_grad()
def test_mobilenetv3_first_output_is_expansion_of_block_13():
    backbone = SSDMobileNetV3({"type": "SAM"}).eval()
    blocks = [block for stage in backbone.timm_model.blocks for block in stage]
    expansions = []
    blocks[12].conv_dw.register_forward_pre_hook(lambda _, inputs: expansions.append(inputs[0]))
    images = torch.randn(1, 3, 300, 300)
    expected_last_feat = backbone.timm_model(images)[-1]
    first_feat, last_feat = backbone(images)
    assert first_feat.shape == (1, 672, 19, 19)
    assert torch.equal(first_feat, expansions[0])
    assert torch.equal(last_feat, expected_last_feat)


@torch.no_grad()
def test_mobilenetv2_last_output_matches_timm():
    backbone = SSDMobileNetV2().eval()
    images = torch.randn(1, 3, 64, 64)
    assert torch.equal(backbone(images)[1], backbone.timm_model.forward_features(images))
