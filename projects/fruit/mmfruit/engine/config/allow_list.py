"""The types and arguments that a checkpoint's config may name.

A type is audited if none of its arguments, given a number, another allowed type or, for `STRING_ARGUMENTS`, a single
word, makes it open a file, import a module or evaluate text. tests/engine/test_allow_list.py checks this for every one.

Every registered class of mmfruit is allowed, with the arguments in its signature. To allow an upstream class, add its
name to `AUDITED_TYPES`. To let an argument be a string, add its name to `STRING_ARGUMENTS`.
"""

import inspect
import sys
from functools import cache
from typing import Any, NamedTuple

from mmengine import Registry

from mmfruit.engine.config.tree import REGISTRIES

# Every registered class in these packages is audited.
_AUDITED_PACKAGES = ("mmfruit.", "torch.nn.modules.", "torch.optim.")

_AUDITED_TYPES_BY_ROLE = {
    "detectors": """
        ATSS AutoAssign CascadeRCNN CenterNet CornerNet CrowdDet DDOD FasterRCNN FCOS FOVEA FSAF GFL GridRCNN NASFCOS
        PAA RepPointsDetector RetinaNet RTMDet SingleStageDetector TOOD TridentFasterRCNN TwoStageDetector VFNet YOLOF
        YOLOV3 YOLOX""",
    "preprocessors": "BatchFixedSizePad BatchResize BatchSyncRandomResize DetDataPreprocessor",
    "backbones": """
        CSPDarknet CSPNeXt Darknet DetectoRS_ResNet EfficientNet HourglassNet HRNet MobileNetV2 PyramidVisionTransformer
        PyramidVisionTransformerV2 RegNet Res2Net ResNeSt ResNet ResNetV1d ResNeXt SSDVGG SwinTransformer TridentResNet
        mmpretrain.ConvNeXt mmpretrain.MobileNetV3 mmpretrain.TIMMBackbone""",
    "necks": """
        BFP ChannelMapper CSPNeXtPAFPN DilatedEncoder DyHead FPN FPN_CARAFE HRFPN NASFCOS_FPN NASFPN PAFPN RFP SSDNeck
        YOLOV3Neck YOLOXPAFPN""",
    "dense heads": """
        ATSSHead AutoAssignHead CenterNetUpdateHead CentripetalHead CornerHead DDODHead FCOSHead FoveaHead
        FreeAnchorRetinaHead FSAFHead GARetinaHead GARPNHead GFLHead NASFCOSHead PAAHead PISARetinaHead PISASSDHead
        RepPointsHead RetinaHead RetinaSepBNHead RPNHead RTMDetHead RTMDetSepBNHead SABLRetinaHead SSDHead TOODHead
        VFNetHead YOLOFHead YOLOV3Head YOLOXHead""",
    "RoI heads": """
        BBoxHead CascadeRoIHead ConvFCBBoxHead DoubleConvFCBBoxHead DoubleHeadRoIHead DynamicRoIHead GenericRoIExtractor
        GridHead GridRoIHead MultiInstanceBBoxHead MultiInstanceRoIHead PISARoIHead ResLayer SABLHead Shared2FCBBoxHead
        Shared4Conv1FCBBoxHead SingleRoIExtractor StandardRoIHead TridentRoIHead""",
    "layers": """
        carafe ContextBlock Conv ConvAWS ConvModule ConvWS DCN DCNv2 deconv DropBlock GeneralizedAttention HSigmoid
        NonLocal2d NormedLinear SAC Swish SyncBN""",
    "losses": """
        AssociativeEmbeddingLoss BalancedL1Loss BoundedIoULoss CIoULoss CrossEntropyCustomLoss CrossEntropyLoss DIoULoss
        DistributionFocalLoss EIoULoss FocalCustomLoss FocalLoss GaussianFocalLoss GHMC GHMR GIoULoss IoULoss L1Loss
        MSELoss QualityFocalLoss SIoULoss SmoothL1Loss VarifocalLoss""",
    "priors and coders": """
        AnchorGenerator BucketingBBoxCoder DeltaXYWHBBoxCoder DistancePointBBoxCoder LegacyAnchorGenerator
        LegacyDeltaXYWHBBoxCoder LegacySSDAnchorGenerator MlvlPointGenerator SSDAnchorGenerator TBLRBBoxCoder
        YOLOAnchorGenerator YOLOBBoxCoder""",
    "assigners and samplers": """
        ApproxMaxIoUAssigner ATSSAssigner BboxOverlaps2D CenterRegionAssigner CombinedSampler DynamicSoftLabelAssigner
        GridAssigner InstanceBalancedPosSampler IoUBalancedNegSampler MaxIoUAssigner MultiInsRandomSampler
        MultiInstanceAssigner OHEMSampler PointAssigner PseudoSampler RandomSampler ScoreHLRSampler SimOTAAssigner
        TaskAlignedAssigner UniformAssigner""",
    "initializers": "Caffe2Xavier Constant Kaiming Normal TruncNormal Uniform Xavier",
    "transforms": """
        CachedMixUp CachedMosaic CutOut Expand FilterAnnotations LoadAnnotations LoadImageFromFile MinIoURandomCrop
        PackDetInputs Pad PhotoMetricDistortion RandomAffine RandomApply RandomChoice RandomChoiceResize RandomCrop
        RandomErasing RandomFlip RandomResize RandomShift Resize YOLOXHSVRandomAug""",
    "data loading": "AspectRatioBatchSampler DefaultSampler InfiniteSampler RepeatDataset",
    "optimization": """
        AmpOptimWrapper ConstantLR CosineAnnealingLR DefaultOptimWrapperConstructor ExponentialLR LinearLR MultiStepLR
        OneCycleLR OptimWrapper PolyLR QuadraticWarmupLR ReduceOnPlateauLR StepLR""",
    "loops and hooks": """
        DistSamplerSeedHook EarlyStoppingHook EMAHook ExpMomentumEMA ExponentialMovingAverage IterTimerHook LoggerHook
        LogProcessor ParamSchedulerHook RuntimeInfoHook SyncBuffersHook TestLoop ValLoop""",
    "visualization": "DetLocalVisualizer DetVisualizationHook LocalVisBackend TensorboardVisBackend",
}
AUDITED_TYPES = frozenset(name for names in _AUDITED_TYPES_BY_ROLE.values() for name in names.split())

# Arguments that may be a single word. `TYPE.NAME` applies to that type only.
STRING_ARGUMENTS = frozenset(
    """
    add_extra_convs aggregation anchor_type anneal_strategy arch attention_type backend block box_type crop_type
    direction distribution dtype fusion_types group_by interpolation layer log_level loss_scale meta_keys method mode
    monitor mp_start_method nonlinearity order pool_mode pooling_type position postfix priority reduction
    refine_type rule split style threshold_rule transform_method DetLocalVisualizer.name
    """.split()  # noqa: SIM905
)
# Arguments that name a registered type, as `type` does.
TYPE_ARGUMENTS = frozenset({"constructor", "ema_type", "resize_type", "runner_type"})
# Arguments that load weights or select a storage backend with any value but an empty one.
LOADING_ARGUMENTS = frozenset({"pretrained", "checkpoint_path", "backend_args", "file_client_args"})
# Keys that MMEngine's and MMCV's builders remove before they call a constructor.
_BUILDER_ARGUMENTS = ("constructor", "convert_to_iter_based", "paramwise_cfg", "priority", "requires_grad")
_RESIZE_ARGUMENTS = ("backend", "clip_object_border", "interpolation", "keep_ratio")
_DCN_ARGUMENTS = ("deformable_groups", "fallback_on_stride")
# The known keywords of a class that its signature and its base classes' do not show.
_EXTRA_ARGUMENTS = {
    "DeformConv2dPack": _DCN_ARGUMENTS,
    "EMAHook": ("gamma", "interval", "momentum", "update_buffers"),
    "ModulatedDeformConv2dPack": _DCN_ARGUMENTS,
    "RandomChoiceResize": _RESIZE_ARGUMENTS,
    "RandomResize": _RESIZE_ARGUMENTS,
    "TIMMBackbone": ("drop_path_rate", "drop_rate", "out_indices", "output_stride"),
}

# These register classes without the user's asking. MMEngine imports the last row's, where they are installed.
_LIBRARY_PACKAGES = sys.stdlib_module_names | {
    *("mmcv", "mmdeploy", "mmdet", "mmengine", "mmfruit", "mmpretrain", "timm", "torch", "torchvision"),
    *("bitsandbytes", "colossalai", "dadaptation", "deepspeed", "lion_pytorch", "Sophia", "torch_npu", "transformers"),
}


@cache
def list_registries() -> list[Registry]:
    """Return MMDetection's registries, with their own classes imported."""
    for registry in REGISTRIES:
        registry.import_from_location()
    return REGISTRIES


def find_registered_classes(type_name: str) -> list[Any]:
    """Return what `type_name` is in each registry. Unlike `Registry.get`, this never imports `type_name`."""
    scope, _, name = type_name.rpartition(".")
    classes = []
    for registry in list_registries():
        root = registry.root
        scoped_registry = {root.scope: root, **root.children}.get(scope) if scope else registry
        if scoped_registry is not None:
            classes.append(scoped_registry.module_dict.get(name) or root.module_dict.get(name))
    return [registered_class for registered_class in dict.fromkeys(classes) if registered_class]


def is_user_class(registered_class: Any) -> bool:
    """Whether `registered_class` is defined in a module that the user imported."""
    return registered_class.__module__.partition(".")[0] not in _LIBRARY_PACKAGES


def is_allowed_type(type_name: str) -> bool:
    """Whether `type_name` is registered, and is audited or the user's own in every registry that has it."""
    classes = find_registered_classes(type_name)
    if type_name.removeprefix("mmdet.").removeprefix("mmengine.") in AUDITED_TYPES:
        return bool(classes)
    return bool(classes) and all(is_user_class(cls) or cls.__module__.startswith(_AUDITED_PACKAGES) for cls in classes)


@cache
def list_arguments(registered_class: Any) -> frozenset[str]:
    """Return the keys that a config of `registered_class` may have."""
    return frozenset({*_BUILDER_ARGUMENTS, *list_constructor_arguments(registered_class)})


def list_constructor_arguments(registered_class: Any) -> set[str]:
    """Return the argument names of `registered_class`, with inherited ones where it takes `**kwargs`."""
    base_classes = _list_constructor_classes(registered_class)
    has_keywords = bool(base_classes) and _inspect_constructor(base_classes[0]).has_keywords
    names: set[str] = set()
    for base_class in base_classes if has_keywords else base_classes[:1]:
        names.update(_inspect_constructor(base_class).parameter_names, _EXTRA_ARGUMENTS.get(base_class.__name__, ()))
    return names


def list_library_arguments(registered_class: Any) -> set[str]:
    """Return the arguments that any library base class of `registered_class` declares."""
    base_classes = [cls for cls in _list_constructor_classes(registered_class) if not is_user_class(cls)]
    return {name for base_class in base_classes for name in list_arguments(base_class)}


def _list_constructor_classes(registered_class: Any) -> list[type]:
    base_classes = inspect.getmro(registered_class)[:-1] if inspect.isclass(registered_class) else ()
    return [base_class for base_class in base_classes if "__init__" in vars(base_class)]


class _Signature(NamedTuple):
    parameter_names: list[str]
    # Whether it takes `**kwargs`.
    has_keywords: bool


@cache
def _inspect_constructor(cls: type) -> _Signature:
    _self, *parameters = inspect.signature(vars(cls)["__init__"]).parameters.values()
    variadic_kinds = {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}
    names = [parameter.name for parameter in parameters if parameter.kind not in variadic_kinds]
    return _Signature(names, any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters))
