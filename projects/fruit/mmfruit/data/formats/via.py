"""VGG Image Annotator 1 and 2: an exported JSON file or a saved project."""

from math import degrees
from pathlib import Path
from typing import Any

from mmfruit.data.formats.base import RawAnnotations, parse_label, parse_number
from mmfruit.data.formats.image_list import ListedImage, add_listed_images
from mmfruit.data.formats.image_matcher import ImageMatcher
from mmfruit.data.formats.shapes import enclose_ellipse, enclose_points, parse_points
from mmfruit.errors import InputError
from mmfruit.structures.annotations import Box

# VIA has no class field: users define the region attributes. Among several, the first of these holds the class.
_CLASS_ATTRIBUTE_NAMES = ("class", "label", "category", "class_name", "label_id", "name", "type")
# The class of every region in a file without region attributes.
_DEFAULT_LABEL = "fruit"


def read_via(document: Any, file: Path, matcher: ImageMatcher, annotations: RawAnnotations) -> None:
    """Add `document`, the content of `file`, to `annotations`, with the images that `matcher` finds."""
    images = _to_list(document.get("_via_img_metadata", document) if isinstance(document, dict) else document)
    regions = [region for image in images for region in _to_list(image["regions"])]
    class_attribute = _select_class_attribute(regions, file, annotations)
    listed_images = []
    for image in images:
        location = f"image {image['filename']}"
        boxes = []
        for region in _to_list(image["regions"]):
            if region["shape_attributes"]["name"] == "point":
                annotations.add_skipped_shape(file, "point")
                continue
            label = _parse_class(region, class_attribute, file, location) if class_attribute else _DEFAULT_LABEL
            boxes.append(_parse_shape(region["shape_attributes"], label, file, location))
        listed_images.append(ListedImage(image["filename"], boxes))
    add_listed_images(listed_images, file, matcher, annotations)


def _to_list(entries: Any) -> list[Any]:
    """Depending on the version, images and regions are lists, or objects keyed by id."""
    return list(entries.values() if isinstance(entries, dict) else entries)


def _select_class_attribute(regions: list[Any], file: Path, annotations: RawAnnotations) -> str | None:
    names = sorted({name for region in regions for name, value in region["region_attributes"].items() if value != ""})
    if len(names) <= 1:
        return names[0] if names else None
    matches = [name for known_name in _CLASS_ATTRIBUTE_NAMES for name in names if name.lower() == known_name]
    if not matches:
        raise InputError(file, f"has the region attributes {names}; rename the one that holds the class to 'class'")
    annotations.add_note(file, f"has the region attributes {names}; the class is read from {matches[0]!r}")
    return matches[0]


def _parse_class(region: dict[str, Any], class_attribute: str, file: Path, location: str) -> str:
    value = region["region_attributes"].get(class_attribute)
    if isinstance(value, dict):  # Check boxes, of which one must be selected.
        selected_options = [option for option, is_selected in value.items() if is_selected]
        value = selected_options[0] if len(selected_options) == 1 else selected_options
    return parse_label(value, file, f"{location}, attribute {class_attribute!r}")


def _parse_shape(shape: dict[str, Any], label: str, file: Path, location: str) -> Box:
    def parse_fields(*keys: str) -> list[float]:
        return [parse_number(shape[key], file, f"{location}, {key}") for key in keys]

    if shape["name"] == "rect":
        x, y, width, height = parse_fields("x", "y", "width", "height")
        return Box(label, x, y, x + width, y + height)
    if shape["name"] in {"circle", "ellipse"}:
        radius_keys = ("r", "r") if shape["name"] == "circle" else ("rx", "ry")
        center_x, center_y, radius_x, radius_y = parse_fields("cx", "cy", *radius_keys)
        angle = degrees(parse_number(shape.get("theta", 0), file, location))
        return enclose_ellipse(label, (center_x, center_y), radius_x, radius_y, angle)
    if shape["name"] not in {"polygon", "polyline"}:
        raise InputError(file, f"{location}: expected a rect, circle, ellipse or polygon, got {shape['name']!r}")
    pairs = zip(shape["all_points_x"], shape["all_points_y"], strict=True)
    return enclose_points(label, parse_points(pairs, file, location))
