"""COCO: one JSON file, or one per split."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmfruit.data.formats.base import RawAnnotations, is_true, parse_label, parse_number, parse_numbers, parse_size
from mmfruit.data.formats.image_list import ListedImage, add_listed_images
from mmfruit.data.formats.image_matcher import ImageMatcher
from mmfruit.data.formats.shapes import enclose_points, parse_points, rotate_box
from mmfruit.errors import InputError
from mmfruit.structures.annotations import Box, ImageRecord
from mmfruit.utils.atomic_write import write_text


def read_coco(document: dict[str, Any], file: Path, matcher: ImageMatcher, annotations: RawAnnotations) -> None:
    """Add `document`, the content of `file`, to `annotations`, with the images that `matcher` finds."""
    categories = _index_by_id(document["categories"], file, "category")
    class_names = {key: str(entry["name"] if entry["name"] is not None else "") for key, entry in categories.items()}
    images = _index_by_id(document["images"], file, "image")
    if "annotations" not in document:  # As in COCO's own lists of test images.
        annotations.add_note(file, "has no annotations, so its images count as unlabelled")
        return

    # Some exporters set `iscrowd` on every run-length encoded mask. No dataset consists of crowds only.
    has_only_masks = all(map(_is_mask, document["annotations"]))
    boxes_by_image: dict[str, list[Box]] = {key: [] for key in images}
    for entry in document["annotations"]:
        location = f"annotation {entry.get('id')}"
        for key, defined_ids in (("category_id", class_names), ("image_id", images)):
            if _normalize_id(entry[key]) not in defined_ids:
                raise InputError(file, f"{location} has {key} {entry[key]}, which the file does not define")
        label = parse_label(class_names[_normalize_id(entry["category_id"])], file, location)
        box = _parse_box(entry, label, file, location)
        boxes_by_image[_normalize_id(entry["image_id"])].append(_apply_flags(box, entry, has_only_masks))

    # Roboflow adds a parent category that no box uses.
    used_names = {box.label for boxes in boxes_by_image.values() for box in boxes}
    parent_names = {category.get("supercategory") for category in categories.values()} - used_names
    annotations.classes += [name for name in class_names.values() if name.strip() and name not in parent_names]

    # Label Studio states the size of the stored image, but its boxes refer to the EXIF-transposed one.
    info = document.get("info")
    is_label_studio = isinstance(info, dict) and info.get("contributor") == "Label Studio"
    listed_images = [
        ListedImage(
            image["file_name"],
            boxes_by_image[key],
            parse_size(image.get("width"), image.get("height"), file),
            is_exif_transposed=is_label_studio,
        )
        for key, image in images.items()
    ]
    add_listed_images(listed_images, file, matcher, annotations)


def _normalize_id(value: object) -> str:
    """Return the same key for 1, 1.0 and "1"."""
    return str(value).removesuffix(".0")


def _index_by_id(entries: list[dict[str, Any]], file: Path, entry_type: str) -> dict[str, Any]:
    entries_by_id: dict[str, Any] = {}
    for entry in entries:
        if entries_by_id.setdefault(_normalize_id(entry["id"]), entry) != entry:
            raise InputError(file, f"{entry_type} id {entry['id']} is used twice")
    return entries_by_id


def _is_mask(entry: dict[str, Any]) -> bool:
    return isinstance(entry.get("segmentation"), dict)


def _get_attributes(entry: dict[str, Any]) -> dict[str, Any]:
    """Return CVAT's `attributes` of an annotation."""
    attributes = entry.get("attributes")
    return attributes if isinstance(attributes, dict) else {}


def _parse_box(entry: dict[str, Any], label: str, file: Path, location: str) -> Box:
    if entry.get("bbox") and len(entry["bbox"]) == 4:
        x, y, width, height = parse_numbers(entry["bbox"], file, location)
        box = Box(label, x, y, x + width, y + height)
        # CVAT writes a rectangle before its rotation, and an ellipse's mask after it.
        angle = None if _is_mask(entry) else _get_attributes(entry).get("rotation")
        return rotate_box(box, parse_number(angle, file, location)) if angle else box
    if isinstance(entry.get("segmentation"), list) and entry["segmentation"]:
        values = [value for polygon in entry["segmentation"] for value in polygon]
        return enclose_points(label, parse_points(zip(values[::2], values[1::2], strict=True), file, location))
    raise InputError(file, f"{location} has neither a bbox of four numbers nor a polygon")


def _apply_flags(box: Box, entry: dict[str, Any], has_only_masks: bool) -> Box:
    attributes = _get_attributes(entry)
    # CVAT, which always writes `occluded`, sets `iscrowd` on the mask or ellipse of a single object.
    is_instance_mask = _is_mask(entry) and (has_only_masks or "occluded" in attributes)
    is_crowd = is_true(attributes.get("is_crowd") if is_instance_mask else entry.get("iscrowd"))
    is_difficult = is_true(entry.get("difficult", attributes.get("difficult")))
    if is_crowd or is_difficult or is_true(entry.get("ignore")):
        return box._replace(ignored=True, crowd=is_crowd and not is_difficult)
    return box


def write_coco(records: Sequence[ImageRecord], classes: Sequence[str], output_directory: Path) -> None:
    """Write one annotation file per split of `records` into `output_directory`, with ids in the order of `classes`."""
    categories = [{"id": category_id, "name": name} for category_id, name in enumerate(classes, 1)]
    for split in {record.split for record in records}:
        images: list[dict[str, Any]] = []
        entries: list[dict[str, Any]] = []
        # Ids start at 1, because pycocotools treats a match with id 0 as no match.
        for image_id, record in enumerate((record for record in records if record.split == split), 1):
            size = {"width": record.width, "height": record.height}
            file_name = record.path.relative_to(output_directory / "images" / (split or "")).as_posix()
            images.append({"id": image_id, "file_name": file_name} | size)
            for box in record.boxes:
                entries.append({"id": len(entries) + 1, "image_id": image_id} | _build_entry(box, classes))
        document = {"info": {}, "images": images, "categories": categories, "annotations": entries}
        write_text(output_directory / "annotations" / f"instances_{split or 'default'}.json", json.dumps(document))


def _build_entry(box: Box, classes: Sequence[str]) -> dict[str, Any]:
    width = round(box.x1 - box.x0, 3)
    height = round(box.y1 - box.y0, 3)
    entry = {
        "category_id": classes.index(box.label) + 1,
        "bbox": [box.x0, box.y0, width, height],
        "area": round(width * height, 3),
        # The only flag that makes other tools ignore a box.
        "iscrowd": int(box.ignored),
    }
    if box.ignored and not box.crowd:
        entry["difficult"] = 1
    return entry
