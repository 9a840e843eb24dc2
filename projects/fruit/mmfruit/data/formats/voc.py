"""Pascal VOC: one XML file per image, beside it or in `Annotations`, of boxes or polygons."""

from collections.abc import Sequence
from math import degrees, tau
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from mmfruit.data.formats.base import RawAnnotations, RawImageAnnotation, is_true, parse_label, parse_number, parse_size
from mmfruit.data.formats.image_matcher import ImageMatcher
from mmfruit.data.formats.shapes import enclose_points, make_centered_box, parse_points, rotate_box
from mmfruit.errors import InputError
from mmfruit.structures.annotations import SPLITS, Box, ImageRecord
from mmfruit.utils.atomic_write import write_text

_BOX_TAGS = ("xmin", "ymin", "xmax", "ymax")
# roLabelImg's <robndbox>, whose angle is in radians.
_ROTATED_BOX_TAGS = ("cx", "cy", "w", "h", "angle")


def read_voc(root: Element, file: Path, matcher: ImageMatcher, annotations: RawAnnotations) -> None:
    """Add `root`, the content of `file`, to `annotations`, with the image that `matcher` finds."""
    image_path = matcher.find_sidecar_image(file, root.findtext("filename"))
    if image_path is None:
        annotations.add_missing_image(file)
        return
    boxes = [
        _parse_object(element, file, f"object {object_number}")
        for object_number, element in enumerate(root.findall("object") + root.findall("objects/object"), 1)
        if not is_true(element.findtext("deleted"))
    ]
    # The web version of LabelMe writes <imagesize>.
    width = root.findtext("size/width") or root.findtext("imagesize/ncols", "")
    height = root.findtext("size/height") or root.findtext("imagesize/nrows", "")
    size = parse_size(width.strip(), height.strip(), file)
    annotations.images.append(RawImageAnnotation(image_path, file, boxes, size))


def _parse_object(element: Element, file: Path, location: str) -> Box:
    def parse_children(parent: Element, tags: Sequence[str]) -> list[float]:
        return [parse_number(parent.findtext(tag), file, f"{location}, <{tag}>") for tag in tags]

    label = parse_label(element.findtext("name"), file, f"{location}, <name>")
    if (shape := element.find("bndbox")) is not None or (shape := element.find("segm/box")) is not None:
        x0, y0, x1, y1 = parse_children(shape, _BOX_TAGS)
        box = Box(label, x0, y0, x1, y1)
    elif (shape := element.find("polygon")) is not None:
        # Points are <pt><x/><y/></pt>, or <x1/><y1/><x2/><y2/> and so on.
        xs, ys = ([child.text for child in shape.iter() if child.tag.rstrip("0123456789") == axis] for axis in "xy")
        if len(xs) != len(ys):
            raise InputError(file, f"{location}: <polygon> has {len(xs)} x and {len(ys)} y values")
        box = enclose_points(label, parse_points(zip(xs, ys, strict=True), file, location))
    elif (shape := element.find("robndbox")) is not None:
        center_x, center_y, width, height, angle = parse_children(shape, _ROTATED_BOX_TAGS)
        box = rotate_box(make_centered_box(label, center_x, center_y, width, height), degrees(angle % tau))
    else:
        raise InputError(file, f"{location} has neither a <bndbox> nor a <polygon>")
    is_crowd = is_true(element.findtext("crowd"))
    return box._replace(ignored=is_crowd or is_true(element.findtext("difficult")), crowd=is_crowd)


def write_voc(records: Sequence[ImageRecord], _classes: Sequence[str], output_directory: Path) -> None:
    """Write one XML file for each of `records`, and the image sets, into `output_directory`."""
    for record in records:
        root = Element("annotation")
        _add_children(root, {"folder": record.path.parent.name, "filename": record.path.name})
        _add_children(SubElement(root, "size"), {"width": record.width, "height": record.height, "depth": 3})
        root.extend([_build_object(box, record) for box in record.boxes])
        indent(root)
        relative_path = record.path.relative_to(output_directory / "JPEGImages")
        xml_path = output_directory / "Annotations" / relative_path.with_suffix(".xml")
        xml_path.parent.mkdir(parents=True, exist_ok=True)
        ElementTree(root).write(xml_path, "utf-8")
    for split in SPLITS:
        if lines := [f"{record.path.stem}\n" for record in records if record.split == split]:
            write_text(output_directory / "ImageSets/Main" / f"{split}.txt", "".join(lines))


def _build_object(box: Box, record: ImageRecord) -> Element:
    element = Element("object")
    _add_children(element, {"name": box.label, "truncated": 0, "difficult": int(box.ignored)})
    if box.crowd:
        _add_children(element, {"crowd": 1})
    # Many VOC readers accept integers only. The box keeps at least one pixel.
    x0 = min(round(box.x0), record.width - 1)
    y0 = min(round(box.y0), record.height - 1)
    x1 = max(round(box.x1), x0 + 1)
    y1 = max(round(box.y1), y0 + 1)
    _add_children(SubElement(element, "bndbox"), dict(zip(_BOX_TAGS, (x0, y0, x1, y1), strict=True)))
    return element


def _add_children(parent: Element, values_by_tag: dict[str, object]) -> None:
    for tag, value in values_by_tag.items():
        SubElement(parent, tag).text = str(value)
