"""The EfficientNet-B0 backbone."""

from typing import Any, override

from mmdet.registry import MODELS
from torch import Tensor, nn

from mmfruit.models.backbones.imagenet_backbone import ImageNetBackbone
from mmfruit.models.layers.attention import build_level_plugins


@MODELS.register_module()
class ImageNetEfficientNetB0(ImageNetBackbone):
    """EfficientNet-B0, with outputs of 40, 112 and 320 channels at strides 8, 16 and 32.

    Args:
        attention: Config of a plugin that follows each output stage. The next stage receives its result.
        **kwargs: Passed to `ImageNetBackbone`.
    """

    def __init__(self, attention: dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__("efficientnet_b0.ra_in1k", features_only=True, out_indices=(2, 3, 4), **kwargs)
        self.attention = build_level_plugins(attention, self.timm_model.feature_info.channels())

    @override
    def get_stem_layers(self) -> list[nn.Module]:
        return [self.timm_model.conv_stem, self.timm_model.bn1, *self.timm_model.blocks[:2]]

    @override
    def get_new_layers(self) -> list[nn.Module]:
        return list(self.attention)

    @override
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Map images (B, 3, H, W) to the feature maps at strides 8, 16 and 32."""
        stages = self.timm_model.blocks
        for layer in self.get_stem_layers():
            x = layer(x)
        c3 = self.attention[0](stages[2](x))
        c4 = self.attention[1](stages[4](stages[3](c3)))
        c5 = self.attention[2](stages[6](stages[5](c4)))
        return c3, c4, c5
