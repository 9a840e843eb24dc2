"""MobileNet backbones: V2 and V3 for the SSDs, and V4 for FruitNet."""

from itertools import chain, takewhile
from typing import Any, override

import torch
from mmcv.cnn.bricks.conv_module import efficient_conv_bn_eval_forward
from mmdet.registry import MODELS
from timm.layers import BatchNormAct2d
from timm.models._efficientnet_blocks import SqueezeExcite
from torch import Tensor, nn

from mmfruit.models.backbones.imagenet_backbone import ImageNetBackbone
from mmfruit.models.layers.attention import build_level_plugins, build_plugin


class _SSDMobileNet(ImageNetBackbone):
    """Outputs two feature maps: the expansion inside the block that goes to stride 32, and the last stage's output."""

    # The stages before stride 8.
    _NUM_STEM_STAGES = 2
    # The index of the stage whose first block goes to stride 32.
    _LAST_STRIDED_STAGE = 5

    @override
    def get_stem_layers(self) -> list[nn.Module]:
        stages = self.timm_model.blocks
        input_layers = takewhile(lambda layer: layer is not stages, self.timm_model.children())
        return [*input_layers, *stages[: self._NUM_STEM_STAGES]]

    @override
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Map images (B, 3, H, W) to the feature maps at strides 16 and 32."""
        stages = self.timm_model.blocks
        strided_stage = stages[self._LAST_STRIDED_STAGE]
        for layer in self.get_stem_layers():
            x = layer(x)
        x = stages[self._NUM_STEM_STAGES : self._LAST_STRIDED_STAGE](x)

        block = strided_stage[0]
        expansion = block.bn1(block.conv_pw(x))
        x = block.se(block.bn2(block.conv_dw(expansion)))
        x = block.bn3(block.conv_pwl(x))

        x = strided_stage[1:](x)
        return expansion, stages[self._LAST_STRIDED_STAGE + 1 :](x)


@MODELS.register_module()
class SSDMobileNetV2(_SSDMobileNet):
    """MobileNetV2, with outputs of 576 channels at stride 16 and, from its last convolution, 1280 at stride 32.

    Args:
        **kwargs: Passed to `ImageNetBackbone`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__("mobilenetv2_100.ra_in1k", **kwargs)

    @override
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        expansion, last_feat = super().forward(x)
        return expansion, self.timm_model.bn2(self.timm_model.conv_head(last_feat))


@MODELS.register_module()
class SSDMobileNetV3(_SSDMobileNet):
    """MobileNetV3-Large, with outputs of 672 channels at stride 16 and 960 at stride 32.

    Args:
        attention: Config of a plugin that replaces each SE block. `SE` keeps the network's own blocks, which have
            ImageNet weights.
        **kwargs: Passed to `ImageNetBackbone`.
    """

    def __init__(self, attention: dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__("mobilenetv3_large_100.ra_in1k", features_only=True, **kwargs)
        should_replace_se = attention and attention["type"] != "SE"
        self._modified_block_names = _find_blocks_with_se(self.timm_model) if should_replace_se else []
        for name in self._modified_block_names:
            block = self.timm_model.get_submodule(name)
            block.se = build_plugin(attention, block.conv_dw.out_channels)

    @override
    def get_new_layers(self) -> list[nn.Module]:
        return [self.timm_model.get_submodule(name).se for name in self._modified_block_names]

    @override
    @torch.no_grad()
    def load_pretrained_weights(self, imagenet_model: Any) -> None:
        super().load_pretrained_weights(imagenet_model)
        # Each projection was trained on channels that its SE block had scaled, some almost to zero.
        # Folding the block's typical gate into the projection keeps the ImageNet features valid without it.
        for name in self._modified_block_names:
            block = self.timm_model.get_submodule(name)
            se_gate = _estimate_se_gate(imagenet_model.get_submodule(name)).to(block.conv_pwl.weight)
            plugin_gain = block.se(se_gate.new_ones(1, block.conv_dw.out_channels, 7, 7)).mean()
            block.conv_pwl.weight *= se_gate / plugin_gain


@MODELS.register_module()
class ImageNetMobileNetV4(ImageNetBackbone):
    """MobileNetV4-Conv-Small, with outputs of 64, 96 and 128 channels at strides 8, 16 and 32.

    Args:
        last_blocks: The number of blocks to keep in the stage at stride 32, from 1 to 6.
        attention: Config of a plugin that follows each output stage. The next stage receives its result.
        **kwargs: Passed to `ImageNetBackbone`.
    """

    def __init__(self, last_blocks: int = 6, attention: dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__("mobilenetv4_conv_small.e2400_r224_in1k", features_only=True, **kwargs)
        del self.timm_model.blocks[4:]
        del self.timm_model.blocks[3][last_blocks:]
        self.attention = build_level_plugins(attention, (64, 96, 128))

    @override
    def get_stem_layers(self) -> list[nn.Module]:
        return [self.timm_model.conv_stem, self.timm_model.bn1, self.timm_model.blocks[0]]

    @override
    def get_new_layers(self) -> list[nn.Module]:
        return list(self.attention)

    @override
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Map images (B, 3, H, W) to the feature maps at strides 8, 16 and 32."""
        model = self.timm_model
        x = model.act1(_apply_conv_norm(model.conv_stem, model.bn1, x))
        for block in chain(*model.blocks[:2]):
            x = _apply_conv_norm(block.conv, block.bn1, x)
        c3 = self.attention[0](x)
        c4 = self.attention[1](model.blocks[2](c3))
        c5 = self.attention[2](model.blocks[3](c4))
        return c3, c4, c5


def _find_blocks_with_se(model: nn.Module) -> list[str]:
    """Return the names of the blocks of `model` that contain an SE block."""
    return [name.removesuffix(".se") for name, layer in model.named_modules() if isinstance(layer, SqueezeExcite)]


def _estimate_se_gate(block: Any) -> Tensor:
    """Return the gate (1, C, 1, 1) of `block.se` when the normalized activations before it are standard normal."""
    normal_quantiles = torch.special.ndtri(torch.linspace(0.02, 0.98, 49)).view(1, 1, 7, 7)
    norm = block.bn2
    activations = norm.act(norm.bias.view(1, -1, 1, 1) + norm.weight.view(1, -1, 1, 1) * normal_quantiles)
    squeezed = block.se.act1(block.se.conv_reduce(activations.mean((2, 3), keepdim=True)))
    return block.se.gate(block.se.conv_expand(squeezed))


def _apply_conv_norm(conv: Any, norm: Any, x: Tensor) -> Tensor:
    """Return `norm(conv(x))`. In eval mode `norm` is folded into the weights, which saves a pass over the output."""
    if norm.training or torch.onnx.is_in_onnx_export():
        return norm(conv(x))
    x = efficient_conv_bn_eval_forward(norm, conv, x)
    return norm.act(x) if isinstance(norm, BatchNormAct2d) else x
