"""CreateML: a JSON list of images, in one file or in one file per image, with boxes given by their centers."""

from pathlib import Path
from typing import Any

from mmfruit.data.formats.base import RawAnnotations, parse_label, parse_number
from mmfruit.data.formats.image_list import ListedImage, add_listed_images
from mmfruit.data.formats.image_matcher import ImageMatcher
from mmfruit.data.formats.shapes import make_centered_box
from mmfruit.structures.annotations import Box


def read_createml(
    document: list[dict[str, Any]], file: Path, matcher: ImageMatcher, annotations: RawAnnotations
) -> None:
    """Add `document`, the content of `file`, to `annotations`, with the images that `matcher` finds."""
    listed_images = []
    for image in document:
        # Apple's documentation and the annotation tools spell these keys differently.
        name = image.get("imagefilename") or image.get("imageFilename") or image["image"]
        entries = image["annotation"] if "annotation" in image else image["annotations"]
        listed_images.append(ListedImage(name, [_parse_box(entry, file, f"image {name}") for entry in entries]))
    add_listed_images(listed_images, file, matcher, annotations)


def _parse_box(entry: dict[str, Any], file: Path, location: str) -> Box:
    values = [parse_number(entry["coordinates"][key], file, location) for key in ("x", "y", "width", "height")]
    return make_centered_box(parse_label(entry["label"], file, location), *values)
