from collections import Counter

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from image_duplicates import TRANSFORMS, draw_independent_belt_frame, save_dataset
from mmfruit.data.groups import find_components, find_links, read_thumbnails
from mmfruit.data.splits import split_for_training
from mmfruit.data.synthetic import draw_synthetic_image


def find_group_ids(data_root, images):
    dataset, thumbnails = read_thumbnails(save_dataset(data_root, images))
    return find_components(len(images), find_links(dataset.records, thumbnails))


@pytest.fixture(scope="module")
def source_images():
    rng = np.random.default_rng(0)
    return [Image.fromarray(draw_synthetic_image(rng)[0]) for _ in range(12)]


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_duplicate_is_grouped_with_its_source_only(tmp_path, source_images, transform):
    rng = np.random.default_rng(0)
    group_ids = find_group_ids(tmp_path, [*source_images, *(transform(image, rng) for image in source_images)])
    assert group_ids == list(range(12)) * 2


def draw_foliage(rng):
    """Leaves with bright sky between them, which clips when the image is brightened."""
    shades = Image.fromarray(rng.integers(0, 255, (24, 24), np.uint8)).resize((128, 128), Image.Resampling.BICUBIC)
    sky_density = np.asarray(Image.fromarray(rng.random((5, 5), np.float32)).resize((128, 128)))
    image = np.asarray(shades)[..., None] * np.array([0.5, 0.75, 0.3])
    image[rng.random((128, 128)) < 0.6 * sky_density**3] = 250
    return Image.fromarray(image.astype(np.uint8))


def test_brightened_duplicates_with_clipped_highlights_are_grouped(tmp_path):
    rng = np.random.default_rng(0)
    sources = [draw_foliage(rng) for _ in range(100)]
    duplicates = [ImageEnhance.Brightness(image).enhance(1.6) for image in sources]
    group_ids = find_group_ids(tmp_path, sources + duplicates)
    assert group_ids[:100] == list(range(100))
    assert np.mean(np.not_equal(group_ids[:100], group_ids[100:])) <= 0.01


@pytest.mark.parametrize(
    ("frame_options", "max_gain"),
    [
        ({"num_objects": 1}, 1),
        ({"num_objects": 5, "radius": 0.03}, 1),
        ({"num_objects": 5, "radius": 0.03}, 1.3),
        ({"num_objects": 1, "radius": 0.2, "centered": True}, 1),
    ],
)
def test_belt_frames_with_different_objects_are_not_grouped(tmp_path, frame_options, max_gain):
    rng = np.random.default_rng(0)
    empty_frame, _ = draw_independent_belt_frame(rng, 0)
    frames = [draw_independent_belt_frame(rng, **frame_options)[0] for _ in range(150)]
    frames = [ImageEnhance.Brightness(frame).enhance(rng.uniform(1, max_gain)) for frame in frames]
    assert max(Counter(find_group_ids(tmp_path, [empty_frame, *frames])).values()) <= 4


def test_frames_of_panning_camera_are_grouped(tmp_path):
    rng = np.random.default_rng(0)
    panoramas = [Image.fromarray(rng.integers(0, 255, (9, 16, 3), np.uint8)).resize((480, 270)) for _ in range(3)]
    frames = [panorama.crop((left, 0, left + 320, 240)) for panorama in panoramas for left in range(0, 80, 16)]
    assert find_group_ids(tmp_path, frames) == [0] * 5 + [5] * 5 + [10] * 5


def test_many_frames_of_static_scene_are_grouped(tmp_path, source_images):
    rng = np.random.default_rng(0)
    noisy_frames = [TRANSFORMS["noisy"](source_images[0], rng) for _ in range(20)]
    assert set(find_group_ids(tmp_path, [source_images[0]] * 20 + noisy_frames)) == {0}


@pytest.mark.slow
@pytest.mark.parametrize("directory", ["strawberry", "pretraining/apple-young", "pretraining/cherry-young"])
def test_duplicates_of_real_images_get_split_of_their_source(shared_directory, tmp_path, directory):
    rng = np.random.default_rng(0)
    sources = [Image.open(path) for path in sorted((shared_directory / "data" / directory).rglob("*.jpg"))[:200]]
    transforms = list(TRANSFORMS.values())
    duplicates = [transform(image, rng) for image in sources for transform in rng.choice(transforms, 5, False)]
    splits = [record.split for record in split_for_training(save_dataset(tmp_path, sources + duplicates)).records]
    assert np.mean(np.repeat(splits[:200], 5) != splits[200:]) <= 0.01
    assert [splits.count(name) / 1200 for name in ("train", "val", "test")] == pytest.approx([0.8, 0.1, 0.1], abs=0.03)
