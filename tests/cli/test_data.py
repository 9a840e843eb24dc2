import json
import os
import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from PIL import Image

from annotation_files import (
    BOXES,
    CLASS_LIST,
    DATASETS_BY_FORMAT,
    IMAGE,
    build_coco_json,
    build_labelme_json,
    write_files,
)
from helpers import TINY_ARGV, TINY_MODEL, read_directory_contents, truncate_file
from mmfruit.data import summary_cache
from mmfruit.data.loader import load_dataset


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.texts = []
        self.urls = []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in {"href", "src"}]

    def handle_data(self, text):
        self.texts.append(text)


def parse_issues(stdout):
    return [(Path(issue["file"]).name, issue["level"]) for issue in json.loads(stdout)["problems"]]


def test_check_counts_and_writes_nothing(run_cli, mutable_dataset):
    original_contents = read_directory_contents(mutable_dataset)
    status, stdout, stderr_lines = run_cli("data", "check", mutable_dataset, "--json")
    summary = json.loads(stdout)
    class_ids = [row[0] for file in mutable_dataset.glob("*/*.txt") for row in file.read_text().splitlines()]
    assert (status, stderr_lines, summary["images"], summary["problems"]) == (0, [], 25, [])
    assert summary["splits"] == {"train": 17, "val": 4, "test": 4}
    assert summary["boxes"] == {"ripe": class_ids.count("0"), "unripe": class_ids.count("1")}
    assert run_cli("data", "check", mutable_dataset)[1].splitlines()[1].split() == ["images", "17", "4", "4", "25"]
    assert read_directory_contents(mutable_dataset) == original_contents


def test_check_reuses_its_result_until_a_file_changes(run_cli, mutable_dataset, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(summary_cache, "_MIN_FILE_COUNT", 1)
    truncate_file(mutable_dataset / "train/0002.jpg")
    first_result = run_cli("data", "check", mutable_dataset)
    with monkeypatch.context() as patch:
        patch.delattr("mmfruit.data.loader.read_dataset")
        assert run_cli("data", "check", mutable_dataset) == first_result
    (cache_path,) = Path("cache/mmfruit").iterdir()
    truncate_file(cache_path)
    assert run_cli("data", "check", mutable_dataset) == first_result

    # The same size and modification time, as after unpacking an archive.
    class_file = mutable_dataset / "classes.txt"
    status = class_file.stat()
    class_file.write_text(class_file.read_text().replace("unripe", "rotten"))
    os.utime(class_file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "rotten" in run_cli("data", "check", mutable_dataset)[1]


def test_check_lists_every_issue_and_convert_rejects_dataset(run_cli, mutable_dataset):
    (mutable_dataset / "train/0000.txt").write_text("7 0.5 0.5 0.1 0.1")
    (mutable_dataset / "train/0001.txt").write_text("ripe")
    truncate_file(mutable_dataset / "train/0002.jpg")
    (mutable_dataset / "train/0003.txt").unlink()
    status, stdout, _ = run_cli("data", "check", mutable_dataset, "--json")
    expected_issues = [("0000.txt", "error"), ("0001.txt", "error"), ("0002.jpg", "failed"), ("0003.jpg", "note")]
    assert (status, parse_issues(stdout)) == (1, expected_issues)
    status, _, (line,) = run_cli("data", "convert", mutable_dataset, "output", "--to", "voc")
    assert status == 2 and "0000.txt: line 1" in line and not Path("output").exists()


@pytest.mark.parametrize(
    ("image", "rows", "expected_issues"),
    [
        (IMAGE, "7 0.5 0.5 0.1 0.1", [("a.txt", "error"), ("b.txt", "error")]),
        (IMAGE[:-30], "0 0.5 0.5 0.1 0.1", [("a.jpg", "failed"), ("b.jpg", "failed")]),
    ],
    ids=["label files", "images"],
)
def test_check_lists_every_file_when_none_is_usable(run_cli, image, rows, expected_issues):
    write_files(Path("data"), {"a.jpg": image, "b.jpg": image, "a.txt": rows, "b.txt": rows, "classes.txt": CLASS_LIST})
    status, stdout, (line,) = run_cli("data", "check", "data", "--json", "--html", "page.html")
    assert (status, parse_issues(stdout)) == (2, expected_issues)
    assert expected_issues[0][0] in line and expected_issues[1][0] in ParsedPage("page.html").texts


def test_check_fails_for_dataset_without_boxes(run_cli):
    write_files(Path("data"), {"a.jpg": IMAGE, "labels.json": build_coco_json(boxes=[])})
    status, _, (line,) = run_cli("data", "check", "data")
    assert status == 1 and "data: has no boxes" in line


def test_repeated_issue_is_one_line_with_count(run_cli):
    unlabeled_images = {f"unlabeled-{index}.jpg": IMAGE for index in range(72)}
    missing_names = [f"missing-{index}.jpg" for index in range(5)]
    write_files(
        Path("data"), {"a.jpg": IMAGE, "labels.json": build_coco_json("a.jpg", *missing_names)} | unlabeled_images
    )
    (note,) = [line for line in run_cli("data", "check", "data")[1].splitlines() if "unlabeled" in line]
    assert "unlabeled-0.jpg" in note and "72 files" in note
    stderr_lines = run_cli("data", "convert", "data", "output", "--to", "voc")[2]
    (failure,) = [line for line in stderr_lines if "missing-" in line]
    assert "4 more" in failure


def test_check_html_is_self_contained_and_escapes_names(run_cli, mutable_dataset):
    (mutable_dataset / "classes.txt").write_text("<b>x\n=1+1")
    shutil.copy(mutable_dataset / "train/0000.jpg", mutable_dataset / "train/a&lt;b.jpg")
    assert run_cli("data", "check", mutable_dataset, "--html", "page.html")[0] == 0
    page = ParsedPage("page.html")
    assert {"<b>x", "=1+1", "train/a&lt;b.jpg"} <= set(page.texts) and "b" not in page.tags
    assert len(page.urls) == 24 and all(url.startswith("data:image/jpeg") for url in page.urls)
    assert str(mutable_dataset) not in "".join(page.texts)


def test_check_html_replaces_only_its_own_writable_page(run_cli):
    argv = ["data", "check", write_files(Path("data"), DATASETS_BY_FORMAT["voc"]), "--html", "page.html"]
    page_path = Path("page.html")
    page_path.write_text("<h1>Thesis</h1>")
    status, _, (line,) = run_cli(*argv)
    assert (status, page_path.read_text()) == (2, "<h1>Thesis</h1>") and "page.html" in line
    assert run_cli(*argv, "--overwrite")[0] == 0 and "Thesis" not in page_path.read_text()
    assert run_cli(*argv)[0] == 0
    page_path.chmod(0o444)
    assert run_cli(*argv)[0] == 2


def test_convert_group_by_keeps_each_subdirectory_in_one_split(run_cli, mutable_dataset):
    for index, split in enumerate(("train", "val", "test")):
        (mutable_dataset / split).rename(mutable_dataset / f"tree-{index}")
    status, stdout, _ = run_cli("data", "convert", mutable_dataset, "output", "--to", "coco", "--group-by", "folder")
    assert (status, stdout) == (0, "output\n")
    dataset = load_dataset("output")
    assert [len(dataset.filter_split(split)) for split in ("train", "val", "test")] == [17, 4, 4]


@pytest.mark.parametrize(
    ("output_path", "flags", "message"),
    [
        ("data", [], "already exists"),
        ("data/coco", [], "lies inside"),
        ("data", ["--overwrite"], "lies inside"),
        (".", ["--overwrite"], "contains the input"),
    ],
)
def test_convert_never_writes_over_its_input(run_cli, output_path, flags, message):
    write_files(Path("data"), DATASETS_BY_FORMAT["voc"])
    status, _, (line,) = run_cli("data", "convert", "data", output_path, "--to", "coco", *flags)
    assert status == 2 and message in line


def test_convert_overwrite_replaces_dataset_and_keeps_other_files(run_cli):
    argv = ["data", "convert", write_files(Path("data"), DATASETS_BY_FORMAT["voc"]), "output", "--to"]
    assert run_cli(*argv, "voc")[0] == 0
    Path("output/notes.md").write_text("harvest")
    assert run_cli(*argv, "yolo")[0] == 2
    assert run_cli(*argv, "yolo", "--overwrite")[0] == 0
    assert {path.name for path in Path("output").iterdir()} == {"data.yaml", "images", "labels", "notes.md"}
    assert load_dataset("output").records[0].boxes == BOXES


def test_embedded_images_train_test_and_convert_without_writing_to_dataset(run_cli, synthetic_dataset):
    files = {}
    for record in load_dataset(synthetic_dataset).records:
        document = json.loads(build_labelme_json(boxes=record.boxes, image_data=record.path.read_bytes()))
        document |= {"imageWidth": record.width, "imageHeight": record.height}
        files[f"{record.split}/{record.path.stem}.json"] = json.dumps(document)
    original_contents = read_directory_contents(write_files(Path("data"), files))

    assert run_cli("train", TINY_MODEL, "--data", "data", "--work-dir", "run", "--epochs", 1, *TINY_ARGV)[0] == 0
    status, stdout, _ = run_cli("test", "run/best.pth", "--data", "data", "--json")
    assert (status, json.loads(stdout)["images"]) == (0, 4)
    assert run_cli("data", "convert", "data", "output", "--to", "yolo")[0] == 0
    expected_images = {path.read_bytes() for path in synthetic_dataset.glob("train/*.jpg")}
    assert set(read_directory_contents(Path("output/images/train")).values()) == expected_images
    assert read_directory_contents(Path("data")) == original_contents


def test_test_names_leaked_image_and_reports_metrics_without_it(run_cli, trained_work_dir):
    data_root = Path(shutil.copytree(trained_work_dir / "scenes", "data"))
    argv = ["test", trained_work_dir / "best.pth", "--data", data_root]
    original_metrics = json.loads(run_cli(*argv, "--json")[1])
    Image.open(data_root / "train/0005.jpg").resize((200, 150)).save(data_root / "test/other.jpg")
    shutil.copy(data_root / "train/0005.txt", data_root / "test/other.txt")
    status, stdout, stderr_lines = run_cli(*argv, "--json")
    metrics = json.loads(stdout)
    assert status == 0 and any("other.jpg" in line and "0005.jpg" in line for line in stderr_lines)
    assert (original_metrics["leaked_images"], original_metrics["without_leaks"]) == (0, None)
    assert (metrics["leaked_images"], metrics["images"]) == (1, 17)
    assert metrics["without_leaks"]["ap"] == pytest.approx(original_metrics["ap"])
    assert "without leaks" in run_cli(*argv)[1]


@pytest.mark.parametrize("annotation_format", ["coco", "voc", "yolo"])
def test_predict_writes_pseudo_labels_that_load_back(run_cli, trained_work_dir, annotation_format):
    argv = ["predict", trained_work_dir / "best.pth", trained_work_dir / "scenes/val"]
    results = [json.loads(line) for line in run_cli(*argv)[1].splitlines()]
    expected_boxes = [
        [pytest.approx((detection["label"], *detection["box"]), abs=0.51) for detection in result["detections"]]
        for result in results
    ]
    assert run_cli(*argv, "--out", "output", "--to", annotation_format)[0] == 0
    boxes = [[box[:5] for box in record.boxes] for record in load_dataset("output").records]
    assert any(boxes) and boxes == expected_boxes
    assert "Model-labelled" in Path("output/README.md").read_text()
    assert run_cli(*argv, "--out", "output", "--to", annotation_format)[0] == 2


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such names")
def test_check_and_convert_accept_file_name_that_is_not_utf8(run_cli, mutable_dataset):
    name = os.fsdecode("草莓".encode("gbk"))
    for suffix in (".jpg", ".txt"):
        (mutable_dataset / f"train/0000{suffix}").rename(mutable_dataset / f"train/{name}{suffix}")
    shutil.copy(mutable_dataset / "train/0001.jpg", mutable_dataset / f"{name}-unlabeled.jpg")
    assert run_cli("data", "check", mutable_dataset, "--html", "page.html")[0] == 0
    assert run_cli("data", "convert", mutable_dataset, "output", "--to", "voc")[0] == 0
    assert len(load_dataset("output").filter_split("train")) == 17
