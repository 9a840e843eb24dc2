from collections import Counter
from dataclasses import replace
from itertools import combinations, groupby

import numpy as np
import pytest
from PIL import ExifTags, Image

from image_duplicates import BELT_WIDTH, draw_belt, draw_independent_belt_frame, sample_belt_object, save_dataset
from mmfruit.data.image_hashes import compute_content_hash
from mmfruit.data.splits import merge_split_history, split_for_testing, split_for_training
from mmfruit.data.synthetic import draw_synthetic_image
from mmfruit.structures.annotations import SPLITS, Box


def shift_box(box, offset):
    return box._replace(x0=box.x0 + offset, x1=box.x1 + offset)


def record_belt(num_frames, speed, spacing=60, label_noise=0.0, seed=0):
    """Return the frames of a belt moving `speed` px per frame, their boxes, and the IDs of the objects in each."""
    rng = np.random.default_rng(seed)
    x_positions = np.arange(-speed * num_frames, BELT_WIDTH, spacing) if speed else np.arange(30, 300, spacing)
    centers = [np.array([x + rng.uniform(-10, 10), rng.uniform(60, 180)]) for x in x_positions]
    objects = [sample_belt_object(rng, center, 0.05) for center in centers]
    frames = []
    boxes_by_frame = []
    object_ids = []
    for frame in range(num_frames):
        moved = [(shift_box(box, speed * frame), color) for box, color in objects]
        visible = {index: item for index, item in enumerate(moved) if item[0].x1 > 0 and item[0].x0 < BELT_WIDTH}
        frames.append(draw_belt(visible.values()))
        object_ids.append(set(visible))
        # Objects that are cut off have no box, and with `label_noise` some others lack one too.
        boxes = [box for box, _ in visible.values() if box.x0 >= 0 and box.x1 <= BELT_WIDTH]
        boxes = [box for box in boxes if rng.random() >= 0.1 * label_noise]
        boxes_by_frame.append([Box(box.label, *box[1:5] + rng.normal(0, label_noise, 4)) for box in boxes])
    return frames, boxes_by_frame, object_ids


def get_splits(dataset):
    return [record.split for record in dataset.records]


def assert_splits_have_no_common_object(splits, object_ids):
    ids_by_split = {name: set() for name in SPLITS}
    for split, ids in zip(splits, object_ids, strict=True):
        if split:
            ids_by_split[split] |= ids
    for first, second in combinations(ids_by_split.values(), 2):
        assert first.isdisjoint(second)


def list_blocks(splits):
    return [split for split, _ in groupby(splits)]


@pytest.mark.parametrize(
    "belt_options",
    [
        {"speed": 10},
        {"speed": 10, "label_noise": 1},
        {"speed": 45, "label_noise": 1},
        {"speed": 110},
        {"speed": 20, "spacing": 400},
    ],
    ids=str,
)
def test_sequence_is_split_into_blocks_without_common_objects(tmp_path, belt_options):
    frames, boxes, object_ids = record_belt(150, **belt_options)
    splits = get_splits(split_for_training(save_dataset(tmp_path, frames, boxes)))
    assert_splits_have_no_common_object(splits, object_ids)
    assert set(splits) >= set(SPLITS)
    # Each of two gaps is about as long as an object takes to cross.
    assert splits.count(None) <= 2 * 1.4 * BELT_WIDTH / belt_options["speed"] + 8


@pytest.mark.parametrize("ordered_by", ["prefixed name", "capture time", "similarity"])
def test_sequence_is_detected_without_plain_numbered_names(tmp_path, ordered_by):
    frames, boxes, object_ids = record_belt(150, speed=10)
    rng = np.random.default_rng(0)
    names = [f"{rng.bytes(4).hex()}.jpg" for _ in frames]
    save_options = [{"exif": Image.Exif()} for _ in frames]
    for index, options in enumerate(save_options):
        if ordered_by == "prefixed name":
            names[index] = names[index].replace(".", f"-frame_{index}.")
        elif ordered_by == "capture time":
            names[index] = f"{index * 67 % 150}.jpg"
            exif_tags = options["exif"].get_ifd(ExifTags.IFD.Exif)
            exif_tags[ExifTags.Base.DateTimeOriginal] = f"2026:05:01 10:{index // 60:02}:{index % 60:02}"
    dataset = save_dataset(tmp_path, frames, boxes, names, save_options)
    order = np.argsort(names)
    shuffled = split_for_training(replace(dataset, records=tuple(dataset.records[index] for index in order)))
    assert_splits_have_no_common_object(get_splits(shuffled), [object_ids[index] for index in order])
    assert set(get_splits(shuffled)) >= set(SPLITS)


def test_sequence_shorter_than_its_gaps_stays_in_train(tmp_path):
    frames, boxes, _ = record_belt(40, speed=8)
    dataset = split_for_training(save_dataset(tmp_path, frames, boxes))
    assert set(get_splits(dataset)) == {"train"}
    assert any("sequence of 40 frames" in issue.message for issue in dataset.issues)


def test_stationary_objects_stay_in_one_split(tmp_path):
    frames, boxes, _ = record_belt(30, speed=0)
    rng = np.random.default_rng(0)
    for frame in frames:
        left, top = rng.integers(0, 200, 2).tolist()
        frame.paste((20, 20, 20), (left, top, left + 30, top + 30))
    assert set(get_splits(split_for_training(save_dataset(tmp_path, frames, boxes)))) == {"train"}


def test_recording_with_unmatchable_boxes_stays_in_one_split(tmp_path):
    frames, _, _ = record_belt(40, speed=16)
    assert set(get_splits(split_for_training(save_dataset(tmp_path, frames)))) == {"train"}


def test_short_clips_are_assigned_whole(tmp_path):
    clips = [record_belt(12, speed=30, seed=seed) for seed in range(10)]
    names = [f"clip{clip}_{frame}.jpg" for clip in "abcdefghij" for frame in range(12)]
    frames = [frame for clip_frames, _, _ in clips for frame in clip_frames]
    boxes = [frame_boxes for _, clip_boxes, _ in clips for frame_boxes in clip_boxes]
    splits = get_splits(split_for_training(save_dataset(tmp_path, frames, boxes, names)))
    assert splits == np.repeat(splits[::12], 12).tolist()
    assert Counter(splits[::12]) == {"train": 8, "val": 1, "test": 1}


def draw_tray(rng):
    centers = [np.array([x, y]) + rng.normal(0, 1, 2) for x in (60, 130, 200, 270) for y in (80, 160)]
    objects = [sample_belt_object(rng, center, 0.07) for center in centers]
    return draw_belt(objects), [box._replace(label="ripe") for box, _ in objects]


INDEPENDENT_FRAMES = {
    "one object": lambda rng: draw_independent_belt_frame(rng, 1),
    "five objects": lambda rng: draw_independent_belt_frame(rng, 5),
    "centered": lambda rng: draw_independent_belt_frame(rng, 1, radius=0.2, centered=True),
    "tray": draw_tray,
}


@pytest.mark.parametrize("draw_frame", INDEPENDENT_FRAMES.values(), ids=INDEPENDENT_FRAMES)
def test_numbered_independent_frames_get_stratified_split(tmp_path, draw_frame):
    rng = np.random.default_rng(0)
    frames, boxes = zip(*(draw_frame(rng) for _ in range(100)), strict=True)
    dataset = split_for_training(save_dataset(tmp_path, frames, boxes))
    assert Counter(get_splits(dataset)) == pytest.approx({"train": 80, "val": 10, "test": 10}, abs=1)
    assert len({record.group for record in dataset.records}) >= 85


def test_unrelated_images_with_steadily_shifted_boxes_are_no_sequence(tmp_path):
    rng = np.random.default_rng(0)
    images = [Image.fromarray(rng.integers(0, 255, (64, 96, 3), np.uint8)) for _ in range(30)]
    boxes = [[Box("ripe", 2 * index, 10, 2 * index + 20, 30)] for index in range(30)]
    dataset = split_for_training(save_dataset(tmp_path, images, boxes))
    assert Counter(get_splits(dataset)) == {"train": 24, "val": 3, "test": 3}


def test_sequence_numbered_among_unrelated_images_is_split_separately(tmp_path):
    frames, boxes, object_ids = record_belt(60, speed=45)
    rng = np.random.default_rng(0)
    images, other_boxes = zip(*(draw_synthetic_image(rng, 96, 72) for _ in range(60)), strict=True)
    dataset = save_dataset(tmp_path, [*frames, *map(Image.fromarray, images)], [*boxes, *other_boxes])
    splits = get_splits(split_for_training(dataset))
    assert_splits_have_no_common_object(splits[:60], object_ids)
    assert list_blocks(splits[:60]) == ["train", None, "val", None, "test"]
    assert Counter(splits[60:]) == pytest.approx({"train": 48, "val": 6, "test": 6}, abs=2)


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """200 frames as a dataset, and the IDs of the objects in each."""
    frames, boxes, object_ids = record_belt(200, speed=20)
    return save_dataset(tmp_path_factory.mktemp("recording"), frames, boxes), object_ids


def select_frames(dataset, selection):
    return replace(dataset, records=dataset.records[selection])


def test_gap_frames_stay_unused_when_resuming_and_testing(recording):
    dataset, _ = recording
    trained = split_for_training(dataset)
    history = merge_split_history(trained, {})
    assert list_blocks(get_splits(trained)) == ["train", None, "val", None, "test"]
    assert set(history.values()) == set(SPLITS)
    assert get_splits(split_for_training(dataset, history)) == get_splits(trained)
    tested = split_for_testing(dataset, history)
    assert get_splits(tested) == get_splits(trained)
    assert not any(record.leaked for record in (*trained.records, *tested.records))
    # Too sparse to be detected as a sequence.
    sparse = slice(None, None, 17)
    assert get_splits(split_for_testing(select_frames(dataset, sparse), history)) == get_splits(trained)[sparse]


@pytest.mark.parametrize("split_dataset", [split_for_training, split_for_testing])
def test_frames_added_later_keep_gap(recording, split_dataset):
    dataset, object_ids = recording
    history = merge_split_history(split_for_training(select_frames(dataset, slice(50, 150))), {})
    splits = get_splits(split_dataset(dataset, history))
    assert_splits_have_no_common_object(splits, object_ids)
    assert splits[0] and splits[-1]


def test_interleaved_split_of_earlier_release_resumes_and_is_flagged(recording):
    dataset, _ = recording
    expected = (["train"] * 8 + ["val", "test"]) * 20
    history = dict(zip(map(compute_content_hash, dataset.records), expected, strict=True))
    assert get_splits(split_for_training(dataset, history)) == expected
    tested = split_for_testing(dataset, history)
    assert get_splits(tested) == expected
    assert all(record.leaked for record in tested.filter_split("test"))


def test_declared_split_of_sequence_is_kept(recording):
    dataset, _ = recording
    expected = ["train", "train", "val", "test"] * 50
    records = [replace(record, split=split) for record, split in zip(dataset.records, expected, strict=True)]
    assert get_splits(split_for_training(replace(dataset, records=tuple(records)))) == expected
