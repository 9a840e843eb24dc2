from pathlib import Path

import pytest

from helpers import build_voc_xml, write_image
from mmfruit.data.merging import load_sources
from mmfruit.errors import InputError
from mmfruit.structures.annotations import Box


def write_dataset(directory, labels, seed=0, splits=("train", "val")):
    for index, split in enumerate(splits):
        image_path = write_image(Path(directory, split, f"{index}.jpg"), seed=seed + index)
        boxes = [Box(label, 10 + offset, 10, 50 + offset, 30) for offset, label in enumerate(labels)]
        image_path.with_suffix(".xml").write_text(build_voc_xml(boxes, filename=image_path.name))


def test_load_sources_matches_classes_by_name_and_splits_each_source():
    write_dataset("root/a", ["ripe", "unripe"])
    write_dataset("root/b", ["rotten", "unripe"], seed=10, splits=["all"] * 10)
    dataset = load_sources("root", [{"directory": "a"}, {"directory": "b"}])
    assert dataset.classes == ("ripe", "unripe", "rotten")
    assert dataset.count_boxes_by_class() == {"ripe": 2, "unripe": 12, "rotten": 10}
    assert [len(dataset.filter_split(split)) for split in ("train", "val", "test")] == [9, 2, 1]


def test_load_sources_applies_weight_and_box_scale():
    write_dataset("root/a", ["apple"])
    record = load_sources("root", [{"directory": "a", "weight": 2, "box_scale": 0.5}], ["fruit"]).records[0]
    assert (record.weight, record.boxes) == (2, (Box("fruit", 20, 15, 40, 25),))


def test_fruit_class_does_not_absorb_classes_beside_it():
    write_dataset("a", ["fruit", "flower"])
    assert load_sources("a", None, ["fruit"]).count_boxes_by_class() == {"fruit": 2, "flower": 2}


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        ([{"directory": "a"}, {"directory": "a/train"}], "overlaps"),
        ([{"directory": "a", "wieght": 2}], "sources.0"),
        ([{"directory": "a", "weight": 0}], "sources.0.weight"),
        ([{"directory": "missing"}], "missing"),
    ],
)
def test_load_sources_rejects_invalid_source(sources, expected):
    write_dataset("root/a", ["apple"])
    with pytest.raises(InputError, match=expected):
        load_sources("root", sources)
