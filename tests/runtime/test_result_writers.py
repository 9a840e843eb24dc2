import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from helpers import make_detections
from mmfruit.errors import InputError
from mmfruit.runtime.result_writers import open_result_writer

DETECTIONS = replace(
    make_detections([("ripe", 0.75, 1, 2, 3.5, 4)]), class_scores=np.array([[0.75, 0.375]], np.float32)
)


def write_results(path, image_name="a.jpg", **options):
    with open_result_writer(path, **options) as write_result:
        write_result(Path(image_name), DETECTIONS)


def test_result_writer_writes_json_lines():
    write_results(Path("out.jsonl"), "a/b.jpg")
    probabilities = {"ripe": 0.666667, "unripe": 0.333333}
    expected_detections = [{"label": "ripe", "score": 0.75, "box": [1, 2, 3.5, 4], "probabilities": probabilities}]
    expected = {"image": "a/b.jpg", "width": 640, "height": 480, "detections": expected_detections}
    assert json.loads(Path("out.jsonl").read_text()) == expected


def test_result_writer_escapes_csv_formulas_and_keeps_empty_images():
    with open_result_writer(Path("out.csv")) as write_result:
        write_result(Path("@草莓.jpg"), make_detections([("=1+1", 0.75, 1, 2, 3, 4)], classes=("=1+1",)))
        write_result(Path("empty.jpg"), make_detections([]))
    rows = list(csv.DictReader(Path("out.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert [(row["image"], row["label"], row["x1"]) for row in rows] == [
        ("'@草莓.jpg", "'=1+1", "3.0"),
        ("empty.jpg", "", ""),
    ]


def test_result_writer_appends_probability_columns_to_csv():
    with open_result_writer(Path("out.csv"), with_frames=True) as write_result:
        write_result(Path("a.mp4"), replace(DETECTIONS, frame=7))
        write_result(Path("empty.jpg"), make_detections([]))
    assert Path("out.csv").read_text(encoding="utf-8-sig").splitlines() == [
        "image,width,height,label,score,x0,y0,x1,y1,frame,probability_ripe,probability_unripe",
        "a.mp4,640,480,ripe,0.75,1.0,2.0,3.5,4.0,7,0.666667,0.333333",
        "empty.jpg,640,480,,,,,,,,,",
    ]


@pytest.mark.parametrize("extra_columns", ["", ",frame", ',"probability_ripe, soft",probability_成熟'])
def test_result_writer_replaces_own_csv_with_any_classes(extra_columns):
    Path("out.csv").write_text(f"image,width,height,label,score,x0,y0,x1,y1{extra_columns}\n", encoding="utf-8-sig")
    write_results(Path("out.csv"))
    assert b"a.jpg" in Path("out.csv").read_bytes()


def test_result_writer_keeps_old_file_when_interrupted(tmp_path):
    write_results(Path("out.jsonl"))
    old_text = Path("out.jsonl").read_text()
    with pytest.raises(KeyboardInterrupt), open_result_writer(Path("out.jsonl")) as write_result:
        write_result(Path("b.jpg"), DETECTIONS)
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == [old_text]


@pytest.mark.parametrize("with_frames", [False, True])
@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_result_writer_replaces_empty_file_and_own_output_unless_read_only(name, with_frames):
    path = Path(name)
    path.touch()
    write_results(path, with_frames=with_frames)
    write_results(path, "second.jpg")
    path.chmod(0o444)
    with pytest.raises(InputError, match="read-only"):
        write_results(path, "third.jpg")
    assert "second.jpg" in path.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("harvest.csv", b"tree,kg\n1,20\n"),
        ("edited.csv", b"image,width,height,label,score,x0,y0,x1,y1,notes\n"),
        ("utf16.csv", "tree,kg".encode("utf-16")),
        ("events.jsonl", b'{"time": 1, "frame": 2}\n'),
        ("list.jsonl", b"[1]\n"),
        ("binary.jsonl", bytes(range(256))),
    ],
)
def test_result_writer_replaces_other_file_only_with_overwrite(name, content):
    path = Path(name)
    path.write_bytes(content)
    with pytest.raises(InputError, match=name):
        write_results(path)
    assert path.read_bytes() == content
    write_results(path, overwrite=True)
    assert b"a.jpg" in path.read_bytes()


@pytest.mark.parametrize("detections", [DETECTIONS, make_detections([])])
def test_to_supervision_keeps_boxes_and_labels(detections):
    converted = detections.to_supervision()
    assert converted.xyxy.tolist() == detections.boxes.tolist()
    assert converted["class_name"].tolist() == detections.labels
