import json
import zlib
from base64 import b64encode

import pytest

from annotation_files import (
    BOXES,
    CLASS_LIST,
    DATASETS_BY_FORMAT,
    IMAGE,
    LABEL_STUDIO_SIZE,
    LABEL_STUDIO_VALUES,
    VOC_XML,
    YOLO_ROWS,
    build_coco_json,
    build_createml_json,
    build_cvat_xml,
    build_label_studio_json,
    build_labelme_json,
    build_supervisely_json,
    build_via_json,
    encode_image,
    write_files,
)
from helpers import build_voc_xml, write_image
from mmfruit.data.loader import load_dataset
from mmfruit.errors import InputError
from mmfruit.structures.annotations import Box

YOLO_FILES = DATASETS_BY_FORMAT["yolo"]
UNNAMED_YOLO_FILES = {"a.jpg": IMAGE, "a.txt": YOLO_ROWS}
MASK = {"counts": [1, 2], "size": [64, 96]}


def build_polygon_shape(*points):
    return {"label": "unripe", "points": points, "shape_type": "polygon", "group_id": 1}


def build_voc_object(shape):
    return f"<annotation><object><name>ripe</name>{shape}</object></annotation>"


def append_to_rows(*suffixes):
    return "".join(f"{row} {suffix}\n" for row, suffix in zip(YOLO_ROWS.splitlines(), suffixes, strict=True))


EQUIVALENT_DATASETS = DATASETS_BY_FORMAT | {
    "voc, size zero": {"a.png": IMAGE, "a.xml": build_voc_xml(BOXES, (0, 0))},
    "voc, pair renamed": {"b.JPG": IMAGE, "b.xml": build_voc_xml(BOXES, filename="old.jpg")},
    "voc, annotation renamed": {"a.jpg": IMAGE, "b.xml": VOC_XML},
    "voc, corners swapped": {"a.jpg": IMAGE, "a.xml": build_voc_xml([Box("ripe", 36, 40, 12, 8), BOXES[1]])},
    "voc, image halved": {
        "a.jpg": IMAGE,
        "a.xml": build_voc_xml([Box(box.label, *(2 * value for value in box[1:5])) for box in BOXES], (192, 128)),
    },
    "voc, macos metadata": {"a.jpg": IMAGE, "a.xml": VOC_XML, "._a.xml": b"\0\5", "__MACOSX/a.jpg": b"\0"},
    "voc, namespace": {"a.jpg": IMAGE, "a.XML": VOC_XML.replace("<annotation>", '<annotation xmlns="voc">')},
    "voc, gbk": {"草莓/a.jpg": IMAGE, "草莓/a.xml": build_voc_xml(BOXES, filename="D:\\草莓照片\\a.jpg").encode("gbk")},
    "voc, deleted object": {
        "a.jpg": IMAGE,
        "a.xml": VOC_XML.replace("<object>", "<object><name>leaf</name><deleted>1</deleted></object><object>", 1),
    },
    "voc beside its yolo copy": YOLO_FILES | {"a.xml": VOC_XML},
    "voc beside its createml copy": {"a.jpg": IMAGE, "a.xml": VOC_XML, "a.json": build_createml_json()},
    "coco, other order": {"a.jpg": IMAGE, "labels.json": build_coco_json(classes=("unripe", "ripe"))},
    "coco, roboflow's parent": {"a.jpg": IMAGE, "labels.json": build_coco_json(classes=("fruit", "ripe", "unripe"))},
    "coco, stale path": {"images/a.jpg": IMAGE, "labels.json": build_coco_json("D:\\old\\a.jpg")},
    "coco, renamed directory": {"orchard/a.jpg": IMAGE, "labels.json": build_coco_json("D:/camera/a.jpg")},
    "coco, url": {"images/1-草 a.jpg": IMAGE, "result.json": build_coco_json("/data/upload/3/1-%E8%8D%89%20a.jpg")},
    "coco, cvat": {"images/default/x/a.jpg": IMAGE, "annotations/instances_default.json": build_coco_json("x/a.jpg")},
    "coco, cvat masks": {
        "a.jpg": IMAGE,
        "labels.json": build_coco_json(iscrowd=1, segmentation=MASK, attributes={"occluded": False, "rotation": 30}),
    },
    "coco, only masks": {"a.jpg": IMAGE, "labels.json": build_coco_json(iscrowd=1, segmentation=MASK)},
    "coco, decomposed name": {"e\u0301.jpg": IMAGE, "a.json": "\ufeff" + build_coco_json("\u00e9.JPG")},
    "labelme, relative path": {"img/a.jpg": IMAGE, "json/b.json": build_labelme_json(image_path="..\\img\\a.jpg")},
    "labelme, grouped polygons": {
        "a.jpg": IMAGE,
        "a.json": build_labelme_json(
            build_polygon_shape((48, 32), (60, 40), (50, 50)),
            build_polygon_shape((84, 56), (70, 50), (70, 40)),
            boxes=BOXES[:1],
        ),
    },
    "labelme, background": {
        "a.jpg": IMAGE,
        "a.json": build_labelme_json(boxes=[*BOXES, Box("_background_", 0, 0, 9, 9)]),
    },
    "createml, apple's keys": {"a.jpg": IMAGE, "labels.json": build_createml_json("imagefilename", "annotation")},
    "createml, pair renamed": {"b.jpg": IMAGE, "b.json": build_createml_json(file_name="old.jpg")},
    "via, project": {
        "a.jpg": IMAGE,
        "project.json": f'{{"_via_settings": {{}}, "_via_img_metadata": {build_via_json()}}}',
    },
    "label studio, local storage": {
        "day 1/a.jpg": IMAGE,
        "tasks.json": build_label_studio_json(url="/data/local-files/?d=day%201/a.jpg"),
    },
    "label studio, sanitized name": {
        "IMG (1).jpg": IMAGE,
        "tasks.json": build_label_studio_json(url="/data/upload/1/3fa85f64-IMG_1.jpg"),
    },
    "label studio, older annotation": {
        "a.jpg": IMAGE,
        "tasks.json": build_label_studio_json(other_annotations=[{"result": []}]),
    },
    "label studio, json-min": {
        "a.jpg": IMAGE,
        "tasks.json": json.dumps(
            [
                {
                    "image": "a.jpg",
                    "annotation_id": 1,
                    "label": [LABEL_STUDIO_SIZE | value for value in LABEL_STUDIO_VALUES],
                }
            ]
        ),
    },
    "yolo, decimal commas": YOLO_FILES | {"a.txt": YOLO_ROWS.replace(".", ",")},
    "yolo, beside the heic original": YOLO_FILES | {"a.HEIC": b"heic"},
    "yolo, commas": YOLO_FILES | {"a.txt": YOLO_ROWS.replace(" ", ", ")},
    "yolo, key points": {
        "a.jpg": IMAGE,
        "a.txt": append_to_rows("0.1 0.1", "0.1 0.1"),
        "data.yaml": "names: [ripe, unripe]\nkpt_shape: [1, 2]",
    },
    "yolo, windows": YOLO_FILES
    | {"a.txt": (YOLO_ROWS * 2).replace("\n", "\r\n"), "classes.txt": "\ufeffripe\r\nunripe"},
    "yolo, polygon": YOLO_FILES | {"a.txt": "0 0.25 0.375 0.25 0.5\n1 0.5 0.5 0.875 0.6 0.7 0.875"},
    "yolo, yaml": {"images/a.jpg": IMAGE, "labels/a.txt": YOLO_ROWS, "data.yaml": "names: {1: unripe, 0: ripe}"},
    "yolo, confidence": YOLO_FILES | {"a.txt": append_to_rows(0.9, 0.4)},
    "yolo, polygons with confidence": YOLO_FILES
    | {"a.txt": "0 0.125 0.125 0.375 0.2 0.2 0.625 0.9\n1 0.5 0.5 0.875 0.6 0.7 0.875 0.8"},
    "yolo, image suffix": {"a.jpg": IMAGE, "a.jpg.txt": YOLO_ROWS, "classes.txt": CLASS_LIST},
    "yolo, upload prefix": {"images/a.jpg": IMAGE, "labels/3fa85f64-a.txt": YOLO_ROWS, "classes.txt": CLASS_LIST},
    "yolo, labels.txt": UNNAMED_YOLO_FILES | {"labels.txt": CLASS_LIST},
    "yolo, _darknet.labels": UNNAMED_YOLO_FILES | {"_darknet.labels": CLASS_LIST},
    "yolo, any .names": UNNAMED_YOLO_FILES | {"berry.names": CLASS_LIST},
    "yolo, unrelated yaml": YOLO_FILES
    | {
        "camera.yml": "%YAML:1.0\n---\nK: !!opencv-matrix",
        "arm.yaml": "names: {wrist: 1}",
        "m.yaml": "nc: 80\nbackbone:",
    },
    "yolo, class list without the last class": UNNAMED_YOLO_FILES
    | {"classes.txt": "ripe", "data.yaml": "names: [ripe, unripe]"},
    "yolo, blank line without an id": YOLO_FILES | {"classes.txt": "ripe\n\nunripe"},
    "yolo, blank line with an id": YOLO_FILES
    | {"classes.txt": "ripe\n\nunripe", "a.txt": YOLO_ROWS.replace("\n1", "\n2")},
}


@pytest.mark.parametrize("files", EQUIVALENT_DATASETS.values(), ids=EQUIVALENT_DATASETS)
def test_load_dataset_reads_equivalent_datasets_identically(tmp_path, files):
    dataset = load_dataset(write_files(tmp_path, files))
    assert [(record.width, record.height, record.boxes) for record in dataset.records] == [(96, 64, BOXES)]
    assert sorted(dataset.classes) == ["ripe", "unripe"]


MASK_DATA = b64encode(zlib.compress(encode_image("PNG", (12, 48)))).decode()
# Each shape is enclosed by (42, 8, 54, 56).
SHAPES = {
    "coco, rotation": build_coco_json(boxes=[Box("ripe", 24, 26, 72, 38)], attributes={"rotation": 90}),
    "coco, polygon": build_coco_json(boxes=BOXES[:1], bbox=[], segmentation=[[42, 8, 54, 20], [50, 56]]),
    "voc, polygon": build_voc_object("<polygon><pt><x>42</x><y>56</y></pt><pt><x>54</x><y>8</y></pt></polygon>"),
    "voc, numbered polygon": build_voc_object("<polygon><x1>42</x1><y1>56</y1><x2>54</x2><y2>8</y2></polygon>"),
    "voc, rotation": build_voc_object(
        "<robndbox><cx>48</cx><cy>32</cy><w>48</w><h>12</h><angle>1.570796</angle></robndbox>"
    ),
    "cvat, rotation": build_cvat_xml('<box label="ripe" xtl="24" ytl="26" xbr="72" ybr="38" rotation="270"/>'),
    "cvat, ellipse": build_cvat_xml('<ellipse label="ripe" cx="48" cy="32" rx="24" ry="6" rotation="90"/>'),
    "cvat, mask": build_cvat_xml('<mask label="ripe" rle="0, 576" left="42" top="8" width="12" height="48"/>'),
    "cvat, grouped polygons": build_cvat_xml(
        '<polygon label="ripe" points="42,8;50,9;45,20" group_id="1"/><points label="stem" points="1,1"/>'
        '<polygon label="ripe" points="54,56;50,40;45,50" group_id="1"/>'
    ),
    "via, ellipse": build_via_json(
        ({"name": "ellipse", "cx": 48, "cy": 32, "rx": 24, "ry": 6, "theta": 1.570796}, {"class": "ripe", "note": "x"})
    ),
    "via, polygon": build_via_json(
        ({"name": "polygon", "all_points_x": [42, 54], "all_points_y": [8, 56]}, {"grade": {"ripe": True}})
    ),
    "supervisely, mask": build_supervisely_json(
        {"classTitle": "ripe", "bitmap": {"data": MASK_DATA, "origin": [42, 8]}}
    ),
    "label studio, rotation": build_label_studio_json(
        {"x": 56.25, "y": 12.5, "width": 50, "height": 18.75, "rotation": 90, "rectanglelabels": ["ripe"]}
    ),
    "label studio, polygon": build_label_studio_json({"points": [[43.75, 12.5], [56.25, 87.5]], "labels": ["ripe"]}),
    "label studio, ellipse": build_label_studio_json(
        {"x": 50, "y": 50, "radiusX": 6.25, "radiusY": 37.5, "ellipselabels": ["ripe"]}
    ),
}


@pytest.mark.parametrize("content", SHAPES.values(), ids=SHAPES)
def test_load_dataset_encloses_shape(tmp_path, content):
    file_name = "a.xml" if content.startswith("<") else "a.json"
    (record,) = load_dataset(write_files(tmp_path, {"a.jpg": IMAGE, file_name: content})).records
    assert record.boxes == (Box("ripe", 42, 8, 54, 56),)


def test_load_dataset_reads_cvat_tracks_by_frame(tmp_path):
    shapes = "".join(f'<box frame="{index}" outside="{index}" xtl="12" ytl="8" xbr="36" ybr="40"/>' for index in (0, 1))
    files = {
        "images/frame_000000.PNG": IMAGE,
        "images/frame_000001.PNG": IMAGE,
        "annotations.xml": f'<annotations><track label="ripe">{shapes}</track></annotations>',
    }
    (record,) = load_dataset(write_files(tmp_path, files)).records
    assert (record.path.name, record.boxes) == ("frame_000000.PNG", BOXES[:1])


NORMALIZED_BOXES = [Box("ripe", 0.1, 0.1, 0.4, 0.6)]
RECTANGLE = {"name": "rect", "x": 1, "y": 1, "width": 9, "height": 9}
# Each has a.jpg too.
INVALID_DATASETS = {
    "truncated xml": ({"a.xml": VOC_XML[:90]}, "a.xml: not valid XML"),
    "entities": ({"a.xml": '<!DOCTYPE a [<!ENTITY b "c">]><annotation/>'}, "a.xml: defines XML"),
    "another image's size": ({"a.xml": build_voc_xml(BOXES, (64, 64))}, "a.xml: annotates a 64x64 image"),
    "no number": ({"a.xml": build_voc_xml([Box("ripe", "nan", 1, 2, 3)])}, "a.xml: object 1, <xmin>"),
    "two images": ({"a.png": IMAGE, "a.xml": build_voc_xml(BOXES, filename="")}, "a.xml: could belong to"),
    "normalized voc": ({"a.xml": build_voc_xml(NORMALIZED_BOXES)}, "a.xml: expected coordinates in pixels"),
    "normalized coco": ({"b.json": build_coco_json(boxes=NORMALIZED_BOXES)}, "b.json: expected coordinates in pixels"),
    "truncated json": ({"a.json": build_coco_json()[:-9]}, "a.json: not valid JSON"),
    "truncated labelme": ({"a.json": build_labelme_json()[:5]}, "a.json: not valid JSON"),
    "unknown category": ({"a.json": build_coco_json(category_id=7)}, "a.json: annotation 0 has category_id 7"),
    "empty json": ({"labels.json": ""}, "labels.json: is empty"),
    "via attributes": (
        {"via.json": build_via_json((RECTANGLE, {"x": "1", "y": "2"}))},
        "via.json: has the region attr",
    ),
    "brush mask": ({"tasks.json": build_label_studio_json({"rle": [1]})}, "tasks.json: task 1 has a brush mask"),
    "class beyond list": (YOLO_FILES | {"a.txt": "2 0.5 0.5 0.1 0.1"}, "a.txt: line 1: class 2"),
    "short row": (YOLO_FILES | {"a.txt": "\n0 0.5 0.5 0.1"}, "a.txt: line 2: .* got 4 values"),
    "pixels": (YOLO_FILES | {"a.txt": "0 50 50 10 10"}, "a.txt: line 1: expected normalized"),
    "key points": (YOLO_FILES | {"a.txt": append_to_rows("0.25 0.2", "0.7 0.6")}, "a.txt: .* key points"),
    "key points with visibility": (
        YOLO_FILES | {"a.txt": append_to_rows("0.25 0.2 1 0 0 0", "0.7 0.6 1 0.7 0.8 1")},
        "a.txt: .* key points",
    ),
    "leading confidence": (YOLO_FILES | {"a.txt": "0 0.95 0.5 0.5 0.1 0.1"}, "a.txt: .* move the confidence"),
    "no names": (UNNAMED_YOLO_FILES, "no data.yaml or classes.txt"),
    "invalid yaml": (UNNAMED_YOLO_FILES | {"berry.yaml": "names: [ripe"}, "berry.yaml: not valid YAML"),
    "two class lists": (YOLO_FILES | {"data.yaml": "names: [unripe, ripe]"}, "classes.txt: lists other classes"),
    "stale nearer class list": (
        {"labels/a.txt": YOLO_ROWS, "labels/classes.txt": CLASS_LIST, "data.yaml": "names: [unripe, ripe]"},
        "classes.txt: lists other classes",
    ),
    "stale class list, yaml elsewhere": (
        YOLO_FILES | {"configs/data.yaml": "names: [unripe, ripe]"},
        "classes.txt: lists other classes",
    ),
    "two formats disagree": (YOLO_FILES | {"a.xml": build_voc_xml(BOXES[:1])}, "a.txt: gives a.jpg other boxes"),
    "createml beside empty voc": (
        {"a.xml": build_voc_xml([]), "a.json": build_createml_json()},
        "a.json: gives a.jpg other boxes",
    ),
    "no annotations": ({}, "holds no COCO, .* annotations"),
    "unsupported annotations": ({"boxes.csv": "a.jpg,1,2,3,4"}, "boxes.csv: looks like annotations"),
}


@pytest.mark.parametrize(("files", "message"), INVALID_DATASETS.values(), ids=INVALID_DATASETS)
def test_load_dataset_names_invalid_file_and_cause(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        load_dataset(write_files(tmp_path, {"a.jpg": IMAGE} | files))


def test_load_dataset_rejects_directory_without_images(tmp_path):
    with pytest.raises(InputError, match="holds no images"):
        load_dataset(write_files(tmp_path, {"a.xml": VOC_XML}))


def test_load_dataset_rejects_oversized_file(tmp_path):
    with (write_files(tmp_path, {"a.jpg": IMAGE}) / "a.xml").open("wb") as file:
        file.truncate(51_000_000)
    with pytest.raises(InputError, match="is 51 MB; the limit for such a file is 50 MB"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ("0 0.5 0.45 0.55 0.5 0.5 0.55 0.45 0.5", ""),
        ("0 0.45 0.45 0.5 0.48 0.55 0.45 0.55 0.55 0.45 0.55", ""),
        ("0 0.45 0.45 0.55 0.45 0.5 0.55", "task: segment"),
    ],
    ids=["oriented box", "concave outline", "declared triangle"],
)
def test_load_dataset_distinguishes_small_polygon_from_key_points(tmp_path, row, settings):
    files = {"a.jpg": IMAGE, "a.txt": row, "data.yaml": f"names: [ripe]\n{settings}"}
    assert load_dataset(write_files(tmp_path, files)).records[0].boxes == (Box("ripe", 43.2, 28.8, 52.8, 35.2),)


@pytest.mark.parametrize(
    ("orientation", "size", "coordinates"),
    [(6, (96, 64), (12, 8, 36, 40)), (6, (64, 96), (8, 60, 40, 84)), (8, (64, 96), (24, 12, 56, 36))],
)
def test_load_dataset_infers_exif_handling_from_stated_size(tmp_path, orientation, size, coordinates):
    write_image(tmp_path / "a.jpg", (64, 96), orientation)
    (record,) = load_dataset(write_files(tmp_path, {"a.xml": build_voc_xml([Box("ripe", *coordinates)], size)})).records
    assert (record.width, record.height, record.boxes) == (96, 64, BOXES[:1])


@pytest.mark.parametrize(
    ("info", "boxes"), [({"contributor": "Label Studio"}, BOXES[:1]), (None, BOXES)], ids=["named", "by overshoot"]
)
def test_load_dataset_keeps_label_studio_boxes_on_exif_rotated_image(tmp_path, info, boxes):
    write_image(tmp_path / "a.jpg", (64, 96), orientation=6)
    write_files(tmp_path, {"result.json": build_coco_json(boxes=boxes, size=(64, 96), info=info)})
    assert load_dataset(tmp_path).records[0].boxes == boxes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
@pytest.mark.parametrize("names", [("成熟", "未成熟"), ("红", "绿"), ("好果", "虫蛀", "轮纹", "木质化"), ("a°", "±")])
def test_load_dataset_decodes_class_list(tmp_path, encoding, names):
    dataset = load_dataset(write_files(tmp_path, YOLO_FILES | {"classes.txt": "\r\n".join(names).encode(encoding)}))
    assert dataset.classes == names
    assert [issue.file.name for issue in dataset.issues] == (["classes.txt"] if encoding == "gbk" else [])


@pytest.mark.parametrize(
    ("name", "encoding"), [("mûre", "cp1252"), ("maçã", "cp1252"), ("яблоко", "cp1251"), ("完熟", "shift_jis")]
)
def test_load_dataset_rejects_undeclared_code_page(tmp_path, name, encoding):
    with pytest.raises(InputError, match=r"classes\.txt: .* save it as UTF-8"):
        load_dataset(write_files(tmp_path, YOLO_FILES | {"classes.txt": f"{name}\r\nunripe".encode(encoding)}))


@pytest.mark.parametrize(
    ("name", "declared_encoding", "encoding"),
    [
        ("成熟", "gb2312", "gb2312"),
        ("紅蘋果", "GBK", "gbk"),
        ("grün", "ISO-8859-1", "latin-1"),
        ("grün", "ISO-8859-1", "utf-8"),
        ("딸기", "EUC-KR", "euc_kr"),
    ],
)
def test_load_dataset_honors_declared_xml_encoding(tmp_path, name, declared_encoding, encoding):
    text = f'<?xml version="1.0" encoding="{declared_encoding}"?>' + build_voc_xml([BOXES[0]._replace(label=name)])
    assert load_dataset(write_files(tmp_path, {"a.jpg": IMAGE, "a.xml": text.encode(encoding)})).classes == (name,)


def test_load_dataset_generates_names_from_nc(tmp_path):
    dataset = load_dataset(write_files(tmp_path, UNNAMED_YOLO_FILES | {"data.yaml": "nc: 2"}))
    assert dataset.count_boxes_by_class() == {"class_0": 1, "class_1": 1}


def test_load_dataset_encloses_circle_and_clips_overshoot(tmp_path):
    circle = {"label": "unripe", "points": [(50, 30), (53, 34)], "shape_type": "circle"}
    files = {"c.jpg": IMAGE, "c.json": build_labelme_json(circle, boxes=[]), "a.txt": "0 0.88 0.5 0.26 0.5"}
    records = load_dataset(write_files(tmp_path, YOLO_FILES | files)).records
    assert [record.boxes[0][1:5] for record in records] == [(45, 25, 55, 35), (72, 16, 96, 48)]


def test_load_dataset_notes_assumptions(tmp_path):
    write_image(tmp_path / "a.jpg", (64, 96), orientation=6)
    dataset = load_dataset(write_files(tmp_path, {"a.txt": YOLO_ROWS, "classes.txt": "half ripe\nHalfRipe"}))
    names_note, rotation_note = map(str, dataset.issues)
    assert "a.jpg: is rotated by EXIF" in rotation_note and "read as EXIF-transposed" in rotation_note
    assert "'half ripe' and 'HalfRipe' differ only in case or spaces" in names_note


def test_load_dataset_names_unread_files(tmp_path):
    files = {"b.dng": b"", "b.mp4": b"", "boxes.csv": "", "boxes.json": '{"boxes": []}', "boxes.xml": "<boxes/>"}
    dataset = load_dataset(
        write_files(tmp_path, YOLO_FILES | files | {"README.md": "", "README.txt": "mûre".encode("cp1252")})
    )
    assert {issue.file.name for issue in dataset.issues} == files.keys()


def test_load_dataset_merges_names_that_look_identical(tmp_path):
    boxes = [BOXES[0]._replace(label="half ripe"), BOXES[1]._replace(label="half\xa0ripe ")]
    dataset = load_dataset(write_files(tmp_path, {"a.jpg": IMAGE, "a.xml": build_voc_xml(boxes)}))
    assert dataset.count_boxes_by_class() == {"half ripe": 2}
    assert "read as one class" in dataset.issues[0].message


def test_load_dataset_reads_empty_but_not_missing_label_file_as_background(tmp_path):
    dataset = load_dataset(write_files(tmp_path, YOLO_FILES | {"a.txt": "", "b.jpg": IMAGE}))
    assert [(record.path.name, record.boxes) for record in dataset.records] == [("a.jpg", ())]
    assert [issue.file.name for issue in dataset.issues] == ["b.jpg"]


def test_load_dataset_reads_listed_image_as_background_unless_list_is_unlabeled(tmp_path):
    files = {"b.jpg": IMAGE, "c.jpg": IMAGE, "train.txt": "data/a.jpg\ndata/b.jpg", "test.txt": "data/c.jpg"}
    records = load_dataset(write_files(tmp_path, YOLO_FILES | files)).records
    assert [(record.path.name, record.split, record.boxes) for record in records] == [
        ("a.jpg", "train", BOXES),
        ("b.jpg", "train", ()),
    ]


def test_load_dataset_flags_difficult_and_crowd_boxes(tmp_path):
    files = {
        "voc/a.jpg": IMAGE,
        "voc/a.xml": build_voc_xml([BOXES[0]._replace(ignored=True)]),
        "coco/a.jpg": IMAGE,
        "coco/a.json": build_coco_json(iscrowd=1),
    }
    voc_box, coco_box = (record.boxes[0] for record in load_dataset(write_files(tmp_path, files)).records)
    assert (voc_box.ignored, voc_box.crowd, coco_box.ignored, coco_box.crowd) == (True, False, True, True)


@pytest.mark.parametrize(("attributes", "expected_crowd"), [({}, True), ({"occluded": False}, False)])
def test_load_dataset_keeps_crowd_mask_among_boxes_unless_from_cvat(tmp_path, attributes, expected_crowd):
    document = json.loads(build_coco_json())
    document["annotations"][1] |= {"iscrowd": 1, "segmentation": MASK, "attributes": attributes}
    (record,) = load_dataset(write_files(tmp_path, {"a.jpg": IMAGE, "labels.json": json.dumps(document)})).records
    assert [box.crowd for box in record.boxes] == [False, expected_crowd]


def test_load_dataset_ignores_labelme_ignore_region_for_every_class(tmp_path):
    content = build_labelme_json(boxes=[*BOXES, Box("__ignore__", 0, 0, 9, 9)])
    dataset = load_dataset(write_files(tmp_path, {"a.jpg": IMAGE, "a.json": content}))
    assert dataset.classes == ("ripe", "unripe")
    assert dataset.records[0].boxes == (*BOXES, *(Box(name, 0, 0, 9, 9, True, True) for name in dataset.classes))


def test_load_dataset_uses_each_batch_own_class_list(tmp_path):
    write_files(tmp_path / "monday", YOLO_FILES)
    write_files(tmp_path / "tuesday", YOLO_FILES | {"classes.txt": "unripe\nripe"})
    labels = [(record.path.parent.name, record.boxes[0].label) for record in load_dataset(tmp_path).records]
    assert labels == [("monday", "ripe"), ("tuesday", "unripe")]


def test_load_dataset_matches_expected_boxes_of_shared_inputs(shared_directory):
    cases = json.loads((shared_directory / "inputs/expected.json").read_text(encoding="utf-8"))
    for name, expected in cases.items():
        if "boxes" in expected:
            records = load_dataset(shared_directory / "inputs" / name).records
            boxes = [box[:5] for record in records for box in record.boxes if not box.ignored]
            assert boxes == [pytest.approx(tuple(box), abs=0.5) for box in expected["boxes"]], name


@pytest.mark.parametrize(
    ("name", "image_counts", "box_counts"),
    [
        ("strawberry", [409, 58, 116, 0], [633, 1492]),
        ("tomato-maturity", [309, 67, 66, 0], [420, 636, 1854]),
        ("fruit-defects", [488, 153, 68, 0], None),
        ("phone-photos", [0, 0, 0, 5], None),
        ("tomato-as-saved", [0, 0, 0, 25], None),
    ],
)
def test_load_dataset_counts_public_datasets(shared_directory, name, image_counts, box_counts):
    dataset = load_dataset(shared_directory / "data" / name)
    assert [len(dataset.filter_split(split)) for split in ("train", "val", "test", None)] == image_counts
    assert box_counts is None or sorted(dataset.count_boxes_by_class().values()) == box_counts
