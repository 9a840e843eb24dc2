from collections import Counter
from dataclasses import replace
from hashlib import sha256

import numpy as np
import pytest
from PIL import ExifTags, Image

from helpers import write_image
from image_duplicates import draw_independent_belt_frame, save_dataset
from mmfruit.data.dataset import AnnotatedDataset
from mmfruit.data.image_hashes import compute_content_hash
from mmfruit.data.splits import find_known_splits, merge_split_history, split_for_testing, split_for_training
from mmfruit.data.synthetic import draw_synthetic_image
from mmfruit.structures.annotations import Box, ImageRecord


def write_dataset(data_root, names, splits=None):
    records = [
        ImageRecord(write_image(data_root / name, (8, 8), seed=seed), 8, 8, (), split)
        for seed, (name, split) in enumerate(zip(names, splits or [None] * len(names), strict=True))
    ]
    return AnnotatedDataset(data_root, (), tuple(records))


def make_numbered_names(count):
    return [f"{number}.png" for number in range(count)]


def get_splits(dataset):
    return [record.split for record in dataset.records]


@pytest.mark.parametrize(
    ("declared_splits", "expected_counts"),
    [
        ([None] * 50, {"train": 40, "val": 5, "test": 5}),
        (["train"] * 40 + ["test"] * 3, {"train": 36, "val": 4, "test": 3}),
        (["train"] * 40 + ["val"] * 3, {"train": 40, "val": 3}),
        (["test"] * 3, {"test": 3}),
        ([None] * 5, {"train": 5}),
    ],
)
def test_training_split_creates_missing_splits(tmp_path, declared_splits, expected_counts):
    names = make_numbered_names(len(declared_splits))
    dataset = split_for_training(write_dataset(tmp_path, names, declared_splits), {})
    assert Counter(get_splits(dataset)) == expected_counts
    assert any("fair test" in issue.message for issue in dataset.issues) == ("val" not in expected_counts)


def test_training_split_puts_rare_class_in_every_split(tmp_path):
    dataset = write_dataset(tmp_path, make_numbered_names(100))
    labels = ["rotten"] * 10 + ["ripe"] * 90
    records = [
        replace(record, boxes=(Box(label, 0, 0, 4, 4),)) for record, label in zip(dataset.records, labels, strict=True)
    ]
    splits = get_splits(split_for_training(replace(dataset, records=records, classes=("ripe", "rotten"))))
    assert Counter(splits[:10]) == {"train": 8, "val": 1, "test": 1}
    assert Counter(splits) == {"train": 80, "val": 10, "test": 10}


def test_training_split_keeps_roboflow_copies_together(tmp_path):
    names = [f"{number}_jpg.rf.{suffix}.png" for number in range(20) for suffix in "abc"]
    splits = get_splits(split_for_training(write_dataset(tmp_path, names)))
    assert splits[::3] == splits[1::3] == splits[2::3]
    assert len(set(splits)) == 3


def test_history_survives_renaming_and_adding_images(tmp_path):
    original = split_for_training(write_dataset(tmp_path / "original", make_numbered_names(30)))
    history = merge_split_history(original, {})
    extended = write_dataset(tmp_path / "extended", [f"renamed-{name}" for name in make_numbered_names(50)])
    assert get_splits(split_for_testing(extended, history)) == get_splits(original) + ["test"] * 20
    assert get_splits(split_for_training(extended, history))[:30] == get_splits(original)


def test_history_flags_used_images_in_another_test_split(tmp_path):
    first = write_dataset(tmp_path / "first", make_numbered_names(3), ["train", "val", "test"])
    second = write_dataset(tmp_path / "second", make_numbered_names(4), ["test"] * 4)
    history = merge_split_history(first, {})
    assert [record.leaked for record in split_for_testing(second, history).records] == [True, True, False, False]
    assert find_known_splits(second.records, merge_split_history(second, history)) == ["train", "val", "test", "test"]


def test_history_of_byte_hashes_restores_split(tmp_path):
    """Release 0.3.0 stored only these hashes."""
    dataset = write_dataset(tmp_path, make_numbered_names(30))
    expected = ["test", "val", "train"] * 10
    hashes = [sha256(record.path.read_bytes()).hexdigest()[:16] for record in dataset.records]
    history = dict(zip(hashes, expected, strict=True))
    resumed = split_for_training(dataset, history)
    assert get_splits(resumed) == get_splits(split_for_testing(dataset, history)) == expected
    assert history.items() <= merge_split_history(resumed, history).items()


@pytest.fixture(scope="module")
def trained_split(tmp_path_factory):
    """A dataset with created splits, its history, and images that are not in it."""
    rng = np.random.default_rng(0)
    images = [Image.fromarray(draw_synthetic_image(rng)[0]) for _ in range(40)]
    dataset = split_for_training(save_dataset(tmp_path_factory.mktemp("trained"), images[:20]))
    return dataset, merge_split_history(dataset, {}), images[20:]


def insert_jpeg_segment(source_path, output_path, marker, payload):
    content = source_path.read_bytes()
    output_path.write_bytes(content[:2] + marker + (len(payload) + 2).to_bytes(2) + payload + content[2:])


def add_comment(source_path, output_path):
    insert_jpeg_segment(source_path, output_path, b"\xff\xfe", b"edited")


def add_exif_orientation(source_path, output_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    insert_jpeg_segment(source_path, output_path, b"\xff\xe1", exif.tobytes())


EDITS = {
    "comment": add_comment,
    "exif": add_exif_orientation,
    "png": lambda source_path, output_path: Image.open(source_path).save(output_path, "PNG"),
    "re-encoded": lambda source_path, output_path: Image.open(source_path).save(output_path, quality=70),
    "resized": lambda source_path, output_path: Image.open(source_path).resize((200, 150)).save(output_path),
}


def edit_images(dataset, output_directory, edit):
    records = [replace(record, path=output_directory / record.path.name, split=None) for record in dataset.records]
    for source, record in zip(dataset.records, records, strict=True):
        edit(source.path, record.path)
    return replace(dataset, root=output_directory, records=tuple(records))


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_history_recognizes_edited_images(tmp_path, trained_split, edit):
    dataset, history, _ = trained_split
    edited = edit_images(dataset, tmp_path, edit)
    assert history.keys().isdisjoint(map(compute_content_hash, edited.records))
    assert get_splits(split_for_testing(edited, history)) == get_splits(dataset)
    assert get_splits(split_for_training(edited, history)) == get_splits(dataset)

    declared_test = replace(edited, records=tuple(replace(record, split="test") for record in edited.records))
    expected_leaks = [split != "test" for split in get_splits(dataset)]
    assert [record.leaked for record in split_for_testing(declared_test, history).records] == expected_leaks
    fine_tuned_history = merge_split_history(declared_test, history)
    assert find_known_splits(edited.records, fine_tuned_history) == get_splits(dataset)


def test_history_does_not_match_new_images(tmp_path, trained_split):
    _, history, new_images = trained_split
    assert set(find_known_splits(save_dataset(tmp_path, new_images).records, history)) == {None}


@pytest.mark.parametrize("frame_options", [{"radius": 0.015}, {"radius": 0.05}, {"radius": 0.2, "centered": True}])
def test_history_tells_similar_belt_frames_apart(tmp_path, frame_options):
    rng = np.random.default_rng(0)
    frames = [draw_independent_belt_frame(rng, 1, **frame_options)[0] for _ in range(100)]
    dataset = save_dataset(tmp_path / "old", frames[:50])
    dataset = replace(dataset, records=tuple(replace(record, split="train") for record in dataset.records))
    history = merge_split_history(dataset, {})
    assert set(find_known_splits(save_dataset(tmp_path / "new", frames[50:]).records, history)) == {None}
    assert set(find_known_splits(edit_images(dataset, tmp_path, EDITS["png"]).records, history)) == {"train"}


def test_history_holds_only_fixed_length_hashes_and_split_names(trained_split):
    _, history, _ = trained_split
    assert set(history.values()) == {"train", "val", "test"}
    assert {len(bytes.fromhex(key.rpartition(":")[2])) for key in history} == {8}
