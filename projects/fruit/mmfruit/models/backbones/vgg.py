"""SSD's VGG16 backbone."""

from typing import Any, override

from mmdet.registry import MODELS
from torch import Tensor, nn

from mmfruit.models.backbones.imagenet_backbone import ImageNetBackbone

# The indices of the pooling layers in VGG16's `features`.
_POOL3_INDEX = 16
_POOL4_INDEX = 23
_POOL5_INDEX = 30


@MODELS.register_module()
class SSDVGG16(ImageNetBackbone):
    """VGG16, with outputs from conv4_3 at stride 8, and from fc6 and fc7, as convolutions, at stride 16.

    Args:
        **kwargs: Passed to `ImageNetBackbone`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__("vgg16.tv_in1k", features_only=True, **kwargs)
        features: Any = nn.Sequential(*self.timm_model.children())
        # The complete classifier's state dict has these layers under `features`.
        self.timm_model: Any = nn.ModuleDict({"features": features})
        features[_POOL3_INDEX].ceil_mode = True
        features[_POOL5_INDEX] = nn.MaxPool2d(3, stride=1, padding=1)
        self.fc6 = nn.Conv2d(512, 1024, 3, padding=6, dilation=6)
        self.fc7 = nn.Conv2d(1024, 1024, 1)

    @override
    def get_stem_layers(self) -> list[nn.Module]:
        return list(self.timm_model.features[:_POOL3_INDEX])

    @override
    def load_pretrained_weights(self, imagenet_model: Any) -> None:
        super().load_pretrained_weights(imagenet_model)
        # SSD keeps every fourth unit of the classifier, and every third row and column of its 7x7 kernel.
        fc6 = imagenet_model.pre_logits.fc1
        fc7 = imagenet_model.pre_logits.fc2
        self.fc6.load_state_dict({"weight": fc6.weight[::4, :, ::3, ::3], "bias": fc6.bias[::4]})
        self.fc7.load_state_dict({"weight": fc7.weight[::4, ::4], "bias": fc7.bias[::4]})

    @override
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Map images (B, 3, H, W) to feature maps of 512 channels at stride 8 and 1024 at stride 16."""
        conv4_3 = self.timm_model.features[:_POOL4_INDEX](x)
        conv5_3 = self.timm_model.features[_POOL4_INDEX:](conv4_3)
        fc6 = self.fc6(conv5_3).relu()
        return conv4_3, self.fc7(fc6).relu()
