"""Registered network modules.

In tensor shapes, B is the batch size, C the channels, H and W the size of a feature map, L the pyramid levels, P the
priors of one image, K the classes, G the ground-truth boxes of a batch, and M the positive matches. Boxes are
x0, y0, x1, y1 in pixels of the network's input.
"""

import mmfruit.stack  # noqa: F401  (MMDetection cannot be imported without its patches)
from mmfruit.models.backbones.efficientnet import ImageNetEfficientNetB0
from mmfruit.models.backbones.mobilenet import ImageNetMobileNetV4, SSDMobileNetV2, SSDMobileNetV3
from mmfruit.models.backbones.resnet import BalancedResNet50, ImageNetResNet50, RCSSDResNet
from mmfruit.models.backbones.vgg import SSDVGG16
from mmfruit.models.backbones.yolov5 import YOLOv5Backbone
from mmfruit.models.backbones.yolov7 import YOLOv7TinyBackbone
from mmfruit.models.dense_heads.efficientdet_head import EfficientDetHead
from mmfruit.models.dense_heads.fruitnet_head import FruitNetHead
from mmfruit.models.dense_heads.ssd_head import FruitSSDHead
from mmfruit.models.dense_heads.yolov5_head import YOLOv5Head
from mmfruit.models.detectors.color_supervised import ColorSupervisedDetector
from mmfruit.models.layers.attention import CBAM, SAM, SE
from mmfruit.models.layers.bbox_nms import ciou_nms, diou_nms
from mmfruit.models.layers.rfb import LightRFB
from mmfruit.models.losses.iou_loss import CompleteIoULoss
from mmfruit.models.losses.quality_focal_loss import BalancedQualityFocalLoss
from mmfruit.models.necks.bifpn import BiFPN
from mmfruit.models.necks.fruitnet_neck import FruitNetNeck
from mmfruit.models.necks.ssd_neck import FruitSSDNeck
from mmfruit.models.necks.yolov5_neck import YOLOv5Neck
from mmfruit.models.necks.yolov7_neck import YOLOv7TinyNeck
from mmfruit.models.task_modules.prior_generators import SSDPriorGenerator, YOLOPriorGenerator

__all__ = [
    "CBAM",
    "SAM",
    "SE",
    "SSDVGG16",
    "BalancedQualityFocalLoss",
    "BalancedResNet50",
    "BiFPN",
    "ColorSupervisedDetector",
    "CompleteIoULoss",
    "EfficientDetHead",
    "FruitNetHead",
    "FruitNetNeck",
    "FruitSSDHead",
    "FruitSSDNeck",
    "ImageNetEfficientNetB0",
    "ImageNetMobileNetV4",
    "ImageNetResNet50",
    "LightRFB",
    "RCSSDResNet",
    "SSDMobileNetV2",
    "SSDMobileNetV3",
    "SSDPriorGenerator",
    "YOLOPriorGenerator",
    "YOLOv5Backbone",
    "YOLOv5Head",
    "YOLOv5Neck",
    "YOLOv7TinyBackbone",
    "YOLOv7TinyNeck",
    "ciou_nms",
    "diou_nms",
]
