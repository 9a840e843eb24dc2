from itertools import permutations

import pytest

from annotation_files import CLASS_LIST, IMAGE, VOC_XML, YOLO_ROWS, build_coco_json, write_files
from mmfruit.data.formats.file_index import FileIndex
from mmfruit.data.formats.image_matcher import ImageMatcher
from mmfruit.data.issues import Severity
from mmfruit.data.loader import load_dataset
from mmfruit.utils.file_listing import list_files

# In each, one annotation's image is missing, a.jpg is its namesake, and b.jpg is annotated.
MISSING_IMAGE_LAYOUTS = {
    "coco, directory exists": {
        "x/a.jpg": IMAGE,
        "y/b.jpg": IMAGE,
        "labels.json": build_coco_json("y/a.jpg", "y/b.jpg"),
    },
    "coco, stale paths": {
        "x/a.jpg": IMAGE,
        "y/b.jpg": IMAGE,
        "labels.json": build_coco_json("D:/old/y/a.jpg", "D:/old/y/b.jpg"),
    },
    "coco, directory is missing": {
        "x/a.jpg": IMAGE,
        "x/b.jpg": IMAGE,
        "labels.json": build_coco_json("y/a.jpg", "x/b.jpg"),
    },
    "coco, numbered directory is missing": {
        "day1/a.jpg": IMAGE,
        "b.jpg": IMAGE,
        "labels.json": build_coco_json("day2/a.jpg", "b.jpg"),
    },
    "coco, file per directory": {
        "x/a.jpg": IMAGE,
        "y/b.jpg": IMAGE,
        "y/labels.json": build_coco_json("a.jpg", "b.jpg"),
    },
    "coco, file per split": {"train/a.jpg": IMAGE, "val/b.jpg": IMAGE, "val.json": build_coco_json("a.jpg", "b.jpg")},
    "voc, beside the images": {"x/a.jpg": IMAGE, "y/b.jpg": IMAGE, "y/a.xml": VOC_XML, "y/b.xml": VOC_XML},
    "voc, parallel trees": {"jpg/x/a.jpg": IMAGE, "jpg/y/b.jpg": IMAGE, "xml/y/a.xml": VOC_XML, "xml/y/b.xml": VOC_XML},
    "yolo, date prefix": {
        "a.jpg": IMAGE,
        "b.jpg": IMAGE,
        "20240501-a.txt": YOLO_ROWS,
        "b.txt": YOLO_ROWS,
        "classes.txt": CLASS_LIST,
    },
}


@pytest.mark.parametrize("files", MISSING_IMAGE_LAYOUTS.values(), ids=MISSING_IMAGE_LAYOUTS)
def test_load_dataset_gives_missing_image_boxes_to_no_namesake(tmp_path, files):
    dataset = load_dataset(write_files(tmp_path, files))
    assert [record.path.name for record in dataset.records] == ["b.jpg"]
    (failure,) = [issue for issue in dataset.issues if issue.level == Severity.FAILED]
    assert "is missing" in failure.message


def test_image_matcher_work_is_linear_in_same_named_images(tmp_path, monkeypatch):
    names = [f"day{index}" for index in range(100)]
    files = {f"{suffix}/{name}/a.{suffix}": b"" for name in names for suffix in ("jpg", "xml")}
    matcher = ImageMatcher(FileIndex(write_files(tmp_path, files)))
    inspected_paths = []
    get_directories = matcher.index.get_directories
    monkeypatch.setattr(
        matcher.index, "get_directories", lambda path: inspected_paths.append(path) or get_directories(path)
    )

    expected_paths = [tmp_path / "jpg" / name / "a.jpg" for name in names]
    assert [matcher.find_sidecar_image(tmp_path / "xml" / name / "a.xml") for name in names] == expected_paths
    listed_paths = matcher.find_listed_images(tmp_path / "labels.json", [f"D:/old/{name}/a.jpg" for name in names])
    assert list(listed_paths.values()) == expected_paths
    assert len(inspected_paths) < 10 * len(names)


@pytest.mark.parametrize("names", ["xy", "xyz"])
def test_list_files_lists_mutually_linked_directories_once(tmp_path, names):
    write_files(tmp_path, {f"{name}/a.jpg": b"" for name in names})
    for source, target in permutations(names, 2):
        (tmp_path / source / f"to-{target}").symlink_to(tmp_path / target)
    assert list_files(tmp_path) == [tmp_path / name / "a.jpg" for name in names]
