"""YOLOv7-tiny's backbone."""

from mmdet.registry import MODELS
from torch import Tensor, nn

from mmfruit.models.layers.yolo_blocks import ELANBlock, YOLOModule, build_yolov7_conv


@MODELS.register_module()
class YOLOv7TinyBackbone(YOLOModule):
    """Four ELAN stages, with outputs of 128, 256 and 512 channels."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            build_yolov7_conv(3, 32, 3, stride=2),
            build_yolov7_conv(32, 64, 3, stride=2),
            ELANBlock(64, 64),
        )
        self.stages = nn.ModuleList(
            nn.Sequential(nn.MaxPool2d(2), ELANBlock(channels, 2 * channels)) for channels in (64, 128, 256)
        )

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """Map images (B, 3, H, W) to the feature maps at strides 8, 16 and 32."""
        feats = [self.stem(x)]
        for stage in self.stages:
            feats.append(stage(feats[-1]))
        return tuple(feats[1:])
