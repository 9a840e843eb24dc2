import pytest
import torch
from mmcv.cnn import build_plugin_layer

from helpers import build_model
from mmfruit.models import SAM, LightRFB
from mmfruit.models.layers.weighted_fusion import FusionWeights

pytestmark = pytest.mark.usefixtures("mmdet_scope")


@pytest.mark.parametrize("attention_type", ["SE", "SAM", "CBAM"])
@torch.no_grad()
def test_attention_builds_by_type_in_any_slot(attention_type):
    attention_cfg = {"type": attention_type}
    _, plugin = build_plugin_layer(attention_cfg, in_channels=32)
    feat = torch.rand(2, 32, 5, 7) + 0.1
    gate = plugin(feat) / feat
    assert 0 < gate.min() <= gate.max() < 1

    slots = {"model.backbone.attention": attention_cfg, "model.neck.attention": attention_cfg}
    model, _ = build_model("mobilenetv3-ssd", **slots)
    assert len(model.eval().extract_feat(torch.zeros(1, 3, 64, 64))) == 6


def test_sam_gates_by_channel_mean_and_maximum():
    sam = SAM(2, kernel_size=1)
    sam.conv.weight.data = torch.tensor([1.0, -1.0]).view(1, 2, 1, 1)
    feat = torch.tensor([1.0, 3.0]).view(1, 2, 1, 1)
    mean_minus_maximum = torch.tensor(2.0 - 3.0)
    torch.testing.assert_close(sam(feat), feat * mean_minus_maximum.sigmoid())


# In parallel, 1x3 and 3x1 kernels cover a cross. In series, 1x5 and 5x1 cover a square.
@pytest.mark.parametrize(
    ("branch_index", "expected_size", "expected_cell_count"), [(0, 3, 9), (1, 9, 45), (2, 15, 225)]
)
def test_rfb_branch_has_published_receptive_field(branch_index, expected_size, expected_cell_count):
    branch = LightRFB(16).eval().branches[branch_index]
    for parameter in branch.parameters():
        torch.nn.init.constant_(parameter, 0.1)
    feat = torch.ones(1, 16, 21, 21, requires_grad=True)
    branch(feat)[0, 0, 10, 10].backward()
    receptive_cells = feat.grad[0, 0].nonzero()
    assert (receptive_cells.amax(0) - receptive_cells.amin(0) + 1).tolist() == [expected_size, expected_size]
    assert len(receptive_cells) == expected_cell_count


def test_fusion_weights_are_normalized_and_non_negative():
    fusion = FusionWeights(3)
    fusion.weight.data = torch.tensor([3.0, 1, -5])
    weighted_feats = fusion([torch.ones(1)] * 3)
    assert [feat.item() for feat in weighted_feats] == pytest.approx([0.75, 0.25, 0], abs=1e-4)
