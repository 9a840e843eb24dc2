"""Builders that several test files share."""

from pathlib import Path

import numpy as np
from PIL import Image

from mmfruit.evaluation.matching import ImageEvaluation
from mmfruit.structures.annotations import Box, ImageRecord
from mmfruit.structures.detections import Detections

CLASSES = ("ripe", "unripe")
# The costliest ablations, which only the slow tests run. Each of their layers is also in rc-ssd or `TINY_MODEL`.
SUBSET_NETWORKS = {"vgg16-ssd", "vgg16-rfb-ssd", "rc-ssd-no-cbam"}
# With `TINY_OPTIONS`, an epoch takes about a second.
TINY_MODEL = "mobilenetv3-rfb-sam-ssd"
TINY_OPTIONS = {"pretrained": False, "input_size": 64, "train_dataloader.batch_size": 8}
TINY_ARGV = ["--cfg-options", *(f"{key}={value}" for key, value in TINY_OPTIONS.items())]


def write_image(path, size=(96, 64), orientation=None, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    if orientation:
        exif[274] = orientation
    noise = np.random.default_rng(seed).integers(0, 255, (size[1], size[0], 3), np.uint8)
    Image.fromarray(noise).save(path, exif=exif)
    return path


def build_voc_xml(boxes, size=(96, 64), filename="a.jpg"):
    objects = "".join(
        f"<object><name>{box.label}</name><difficult>{int(box.ignored)}</difficult><bndbox><xmin>{box.x0}</xmin>"
        f"<ymin>{box.y0}</ymin><xmax>{box.x1}</xmax><ymax>{box.y1}</ymax></bndbox></object>"
        for box in boxes
    )
    size = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation><filename>{filename}</filename>{size}{objects}</annotation>"


def read_directory_contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def make_detections(rows, size=(640, 480), classes=CLASSES):
    """Build detections from (label, score, x0, y0, x1, y1) rows."""
    rows = sorted(rows, key=lambda row: -row[1])
    return Detections(
        np.array([row[2:] for row in rows], np.float32).reshape(-1, 4),
        np.array([row[1] for row in rows], np.float32),
        np.array([classes.index(row[0]) for row in rows], np.int64),
        classes,
        *size,
    )


def make_image_evaluation(gt_boxes, detection_rows, size=(640, 480), path=Path("a.jpg")):
    return ImageEvaluation(
        ImageRecord(path, *size, tuple(Box(*box) for box in gt_boxes)), make_detections(detection_rows, size)
    )


def get_min_input_size(name):
    """Return an input size near the smallest that the model accepts."""
    return 300 if name.startswith(("rc-ssd", "vgg16")) else 128


def make_runner(data, work_dir, model=TINY_MODEL, recipe=None, **options):
    """Dots in option keys are written as double underscores."""
    from mmfruit.configs import find_config

    from mmfruit.apis.train import build_train_runner

    overrides = {key.replace("__", "."): value for key, value in options.items()}
    local_options = {"data_root": str(data), "work_dir": str(work_dir), "device": "cpu"}
    return build_train_runner(find_config(model), TINY_OPTIONS | local_options | overrides, recipe)


def build_model(name, **settings):
    """A paper's network has its paper's input, unless `settings` change it."""
    from mmdet.registry import MODELS
    from mmengine import Config
    from mmfruit.configs import find_config

    from mmfruit.engine.config.propagation import resolve_model

    cfg = Config.fromfile(find_config(name))
    cfg.merge_from_dict({"classes": list(CLASSES), **cfg.pop("paper_input", {}), **settings})
    return MODELS.build(resolve_model(cfg, imagenet=False)), cfg
