"""Supervisely: `ann/NAME.jpg.json` for each `img/NAME.jpg`, and the classes in `meta.json`."""

import zlib
from base64 import b64decode
from io import BytesIO
from pathlib import Path
from typing import Any

from PIL import Image

from mmfruit.data.formats.base import RawAnnotations, RawImageAnnotation, parse_label, parse_number, parse_size
from mmfruit.data.formats.image_matcher import ImageMatcher
from mmfruit.data.formats.shapes import enclose_points, parse_points
from mmfruit.data.formats.split_names import parse_split_name
from mmfruit.errors import InputError
from mmfruit.structures.annotations import Box

_GEOMETRY_TYPES_WITHOUT_AREA = {"point", "line", "graph"}
# The part of a mask's PNG file that is decompressed to read its size.
_MAX_HEADER_BYTES = 4096


def read_supervisely(document: dict[str, Any], file: Path, matcher: ImageMatcher, annotations: RawAnnotations) -> None:
    """Add `document`, the content of `file`, to `annotations`, with the image that `matcher` finds."""
    image_path = matcher.find_sidecar_image(file)
    if image_path is None:
        annotations.add_missing_image(file)
        return
    boxes = []
    for object_number, entry in enumerate(document["objects"], 1):
        if entry.get("geometryType") in _GEOMETRY_TYPES_WITHOUT_AREA:
            annotations.add_skipped_shape(file, entry["geometryType"])
        else:
            boxes.append(_parse_object(entry, file, f"object {object_number}"))
    size = parse_size(document["size"].get("width"), document["size"].get("height"), file)
    tag_names = [tag["name"] if isinstance(tag, dict) else tag for tag in document.get("tags") or []]
    split = next(filter(None, map(parse_split_name, tag_names)), None)
    annotations.images.append(RawImageAnnotation(image_path, file, boxes, size, split=split))


def read_supervisely_classes(
    document: dict[str, Any], file: Path, _matcher: ImageMatcher, annotations: RawAnnotations
) -> None:
    """Add the classes in `document`, the content of the `meta.json` at `file`, to `annotations`."""
    annotations.classes += [parse_label(entry["title"], file, "classes") for entry in document["classes"]]


def _parse_object(entry: dict[str, Any], file: Path, location: str) -> Box:
    label = parse_label(entry["classTitle"], file, location)
    if not entry.get("bitmap"):
        return enclose_points(label, parse_points(entry["points"]["exterior"], file, location))
    # A mask is cropped to its box, and stored as a zlib-compressed PNG file.
    x, y = (parse_number(value, file, location) for value in entry["bitmap"]["origin"])
    try:
        header = zlib.decompressobj().decompress(b64decode(entry["bitmap"]["data"]), _MAX_HEADER_BYTES)
        width, height = Image.open(BytesIO(header)).size
    except zlib.error, OSError, Image.DecompressionBombError:
        raise InputError(file, f"{location}: bitmap.data is not a compressed PNG file") from None
    return Box(label, x, y, x + width, y + height)
