import copy
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
import torchvision
from mmengine import Config
from mmengine.dataset import Compose
from torch import nn

from mmfruit.models.layers.depthwise_conv import speed_up_depthwise
from mmfruit.stack import mmcv_ops
from mmfruit.stack.mmcv_nms import register_nms

pytestmark = pytest.mark.usefixtures("mmdet_scope")
needs_mmcv_lite = pytest.mark.skipif(find_spec("mmcv._ext") is not None, reason="compiled MMCV is installed")
BOXES = torch.tensor([[0.0, 0, 10, 10], [1, 1, 11, 11], [20, 20, 30, 30]])


def test_nms_suppresses_by_iou_and_offset():
    from mmcv.ops import nms

    assert nms(BOXES, torch.tensor([0.8, 0.9, 0.7]), 0.5)[1].tolist() == [1, 2]
    assert nms(BOXES, torch.tensor([0.8, 0.9, 0.7]), 0.69)[1].tolist() == [1, 0, 2]
    assert nms(BOXES, torch.tensor([0.8, 0.9, 0.7]), 0.69, offset=1)[1].tolist() == [1, 2]


def test_roi_align_matches_torchvision_with_gradient():
    from mmcv.ops import RoIAlign

    feats = torch.randn(2, 3, 9, 9, requires_grad=True)
    rois = torch.tensor([[1.0, 1, 2, 12, 15]])
    actual = RoIAlign((2, 3), 0.5)(feats, rois)
    expected = torchvision.ops.roi_align(feats, rois, (2, 3), 0.5, aligned=True)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output.square().sum(), feats)[0] for output in (actual, expected)))


def test_sigmoid_focal_loss_matches_python_version_with_gradient():
    from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss, sigmoid_focal_loss

    logits = torch.randn(4, 2, requires_grad=True)
    labels = torch.tensor([0, 1, 2, 2])
    actual = sigmoid_focal_loss(logits, labels)
    expected = py_sigmoid_focal_loss(logits, nn.functional.one_hot(labels)[:, :2])
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits)[0] for loss in (actual, expected)))


@needs_mmcv_lite
def test_missing_op_names_the_package_to_install():
    from mmcv.ops import soft_nms

    with pytest.raises(NotImplementedError, match="softnms needs compiled MMCV"):
        soft_nms(BOXES, torch.ones(3))


def test_patch_keeps_compiled_ops(monkeypatch):
    monkeypatch.setattr(mmcv_ops, "find_spec", lambda name: object())
    monkeypatch.setattr(mmcv_ops.ext_loader, "load_ext", "upstream's")
    mmcv_ops.apply_patch()
    assert mmcv_ops.ext_loader.load_ext == "upstream's"


@needs_mmcv_lite
def test_mmengine_detects_that_mmcv_is_not_compiled():
    from mmcv.utils.ext_loader import check_ops_exist
    from mmengine.utils.dl_utils import mmcv_full_available

    assert (mmcv_full_available(), check_ops_exist()) == (False, False)


def test_config_inherits_from_mmdet_scope(tmp_path):
    (tmp_path / "child.py").write_text('_base_ = "mmdet::_base_/models/ssd300.py"')
    assert Config.fromfile(tmp_path / "child.py").model.backbone.type == "SSDVGG"


def test_hsv_augmentation_accepts_flipped_image():
    pipeline = Compose([{"type": "RandomFlip", "prob": 1.0}, {"type": "YOLOXHSVRandomAug"}])
    assert pipeline({"img": np.full((8, 6, 3), 90, np.uint8)})["img"].shape == (8, 6, 3)


def test_backbones_import_with_transformers_5_installed(tmp_path):
    (tmp_path / "transformers-5.0.0.dist-info").mkdir()
    (tmp_path / "transformers-5.0.0.dist-info" / "METADATA").write_text("Name: transformers\nVersion: 5.0.0\n")
    code = "import mmfruit.stack; from mmpretrain.models import TIMMBackbone as timm; print(timm.__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=tmp_path).strip() == "TIMMBackbone"


def test_batched_nms_calls_registered_nms():
    from mmcv.ops import batched_nms

    @register_nms
    def keep_last(boxes, scores):
        return torch.cat([boxes, scores[:, None]], 1)[-1:], torch.tensor([len(boxes) - 1])

    assert batched_nms(BOXES, torch.ones(3), torch.zeros(3), {"type": "keep_last"})[1].tolist() == [2]


@pytest.mark.parametrize(("kernel", "stride", "dilation"), [(3, 1, 1), (3, 2, 1), (5, 1, 1), (5, 2, 1), (3, 1, 5)])
@pytest.mark.parametrize("shape", [(9, 12), (10, 7), (1, 1)])
def test_fast_depthwise_gradients_match_torch(kernel, stride, dilation, shape):
    torch.manual_seed(0)
    reference_conv = nn.Conv2d(8, 8, kernel, stride, kernel // 2 * dilation, dilation, groups=8, bias=False)
    fast_conv = copy.deepcopy(reference_conv)
    speed_up_depthwise(fast_conv)
    x = torch.randn(3, 8, *shape).contiguous(memory_format=torch.channels_last).requires_grad_()
    with torch.autocast("cpu"):
        output = fast_conv(x)
    assert "Depthwise" in output.grad_fn.name()
    grad_output = torch.randn_like(output)
    actual_tensors = output, *torch.autograd.grad(output, (x, fast_conv.weight), grad_output)
    reference = reference_conv(x)
    expected_tensors = reference, *torch.autograd.grad(reference, (x, reference_conv.weight), grad_output.float())
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert (actual - expected).abs().max() < 0.02 * expected.abs().max()
