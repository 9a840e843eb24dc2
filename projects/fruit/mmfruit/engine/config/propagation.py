"""Propagating a config's top-level settings to the entries that use them."""

import sys
from collections.abc import Sequence
from copy import deepcopy
from itertools import pairwise
from typing import Any

import torch
from mmcv.transforms import LoadImageFromFile
from mmdet.datasets.transforms import PackDetInputs
from mmdet.models.task_modules import MaxIoUAssigner
from mmdet.registry import DATASETS, MODELS, OPTIM_WRAPPERS, TASK_UTILS, TRANSFORMS
from mmengine import Config, ConfigDict
from mmengine.optim import AmpOptimWrapper, OptimWrapper

from mmfruit.data.dataset import AnnotatedDataset
from mmfruit.datasets import FruitDataset, LoadPhoto, RandomCrops, RandomView, ResizePhoto
from mmfruit.datasets.box_statistics import count_crops_per_image
from mmfruit.datasets.transforms.loading import MAX_WORKERS
from mmfruit.engine.amp import select_optim_wrapper_type
from mmfruit.engine.config.derived_values import remove_derived_values
from mmfruit.engine.config.tree import find_entries, get_entry_class, is_entry_of, iter_config_dicts, set_defaults
from mmfruit.errors import InputError
from mmfruit.models import FruitSSDHead, FruitSSDNeck, SSDPriorGenerator
from mmfruit.models.backbones.imagenet_backbone import ImageNetBackbone
from mmfruit.stack.mmcv_nms import NMS_NAMES
from mmfruit.utils.threads import get_thread_count

type Pipeline = list[dict[str, Any]]

# The `visualizer` of MMDetection's own configs.
VISUALIZER = {"type": "DetLocalVisualizer", "name": "visualizer"}
# Each dataloader, and the top-level pipeline that its datasets get.
_PIPELINE_KEYS = {
    "train_dataloader": "train_pipeline",
    "val_dataloader": "test_pipeline",
    "test_dataloader": "test_pipeline",
}
# What the heads and `FruitMetric` read from a data sample.
_META_KEYS = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "record")
# The batch size of a dataloader that sets none, where all images have one shape.
_DEFAULT_BATCH_SIZE = 8


def is_imagenet_pretrained(cfg: Config) -> bool:
    """Return whether training `cfg` without a checkpoint starts from ImageNet weights."""
    return bool(resolve_model(remove_derived_values(cfg), imagenet=True).backbone.get("pretrained"))


def get_final_test_cfg(model: dict[str, Any]) -> Any:
    """Return the part of a model config's `test_cfg` that selects the output boxes."""
    return model["test_cfg"].get("rcnn", model["test_cfg"])


def resolve_model(cfg: Config, imagenet: bool) -> ConfigDict:
    """Return the model's config, ready to build.

    Args:
        cfg: An unresolved config whose `classes` and `input_size` are set.
        imagenet: Whether a `pretrained` backbone loads its weights. False where a checkpoint supplies them.
    """
    model = deepcopy(cfg.model)
    for head in find_entries(model, MODELS, FruitSSDHead):
        _resolve_ssd_head(head, model, cfg.prior_match_iou)
        if cfg.get("keep_ratio") and _has_square_priors(model) and is_entry_of(model.neck, MODELS, FruitSSDNeck):
            _resolve_ssd_grid(head["anchor_generator"], model.neck)
    for entry in iter_config_dicts(model):
        if "num_classes" in entry:
            set_defaults(entry, num_classes=len(cfg.classes))
            if entry["num_classes"] != len(cfg.classes):
                raise InputError("num_classes", f"is {entry['num_classes']}, but the classes are {cfg.classes}")
    for generator in find_entries(model, TASK_UTILS, SSDPriorGenerator):
        set_defaults(generator, input_size=cfg.input_size)
    _resolve_test_cfg(get_final_test_cfg(model), cfg)
    _resolve_backbone(model.backbone, cfg, imagenet)
    return model


def _resolve_ssd_head(head: dict[str, Any], model: ConfigDict, match_iou: float) -> None:
    set_defaults(head, num_classes=None, in_channels=model.neck.out_channels)
    assigner = model.train_cfg.assigner
    if is_entry_of(assigner, TASK_UTILS, MaxIoUAssigner):
        set_defaults(assigner, pos_iou_thr=match_iou, neg_iou_thr=match_iou)


def _has_square_priors(model: ConfigDict) -> bool:
    """Return whether a level's priors are spaced over a square of `input_size`, and so suit no other input."""
    return any(None in generator["strides"] for generator in find_entries(model, TASK_UTILS, SSDPriorGenerator))


def _resolve_ssd_grid(generator: dict[str, Any], neck: ConfigDict) -> None:
    """Center the extra levels' priors on their receptive fields, so that the SSD takes an input of any shape."""
    strides = list(generator["strides"][: -len(neck.level_strides)])
    offsets = [0.5] * len(strides)
    for stride, padding in zip(neck.level_strides, neck.level_paddings, strict=True):
        strides.append(strides[-1] * stride)
        # An unpadded 3x3 convolution's first output is centered on its second input.
        offsets.append(0.5 + (offsets[-1] - 0.5 + 1 - padding) / stride)
    generator["strides"] = strides
    set_defaults(generator, offsets=offsets)
    set_defaults(neck, pad_small_maps=True)


def _resolve_test_cfg(test_cfg: ConfigDict, cfg: Config) -> None:
    # MMCV would not evaluate the name until the first validation.
    if test_cfg.nms.get("type", "nms") not in NMS_NAMES:
        raise InputError("model.test_cfg.nms.type", f"expected one of {sorted(NMS_NAMES)}, got {test_cfg.nms.type!r}")
    if "joint_score" in test_cfg:
        set_defaults(test_cfg, joint_score=cfg.get("joint_score", False))
    set_defaults(test_cfg.nms, class_agnostic=cfg.one_box_per_fruit)
    if test_cfg.nms.class_agnostic:
        # Above `split_thr` boxes, MMCV runs NMS per class regardless of `class_agnostic`.
        set_defaults(test_cfg.nms, split_thr=10**9)


def _resolve_backbone(backbone: ConfigDict, cfg: Config, imagenet: bool) -> None:
    if is_entry_of(backbone, MODELS, ImageNetBackbone):
        set_defaults(backbone, pretrained=cfg.pretrained)
        # A randomly initialized stem must be trained.
        set_defaults(backbone, freeze_stem=cfg.freeze_stem and backbone.pretrained)
    if backbone.get("pretrained") is True:
        backbone.pretrained = imagenet


def resolve_pipeline(
    pipeline: Sequence[dict[str, Any]], input_size: int, keep_ratio: bool = False, crop_size: int | None = None
) -> Pipeline:
    """Return a copy of `pipeline` in which each transform has the top-level settings that it does not set itself."""
    steps = deepcopy(list(pipeline))
    max_zoom = max(max(step.get("zoom", [1])) for step in iter_config_dicts(steps))
    for step in find_entries(steps, TRANSFORMS, (LoadPhoto, ResizePhoto, RandomView)):
        set_defaults(step, size=input_size, keep_ratio=keep_ratio)
    for step in find_entries(steps, TRANSFORMS, LoadPhoto):
        set_defaults(step, headroom=max(1, max_zoom))
    for step in find_entries(steps, TRANSFORMS, RandomCrops):
        set_defaults(step, crop=crop_size)
    for step in find_entries(steps, TRANSFORMS, PackDetInputs):
        step["meta_keys"] = tuple(dict.fromkeys([*step.get("meta_keys", ()), *_META_KEYS]))
    for step, next_step in pairwise(steps):
        # `RandomView` never writes to its input, unlike some of MMDetection's transforms.
        if is_entry_of(step, TRANSFORMS, LoadPhoto) and is_entry_of(next_step, TRANSFORMS, RandomView):
            set_defaults(step, copy=False)
    return steps


def prepend_upstream_loaders(pipeline: Sequence[dict[str, Any]], with_annotations: bool = False) -> Pipeline:
    """Return `pipeline` after the loading steps that MMDetection's APIs and tools look for by name."""
    if find_entries(pipeline, TRANSFORMS, LoadImageFromFile):
        return list(pipeline)
    loaders = ["LoadImageFromFile", "LoadAnnotations"] if with_annotations else ["LoadImageFromFile"]
    return [*({"type": name} for name in loaders), *pipeline]


def build_detector_config(cfg: Config) -> Config:
    """Return the resolved `model`, `test_pipeline`, `classes` and `input_size` of `cfg`: all that inference needs."""
    model = resolve_model(cfg, imagenet=False)
    pipeline = resolve_pipeline(cfg.test_pipeline, cfg.input_size, cfg.get("keep_ratio", False))
    return Config({"model": model, "test_pipeline": pipeline, "classes": cfg.classes, "input_size": cfg.input_size})


def find_run_datasets(cfg: Config) -> list[dict[str, Any]]:
    """Return the `FruitDataset` entries of `cfg` that read its top-level `data_root`."""
    entries = find_entries([cfg[key] for key in _PIPELINE_KEYS], DATASETS, FruitDataset)
    return [entry for entry in entries if entry.get("data_root") in {None, cfg.data_root}]


def attach_pipelines(cfg: Config) -> Config:
    """Return a copy of `cfg` in which each `FruitDataset` without a pipeline has the unresolved top-level one."""
    cfg = deepcopy(cfg)
    for loader_key, pipeline_key in _PIPELINE_KEYS.items():
        pipeline = prepend_upstream_loaders(cfg[pipeline_key], with_annotations=loader_key == "train_dataloader")
        for entry in find_entries(cfg[loader_key], DATASETS, FruitDataset):
            set_defaults(entry, pipeline=pipeline)
    return cfg


def resolve_config(cfg: Config, dataset: AnnotatedDataset, device: torch.device) -> Config:
    """Return a copy of `cfg` with nothing left to propagate.

    Args:
        cfg: An unresolved config, after `fit_config`.
        dataset: The split dataset at `cfg.data_root`.
        device: The device that the run uses.
    """
    cfg = attach_pipelines(cfg)
    cfg.model = resolve_model(cfg, imagenet=not (cfg.load_from or cfg.resume))
    has_crops = cfg.train_cfg and find_entries(cfg.train_dataloader, TRANSFORMS, RandomCrops)
    if has_crops and not cfg.resume and _has_square_priors(cfg.model):
        raise InputError("keep_ratio", f"expected True for an SSD that trains on crops, got {cfg.get('keep_ratio')}")
    for key in ("train_pipeline", "test_pipeline"):
        cfg[key] = _resolve_run_pipeline(cfg[key], cfg)
    for entry in find_run_datasets(cfg):
        entry["data_root"] = cfg.data_root
        if cfg.get("sources"):
            entry["sources"] = cfg.sources
        # The dataset is too small to hold images out, which its issues report.
        if entry["split"] == "val" and cfg.train_cfg and not dataset.filter_split("val"):
            entry["split"] = "train"
    for key in _PIPELINE_KEYS:
        if cfg[key]:
            _resolve_dataloader(cfg[key], key, cfg, device)
            _resolve_datasets(cfg[key], cfg, dataset)
    # Forked workers start immediately and inherit the image cache, but forking is safe on Linux only.
    start_method = "fork" if sys.platform == "linux" else "spawn"
    set_defaults(cfg.env_cfg.setdefault("mp_cfg", {}), mp_start_method=start_method)
    if cfg.optim_wrapper:
        _resolve_precision(cfg.optim_wrapper, cfg.mixed_precision, device)
    if "visualization" in cfg.default_hooks:
        cfg.visualizer = cfg.get("visualizer") or VISUALIZER
    return cfg


def _resolve_run_pipeline(pipeline: Pipeline, cfg: Config) -> Pipeline:
    return resolve_pipeline(pipeline, cfg.input_size, cfg.get("keep_ratio", False), cfg.get("crop_size"))


def _resolve_dataloader(loader: ConfigDict, key: str, cfg: Config, device: torch.device) -> None:
    # In a batch of several shapes, an image's padding, and so its boxes, would depend on the other images.
    set_defaults(loader, batch_size=1 if cfg.get("keep_ratio") else _DEFAULT_BATCH_SIZE)
    if not (isinstance(loader.batch_size, int) and loader.batch_size >= 1):
        raise InputError(f"{key}.batch_size", f"expected an integer of at least 1, got {loader.batch_size!r}")
    set_defaults(loader, num_workers=min(MAX_WORKERS, get_thread_count() - 1) if device.type == "cuda" else 0)
    set_defaults(loader, persistent_workers=loader.num_workers > 0)


def _resolve_datasets(loader: ConfigDict, cfg: Config, dataset: AnnotatedDataset) -> None:
    for entry in find_entries(loader, DATASETS, FruitDataset):
        set_defaults(entry, classes=cfg.classes)
        entry["pipeline"] = _resolve_run_pipeline(entry["pipeline"], cfg)
        for step in find_entries(entry["pipeline"], TRANSFORMS, RandomCrops):
            set_defaults(entry, crops=count_crops_per_image(dataset.filter_split("train"), step["size"], step["crop"]))


def _resolve_precision(wrapper: ConfigDict, mixed_precision: bool, device: torch.device) -> None:
    wrapper_class = get_entry_class(wrapper, OPTIM_WRAPPERS)
    # MMDetection's `--amp` sets `AmpOptimWrapper`. A user's subclass of either wrapper is not replaced.
    if wrapper_class is AmpOptimWrapper or (wrapper_class is OptimWrapper and mixed_precision):
        wrapper.type = select_optim_wrapper_type(device)
        if device.type != "cuda":
            wrapper.pop("loss_scale", None)
