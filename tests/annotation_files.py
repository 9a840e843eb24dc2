"""Builders of annotation files. Without arguments, each annotates `BOXES` in a 96x64 image named a.jpg."""

import json
from base64 import b64encode
from functools import cache
from io import BytesIO

from PIL import Image

from helpers import build_voc_xml
from mmfruit.structures.annotations import Box

BOXES = (Box("ripe", 12, 8, 36, 40), Box("unripe", 48, 32, 84, 56))
YOLO_ROWS = "0 0.25 0.375 0.25 0.5\n1 0.6875 0.6875 0.375 0.375\n"
CLASS_LIST = "ripe\nunripe\n"
VOC_XML = build_voc_xml(BOXES)


@cache
def encode_image(image_format="JPEG", size=(96, 64)):
    buffer = BytesIO()
    Image.new("RGB", size, "green").save(buffer, image_format)
    return buffer.getvalue()


IMAGE = encode_image()


def write_files(root, contents_by_name):
    for name, content in contents_by_name.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def build_coco_json(*file_names, classes=("ripe", "unripe"), boxes=BOXES, size=(96, 64), info=None, **entry_fields):
    images = [
        {"id": image_id, "file_name": file_name, "width": size[0], "height": size[1]}
        for image_id, file_name in enumerate(file_names or ["a.jpg"])
    ]
    entries = [
        {"image_id": image["id"], "category_id": classes.index(label), "bbox": [x0, y0, x1 - x0, y1 - y0]}
        for image in images
        for label, x0, y0, x1, y1, *_ in boxes
    ]
    return json.dumps(
        {
            "info": info,
            "images": images,
            "categories": [{"id": index, "name": name, "supercategory": "fruit"} for index, name in enumerate(classes)],
            "annotations": [{"id": index} | entry | entry_fields for index, entry in enumerate(entries)],
        }
    )


def build_labelme_json(*shapes, boxes=BOXES, image_path="a.jpg", image_data=None):
    rectangles = [{"label": box.label, "points": [box[3:5], box[1:3]], "shape_type": "rectangle"} for box in boxes]
    return json.dumps(
        {
            "shapes": [*rectangles, *shapes],
            "imagePath": image_path,
            "imageWidth": 96,
            "imageHeight": 64,
            "imageData": image_data and b64encode(image_data).decode(),
        }
    )


def build_cvat_xml(shapes=None, image_attributes=""):
    shapes = shapes or "".join(
        f'<box label="{box.label}" xtl="{box.x0}" ytl="{box.y0}" xbr="{box.x1}" ybr="{box.y1}"/>' for box in BOXES
    )
    return f'<annotations><image name="a.jpg" width="96" height="64" {image_attributes}>{shapes}</image></annotations>'


def build_createml_json(image_key="image", annotations_key="annotations", file_name="a.jpg"):
    entries = [
        {"label": label, "coordinates": {"x": (x0 + x1) / 2, "y": (y0 + y1) / 2, "width": x1 - x0, "height": y1 - y0}}
        for label, x0, y0, x1, y1, *_ in BOXES
    ]
    return json.dumps([{image_key: file_name, annotations_key: entries}])


def build_via_json(*regions):
    """`regions` are pairs of shape attributes and region attributes."""
    regions = regions or [
        ({"name": "rect", "x": x0, "y": y0, "width": x1 - x0, "height": y1 - y0}, {"grade": label})
        for label, x0, y0, x1, y1, *_ in BOXES
    ]
    entries = [{"shape_attributes": shape, "region_attributes": attributes} for shape, attributes in regions]
    return json.dumps({"a.jpg123": {"filename": "a.jpg", "regions": entries}})


def build_supervisely_json(*objects, tags=()):
    objects = objects or [
        {"classTitle": box.label, "geometryType": "rectangle", "points": {"exterior": [box[1:3], box[3:5]]}}
        for box in BOXES
    ]
    return json.dumps({"size": {"width": 96, "height": 64}, "tags": tags, "objects": objects})


LABEL_STUDIO_SIZE = {"original_width": 96, "original_height": 64}
LABEL_STUDIO_VALUES = [
    {"x": 12.5, "y": 12.5, "width": 25, "height": 50, "rectanglelabels": ["ripe"]},
    {"x": 50, "y": 50, "width": 37.5, "height": 37.5, "rectanglelabels": ["unripe"]},
]


def build_label_studio_json(*values, url="/data/upload/1/3fa85f64-a.jpg", other_annotations=()):
    results = [LABEL_STUDIO_SIZE | {"value": value} for value in values or LABEL_STUDIO_VALUES]
    return json.dumps([{"id": 1, "data": {"image": url}, "annotations": [*other_annotations, {"result": results}]}])


# One dataset in each format.
DATASETS_BY_FORMAT = {
    "voc": {"a.jpg": IMAGE, "a.xml": VOC_XML, "ImageSets/Main/train.txt": "a\n"},
    "coco": {"a.jpg": IMAGE, "labels.json": build_coco_json(segmentation=[[1, 2, 3, 4, 5, 6]], attributes={})},
    "yolo": {"a.jpg": IMAGE, "a.txt": YOLO_ROWS, "classes.txt": CLASS_LIST},
    "ultralytics": {
        "images/a.jpg": IMAGE,
        "labels/a.txt": YOLO_ROWS,
        "data.yaml": "path: .\ntrain: train.txt\nnc: 2\nnames:\n  0: ripe\n  1: unripe\n",
        "train.txt": "./images/a.jpg\n",
    },
    "darknet": {
        "obj/a.jpg": IMAGE,
        "obj/a.txt": YOLO_ROWS,
        "berry.data": "classes = 2\nnames = data/berry.names\n",
        "berry.names": CLASS_LIST,
        "coco.names": "person\nbicycle\n",
    },
    "labelme": {"a.jpg": IMAGE, "a.json": build_labelme_json()},
    "labelme, embedded image": {"a.json": build_labelme_json(image_data=IMAGE)},
    "cvat": {"images/a.jpg": IMAGE, "annotations.xml": build_cvat_xml()},
    "createml": {"a.jpg": IMAGE, "annotations.json": build_createml_json()},
    "via": {"a.jpg": IMAGE, "via_region_data.json": build_via_json()},
    "supervisely": {
        "ds/img/a.jpg": IMAGE,
        "ds/ann/a.jpg.json": build_supervisely_json(),
        "meta.json": json.dumps({"classes": [{"title": "ripe"}, {"title": "unripe"}]}),
    },
    "label studio": {"a.jpg": IMAGE, "project-1.json": build_label_studio_json()},
}
