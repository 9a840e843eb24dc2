import pytest

from annotation_files import (
    BOXES,
    CLASS_LIST,
    IMAGE,
    VOC_XML,
    YOLO_ROWS,
    build_coco_json,
    build_createml_json,
    build_cvat_xml,
    build_labelme_json,
    build_supervisely_json,
    write_files,
)
from mmfruit.data.loader import load_dataset

NAMES = "names: [ripe, unripe]\n"


def build_yolo_files(*stems):
    """Label files are in `labels` where the images are in `images`."""
    images = {f"{stem}.jpg": IMAGE for stem in stems}
    label_files = {f"{stem.replace('images', 'labels')}.txt": YOLO_ROWS for stem in stems}
    return images | label_files | {"classes.txt": CLASS_LIST}


def load_splits(root):
    """Return the records' splits, sorted by image path."""
    records = sorted(load_dataset(root).records, key=lambda record: record.path)
    assert all(record.boxes == BOXES for record in records)
    return [record.split for record in records]


SPLIT_LAYOUTS = {
    "image sets": (
        {
            **{f"JPEGImages/{stem}.jpg": IMAGE for stem in ("a.1", "b")},
            **{f"Annotations/{stem}.xml": VOC_XML for stem in ("a.1", "b")},
            "ImageSets/Main/trainval.txt": "a.1\nb\n",
            "ImageSets/Main/val.txt": "b\n",
            "ImageSets/Main/ripe_test.txt": "b 1\n",
        },
        ["train", "val"],
    ),
    "coco by file name": (
        {
            "train2017/a.jpg": IMAGE,
            "val2017/a.jpg": IMAGE,
            "annotations/instances_train2017.json": build_coco_json(),
            "annotations/instances_val2017.json": build_coco_json(classes=("unripe", "ripe")),
        },
        ["train", "val"],
    ),
    "coco, test is part of train": (
        {
            "a.jpg": IMAGE,
            "b.jpg": IMAGE,
            "train.json": build_coco_json("a.jpg", "b.jpg"),
            "test.json": build_coco_json("b.jpg"),
        },
        ["train", "test"],
    ),
    "labelme directories": (
        {
            **{f"{split}/a.jpg": IMAGE for split in ("train", "val")},
            **{f"{split}/a.json": build_labelme_json() for split in ("train", "val")},
        },
        ["train", "val"],
    ),
    "cvat subset": ({"a.jpg": IMAGE, "annotations.xml": build_cvat_xml(image_attributes='subset="Test"')}, ["test"]),
    "supervisely tag": ({"a.jpg": IMAGE, "a.jpg.json": build_supervisely_json(tags=[{"name": "test"}])}, ["test"]),
    "sidecar named test": ({"test_1.jpg": IMAGE, "test_1.json": build_createml_json(file_name="test_1.jpg")}, [None]),
    "voc with a list": (
        {"a.jpg": IMAGE, "a.xml": VOC_XML, "b.jpg": IMAGE, "b.xml": VOC_XML, "test_list.txt": "b.jpg b.xml"},
        [None, "test"],
    ),
    "yolo directories": (build_yolo_files("images/train/a", "images/valid/a"), ["train", "val"]),
    "yolo lists": (build_yolo_files("a", "b") | {"train.txt": "x/a.jpg", "val.txt": "b.jpg"}, ["train", "val"]),
    "test list in a train directory": (
        build_yolo_files("test/c", "train/a", "train/b") | {"test.txt": "b.jpg"},
        ["test", "train", "test"],
    ),
    "darknet": (
        build_yolo_files("a", "b")
        | {"obj.data": "train = data/x.txt\nvalid = y.txt", "x.txt": "a.jpg", "y.txt": "b.jpg"},
        ["train", "val"],
    ),
    "yaml, stale paths": (
        build_yolo_files("monday/images/a", "tuesday/images/a")
        | {"data.yaml": f"{NAMES}train: D:/old/monday/images\nval: ../tuesday/images"},
        ["train", "val"],
    ),
    "yaml, train equals val": (
        build_yolo_files("images/x/a", "images/y/a")
        | {"data.yaml": f"{NAMES}train: images/x\nval: images/x\ntest: images/y"},
        [None, "test"],
    ),
    "yaml, test inside train": (
        build_yolo_files("images/a", "images/y/a")
        | {"data.yaml": f"{NAMES}train: images\nval: images\ntest: images/y"},
        [None, "test"],
    ),
    "yaml, undeclared test directory": (
        build_yolo_files("images/a", "images/test/a") | {"data.yaml": f"{NAMES}train: images"},
        ["train", "test"],
    ),
    "yaml, all equal": (
        build_yolo_files("images/a") | {"data.yaml": f"{NAMES}train: images\nval: images\ntest: images"},
        [None],
    ),
    "yaml, test equals val": (
        build_yolo_files("x/a", "y/a") | {"data.yaml": f"{NAMES}train: x\nval: y\ntest: y"},
        ["train", "val"],
    ),
    "yaml without names": (build_yolo_files("x/a", "y/a") | {"data.yaml": "train: x\nvalid: y"}, ["train", "val"]),
    "yaml, path": (
        build_yolo_files("set1/x/a", "set1/y/a", "x/a") | {"data.yaml": f"{NAMES}path: set1\ntrain: x\ntest: y"},
        ["train", "test", None],
    ),
    "yaml, path from another directory": (
        build_yolo_files("set1/x/a", "set2/x/a") | {"configs/data.yaml": f"{NAMES}path: ../set2\ntest: x"},
        [None, "test"],
    ),
    "yaml, renamed path": (
        build_yolo_files("new/x/a", "new/y/a") | {"data.yaml": f"{NAMES}path: /old\ntrain: x\ntest: y"},
        ["train", "test"],
    ),
    "dataset named training_data": (
        build_yolo_files("training_data/test/a", "training_data/train/a"),
        ["test", "train"],
    ),
    "cvat exports unpacked into splits": (
        build_yolo_files("test/obj_train_data/a", "train/obj_train_data/a")
        | {f"{split}/train.txt": "data/obj_train_data/a.jpg" for split in ("train", "test")},
        ["test", "train"],
    ),
}


@pytest.mark.parametrize(("files", "expected_splits"), SPLIT_LAYOUTS.values(), ids=SPLIT_LAYOUTS)
def test_load_dataset_keeps_declared_split(tmp_path, files, expected_splits):
    assert load_splits(write_files(tmp_path, files)) == expected_splits


@pytest.mark.parametrize("name", ["test_set", "test_images", "TestData", "testset", "images-test", "holdout", "测试集"])
def test_load_dataset_recognizes_test_directory(tmp_path, name):
    assert load_splits(write_files(tmp_path, build_yolo_files("1/a", f"{name}/a"))) == [None, "test"]


@pytest.mark.parametrize(
    ("names", "expected_splits"),
    [
        (["apple_test", "apple_train"], ["test", "train"]),
        (["control_plot", "test_plot"], [None, None]),
        (["contest", "latest", "trainval"], [None, None, None]),
    ],
)
def test_load_dataset_needs_sibling_split_for_other_directory_names(tmp_path, names, expected_splits):
    assert load_splits(write_files(tmp_path, build_yolo_files(*(f"{name}/a" for name in names)))) == expected_splits


@pytest.mark.parametrize("stem", ["instancesTest", "COCOTest2024", "testset", "training_data_test"])
def test_load_dataset_recognizes_test_file(tmp_path, stem):
    assert load_splits(write_files(tmp_path, {"a.jpg": IMAGE, f"{stem}.json": build_coco_json()})) == ["test"]


def test_load_dataset_keeps_split_of_directory_link(tmp_path):
    write_files(tmp_path, build_yolo_files("x/a", "y/a", "z/a") | {"data.yaml": f"{NAMES}val: link"})
    (tmp_path / "test").symlink_to("y")
    (tmp_path / "link").symlink_to("z")
    assert load_splits(tmp_path) == [None, "test", "val"]
