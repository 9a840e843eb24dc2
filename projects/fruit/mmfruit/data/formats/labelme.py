"""LabelMe: one JSON file per image, of rectangles, polygons, circles and masks."""

import json
from collections.abc import Sequence
from math import dist
from pathlib import Path
from typing import Any

from mmfruit.data.formats.base import RawAnnotations, RawImageAnnotation, is_true, parse_label, parse_size
from mmfruit.data.formats.embedded_images import extract_embedded_image
from mmfruit.data.formats.image_matcher import ImageMatcher
from mmfruit.data.formats.shapes import enclose_ellipse, enclose_points, merge_grouped_boxes, parse_points
from mmfruit.structures.annotations import Box, ImageRecord

_SHAPE_TYPES_WITHOUT_AREA = {"point", "points", "line", "linestrip"}
# LabelMe's label for a region that is no object.
_BACKGROUND_LABEL = "_background_"
# The release of LabelMe whose file layout is written.
_LAYOUT_VERSION = "5.5.0"


def read_labelme(document: dict[str, Any], file: Path, matcher: ImageMatcher, annotations: RawAnnotations) -> None:
    """Add `document`, the content of `file`, to `annotations`, with the image that `matcher` finds or its own copy."""
    image_path = matcher.find_sidecar_image(file, document.get("imagePath"))
    if image_path is None and document.get("imageData"):
        image_path = extract_embedded_image(document["imageData"], file, matcher.index.root)
    if image_path is None:
        annotations.add_missing_image(file)
        return
    grouped_boxes = []
    for shape_number, shape in enumerate(document["shapes"], 1):
        if shape.get("shape_type") in _SHAPE_TYPES_WITHOUT_AREA:
            annotations.add_skipped_shape(file, shape["shape_type"])
        elif shape["label"] != _BACKGROUND_LABEL:
            group_id = None if shape.get("shape_type") == "rectangle" else shape.get("group_id")
            grouped_boxes.append((group_id, _parse_shape(shape, file, f"shape {shape_number}")))
    size = parse_size(document.get("imageWidth"), document.get("imageHeight"), file)
    annotations.images.append(RawImageAnnotation(image_path, file, merge_grouped_boxes(grouped_boxes), size))


def _parse_shape(shape: dict[str, Any], file: Path, location: str) -> Box:
    label = parse_label(shape["label"], file, location)
    points = parse_points(shape["points"], file, location)
    if shape.get("shape_type") == "circle":
        center, rim_point = points
        radius = dist(center, rim_point)
        box = enclose_ellipse(label, center, radius, radius)
    else:
        box = enclose_points(label, points)
    flags = shape.get("flags") or {}
    is_crowd = is_true(flags.get("crowd"))
    is_difficult = is_true(shape.get("difficult")) or is_true(flags.get("difficult"))
    return box._replace(ignored=is_crowd or is_difficult, crowd=is_crowd)


def write_labelme(records: Sequence[ImageRecord], _classes: Sequence[str], _output_directory: Path) -> None:
    """Write one JSON file beside the image of each of `records`."""
    for record in records:
        document: dict[str, Any] = {
            "version": _LAYOUT_VERSION,
            "flags": {},
            "shapes": [_build_shape(box) for box in record.boxes],
            "imagePath": record.path.name,
            "imageData": None,
            "imageHeight": record.height,
            "imageWidth": record.width,
        }
        record.path.with_suffix(".json").write_text(json.dumps(document, indent=2), encoding="utf-8")


def _build_shape(box: Box) -> dict[str, Any]:
    return {
        "label": box.label,
        "points": [[box.x0, box.y0], [box.x1, box.y1]],
        "group_id": None,
        "description": "",
        "shape_type": "rectangle",
        "flags": {"crowd" if box.crowd else "difficult": True} if box.ignored else {},
    }
