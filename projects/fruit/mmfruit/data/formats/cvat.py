"""CVAT's XML: one file with an <image> element per image, or a <track> per object of a video."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from xml.etree.ElementTree import Element

from mmfruit.data.formats.base import RawAnnotations, is_true, parse_label, parse_number, parse_size
from mmfruit.data.formats.image_list import ListedImage, add_listed_images
from mmfruit.data.formats.image_matcher import ImageMatcher
from mmfruit.data.formats.shapes import enclose_ellipse, enclose_points, merge_grouped_boxes, parse_points, rotate_box
from mmfruit.data.formats.split_names import find_split_word
from mmfruit.structures.annotations import Box


def read_cvat(root: Element, file: Path, matcher: ImageMatcher, annotations: RawAnnotations) -> None:
    """Add `root`, the content of `file`, to `annotations`, with the images that `matcher` finds."""
    listed_images = []
    for image in root.iterfind("image"):
        name = image.attrib["name"]
        boxes = _parse_shapes(image, file, f"image {name}", annotations)
        size = parse_size(image.get("width"), image.get("height"), file)
        listed_images.append(ListedImage(name, boxes, size, split=find_split_word(image.get("subset", ""))))

    shapes_by_frame = defaultdict(list)
    for track in root.iterfind("track"):
        for shape in track:
            if not is_true(shape.get("outside")):
                shape.set("label", track.attrib["label"])
                shapes_by_frame[int(shape.attrib["frame"])].append(shape)
    for frame_index, shapes in sorted(shapes_by_frame.items()):
        # The name under which CVAT exports a video's frames.
        name = f"frame_{frame_index:06d}"
        listed_images.append(ListedImage(name, _parse_shapes(shapes, file, name, annotations)))

    declared_names = (label.findtext("name", "") for label in root.iterfind("meta//labels/label"))
    annotations.classes += filter(str.strip, declared_names)
    add_listed_images(listed_images, file, matcher, annotations)


def _parse_shapes(shapes: Iterable[Element], file: Path, location: str, annotations: RawAnnotations) -> list[Box]:
    grouped_boxes = []
    for shape in shapes:
        if shape.tag in {"box", "ellipse", "mask", "polygon"}:
            box = _parse_shape(shape, file, f"{location}, <{shape.tag}>")
            is_difficult = is_true(shape.findtext("attribute[@name='difficult']"))
            is_part = shape.tag in {"mask", "polygon"} and shape.get("group_id", "0") != "0"
            grouped_boxes.append((shape.get("group_id") if is_part else None, box._replace(ignored=is_difficult)))
        elif shape.tag != "tag":  # A <tag> labels the whole image.
            annotations.add_skipped_shape(file, shape.tag)
    return merge_grouped_boxes(grouped_boxes)


def _parse_shape(shape: Element, file: Path, location: str) -> Box:
    def parse_attributes(*names: str) -> list[float]:
        return [parse_number(shape.get(name), file, f"{location}, {name}") for name in names]

    label = parse_label(shape.get("label"), file, location)
    angle = parse_number(shape.get("rotation", 0), file, f"{location}, rotation")
    if shape.tag == "box":
        x0, y0, x1, y1 = parse_attributes("xtl", "ytl", "xbr", "ybr")
        return rotate_box(Box(label, x0, y0, x1, y1), angle)
    if shape.tag == "ellipse":
        center_x, center_y, radius_x, radius_y = parse_attributes("cx", "cy", "rx", "ry")
        return enclose_ellipse(label, (center_x, center_y), radius_x, radius_y, angle)
    if shape.tag == "mask":
        left, top, width, height = parse_attributes("left", "top", "width", "height")
        return Box(label, left, top, left + width, top + height)
    pairs = (point.split(",") for point in shape.attrib["points"].split(";"))
    return enclose_points(label, parse_points(pairs, file, location))
