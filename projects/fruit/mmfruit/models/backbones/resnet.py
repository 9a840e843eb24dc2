"""ResNet-50 backbones."""

from collections.abc import Sequence
from typing import Any, override

import torch
from mmdet.registry import MODELS
from torch import nn

from mmfruit.models.backbones.imagenet_backbone import ImageNetBackbone

# With timm's weights, the outputs of `layer2` and `layer3` have an RMS of 2 to 3, and that of `layer4` 0.37.
_LAYER4_GAIN = 6


@MODELS.register_module()
class ImageNetResNet50(ImageNetBackbone):
    """ResNet-50. By default its outputs are those of MMDetection's `ResNet`, at strides 4, 8, 16 and 32.

    Args:
        out_indices: The stages to output, from 1 (`layer1`) to 4 (`layer4`).
        **kwargs: Passed to `ImageNetBackbone`.
    """

    def __init__(self, out_indices: Sequence[int] = (1, 2, 3, 4), **kwargs: Any) -> None:
        super().__init__("resnet50.a1_in1k", features_only=True, out_indices=out_indices, **kwargs)

    @override
    def get_stem_layers(self) -> list[nn.Module]:
        return [self.timm_model.conv1, self.timm_model.bn1, self.timm_model.layer1]


@MODELS.register_module()
class BalancedResNet50(ImageNetResNet50):
    """ResNet-50 whose ImageNet weights are rescaled, so that all of its outputs have a similar magnitude.

    It is for a neck and a head without normalization, whose coarse levels would otherwise get a tenth of the signal.

    Args:
        **kwargs: Passed to `ImageNetResNet50`.
    """

    @override
    @torch.no_grad()
    def load_pretrained_weights(self, imagenet_model: Any) -> None:
        super().load_pretrained_weights(imagenet_model)
        first_block, *later_blocks = blocks = self.timm_model.layer4
        # ReLU commutes with a positive factor, so scaling every term of the residual sum scales the output.
        for norm in (first_block.downsample[1], *(block.bn3 for block in blocks)):
            norm.weight *= _LAYER4_GAIN
            norm.bias *= _LAYER4_GAIN
        for block in later_blocks:
            block.bn1.running_mean *= _LAYER4_GAIN
            block.bn1.running_var *= _LAYER4_GAIN**2


@MODELS.register_module()
class RCSSDResNet(ImageNetResNet50):
    """ResNet-50 up to conv4_6, which keeps conv3's resolution: one output of 1024 channels at stride 8.

    Args:
        **kwargs: Passed to `ImageNetBackbone`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(out_indices=(3,), **kwargs)
        conv4_1 = self.timm_model.layer3[0]
        conv4_1.conv2.stride = (1, 1)
        conv4_1.downsample[0].stride = (1, 1)
