from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from helpers import CLASSES, make_detections, write_image
from mmfruit.data import writer
from mmfruit.data.loader import load_dataset
from mmfruit.data.writer import write_dataset
from mmfruit.reports.pseudo_labels import open_pseudo_label_writer
from mmfruit.structures.annotations import Box, ImageRecord

CLASS_NAMES = ["ripe", "未成熟", "no", "01", "<b>x & y", "=1+1", "half: ripe # 2", "mûr"]
STEMS = ["a", "A", "草莓 (1)", "x.y", "classes", "train", "100%25", "b.jpg"]
# `Box.ignored` and `Box.crowd`.
IGNORE_FLAGS = [(False, False), (False, False), (True, False), (True, True)]
# In pixels.
TOLERANCES = {"labelme": 0.002, "coco": 0.002, "yolo": 0.002, "voc": 0.5}


def generate_box(size, rng):
    top_left, bottom_right = (np.round(rng.uniform(low, low + 0.4, 2) * size, 3).tolist() for low in (0, 0.6))
    flags = IGNORE_FLAGS[rng.integers(4)]
    return Box(str(rng.choice(CLASS_NAMES)), *top_left, *bottom_right, *flags)


def generate_records(root, rng):
    records = []
    for index in range(rng.integers(1, 9)):
        width, height = rng.integers(20, 90, 2).tolist()
        orientation = int(rng.choice([1, 1, 3, 6]))
        path = root / str(index) / f"{rng.choice(STEMS)}{rng.choice(['.jpg', '.PNG'])}"
        write_image(path, (height, width) if orientation == 6 else (width, height), orientation, seed=index)
        boxes = tuple(generate_box((width, height), rng) for _ in range(rng.integers(0, 5)))
        split = ["train", "val", "test", None][rng.integers(4)]
        records.append(ImageRecord(path, width, height, boxes, split))
    return records


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("formats", list(product(TOLERANCES, repeat=2)), ids="-".join)
def test_write_dataset_round_trips_through_any_pair_of_formats(tmp_path, formats, seed):
    original_records = generate_records(tmp_path / "source", np.random.default_rng([seed, *"".join(formats).encode()]))
    records = original_records
    classes = CLASS_NAMES
    for step, annotation_format in enumerate(formats):
        write_dataset(records, classes, tmp_path / str(step), annotation_format)
        dataset = load_dataset(tmp_path / str(step))
        records = dataset.records
        classes = dataset.classes
    assert {"voc", "labelme"} & set(formats) or list(classes) == CLASS_NAMES

    records_by_content = {record.path.read_bytes(): record for record in records}
    assert len(records_by_content) == len(original_records)
    tolerance = sum(TOLERANCES[annotation_format] for annotation_format in formats)
    for original in original_records:
        converted = records_by_content[original.path.read_bytes()]
        assert (converted.width, converted.height, converted.split) == (original.width, original.height, original.split)
        assert len(converted.boxes) == len(original.boxes)
        for box in original.boxes:
            assert pytest.approx(tuple(box), abs=tolerance) in map(tuple, converted.boxes)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("annotation_format", TOLERANCES)
def test_write_dataset_keeps_boxes_with_their_images_in_subdirectories(tmp_path, annotation_format, seed):
    rng = np.random.default_rng(seed)
    records = [replace(record, split=None) for name in "abc" for record in generate_records(tmp_path / name, rng)]
    directory_names = ["", "plot 1", "Plot 1/row", "plot 2", "images", "labels/plot 2", ".hidden", "地块"]
    subdirectories = [Path(rng.choice(directory_names)) for _ in records]
    write_dataset(records, CLASS_NAMES, tmp_path / "output", annotation_format, subdirectories=subdirectories)
    loaded_records = {record.path.read_bytes(): record for record in load_dataset(tmp_path / "output").records}
    assert len(loaded_records) == len(records)
    for record, subdirectory in zip(records, subdirectories, strict=True):
        loaded_record = loaded_records[record.path.read_bytes()]
        assert sorted(box.label for box in loaded_record.boxes) == sorted(box.label for box in record.boxes)
        expected_names = tuple(name.replace(".", "_") for name in subdirectory.parts)
        assert loaded_record.path.relative_to(tmp_path / "output").parts[1:-1] == expected_names


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        (["field"], ["day/a/1.jpg", "day/b/1.png"]),
        (["field/day/a", "field/day/b/1.ppm", "missing/x.jpg"], ["a/1.jpg", "b/1.png"]),
        ([], ["a/1.jpg", "b/1.png"]),
    ],
)
def test_pseudo_labels_keep_subdirectories_below_sources(sources, expected):
    with open_pseudo_label_writer(Path("output"), "labelme", CLASSES, sources=list(map(Path, sources))) as write_result:
        for name in ("field/day/a/1.jpg", "field/day/b/1.ppm"):
            write_result(write_image(Path(name)), make_detections([("ripe", 0.9, 1, 2, 30, 40)], (96, 64)))
    records = load_dataset("output").records
    assert [record.path.relative_to("output/images").as_posix() for record in records] == expected
    assert {record.boxes for record in records} == {(Box("ripe", 1, 2, 30, 40),)}


def test_write_dataset_leaves_no_directory_after_failure(tmp_path, monkeypatch):
    record = ImageRecord(write_image(tmp_path / "a.jpg"), 96, 64, ())
    monkeypatch.setitem(writer._WRITERS, "voc", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        write_dataset([record], [], tmp_path / "output", "voc")
    assert [path.name for path in tmp_path.iterdir()] == ["a.jpg"]
