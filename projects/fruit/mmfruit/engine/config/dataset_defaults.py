"""Setting the classes, sizes and priors that a config leaves unset, from its dataset or from a checkpoint."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmdet.registry import TASK_UTILS
from mmengine import Config

from mmfruit.data.dataset import AnnotatedDataset
from mmfruit.datasets.box_statistics import compute_median_image_size, fit_crop_size, fit_input_size
from mmfruit.engine.config.tree import find_entries
from mmfruit.errors import InputError
from mmfruit.models import SSDPriorGenerator
from mmfruit.structures.annotations import ImageRecord


def fit_config(cfg: Config, dataset: AnnotatedDataset, checkpoint_cfg: Config | None = None) -> None:
    """Set the classes, sizes and priors of `cfg` where they are unset. The result is what a checkpoint stores.

    Args:
        cfg: An unresolved config, which is changed in place.
        dataset: The split dataset at `cfg.data_root`.
        checkpoint_cfg: The detector config of the weights to load, whose classes and priors take precedence.
    """
    _validate_sizes(cfg)
    cfg.classes = _select_classes(cfg.classes, dataset, checkpoint_cfg)
    dataset.validate_classes(cfg.classes)
    if checkpoint_cfg and not cfg.train_cfg:
        cfg.input_size = cfg.input_size or checkpoint_cfg.input_size
        copy_trained_priors(cfg, checkpoint_cfg, replace=True)
        return
    records = dataset.select_split("train")
    if all(record.get_ignore_flags().all() for record in records):
        raise InputError(dataset.root, "its training images have no boxes to learn from")
    cfg["photo_size"] = compute_median_image_size(records)
    cfg.input_size = cfg.input_size or fit_input_size(records, cfg.get("input_scale", 1))
    if "crop_size" in cfg:
        cfg.crop_size = cfg.crop_size or fit_crop_size(records, cfg.input_size)
    if checkpoint_cfg:
        copy_trained_priors(cfg, checkpoint_cfg, replace=False)
    elif cfg.fit_priors:
        _fit_priors(cfg, records)


def copy_trained_priors(cfg: Config, checkpoint_cfg: Config, replace: bool) -> None:
    """Copy the prior shapes of `checkpoint_cfg` to `cfg`, since weights are valid only with their own priors.

    Args:
        cfg: The config to change in place.
        checkpoint_cfg: The detector config of the weights.
        replace: Whether shapes that `cfg` sets are replaced too.
    """
    for generator, source in zip(_find_prior_generators(cfg), _find_prior_generators(checkpoint_cfg), strict=False):
        if generator.get("shapes") is None or replace:
            generator.pop("shapes", None)
            if "shapes" in source:
                generator["shapes"] = source["shapes"]


def _validate_sizes(cfg: Config) -> None:
    for key in ("input_size", "crop_size"):
        size = cfg.get(key)
        if size is not None and not (isinstance(size, int) and size > 0):
            raise InputError(key, f"expected a positive integer or None, got {size!r}")
    input_scale = cfg.get("input_scale", 1)
    if not (isinstance(input_scale, int | float) and input_scale > 0):
        raise InputError("input_scale", f"expected a positive number, got {input_scale!r}")


def _select_classes(classes: Any, dataset: AnnotatedDataset, checkpoint_cfg: Config | None) -> list[str]:
    if isinstance(classes, str):
        return [classes]
    if classes:
        return [str(name) for name in classes]
    if checkpoint_cfg:
        return list(checkpoint_cfg.classes)
    # Class lists often have unused names, such as LabelImg's `dog` and `person`.
    box_counts = dataset.count_boxes_by_class()
    return [name for name in dataset.classes if name in box_counts]


def _find_prior_generators(cfg: Config) -> list[dict[str, Any]]:
    return find_entries(cfg.model, TASK_UTILS, SSDPriorGenerator)


def _fit_priors(cfg: Config, records: Sequence[ImageRecord]) -> None:
    for generator in _find_prior_generators(cfg):
        if generator.get("shapes") is None:
            box_shapes = _compute_box_shapes(records, bool(cfg.get("keep_ratio")))
            generator["shapes"] = TASK_UTILS.build({**generator, "input_size": cfg.input_size}).fit_shapes(box_shapes)


def _compute_box_shapes(records: Sequence[ImageRecord], keep_ratio: bool) -> np.ndarray:
    """Return the width and height (N, 2) of each box that is not ignored, as fractions of `input_size`."""
    shapes = []
    for record in records:
        image_size = np.array([record.width, record.height])
        extent = image_size.max() if keep_ratio else image_size
        shapes += [np.array([box.x1 - box.x0, box.y1 - box.y0]) / extent for box in record.boxes if not box.ignored]
    return np.array(shapes)
