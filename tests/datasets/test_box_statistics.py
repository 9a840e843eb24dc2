from pathlib import Path

import pytest

from mmfruit.datasets.box_statistics import allocate_crops, count_crops_per_image, fit_crop_size, fit_input_size
from mmfruit.structures.annotations import Box, ImageRecord


def make_record(box_sizes, image_size=(640, 480)):
    return ImageRecord(Path("a.jpg"), *image_size, tuple(Box("ripe", 0, 0, *size) for size in box_sizes))


@pytest.mark.parametrize(
    ("image_size", "box_size", "expected_input_size", "expected_crop_size", "expected_crop_count"),
    [
        pytest.param((4032, 3024), 60, 1600, 192, 52, id="small boxes in 12 MP"),
        pytest.param((4032, 3024), 2400, 256, 224, 1, id="close-up"),
        pytest.param((640, 480), 12, 640, 192, 8, id="no upscaling"),
        pytest.param((96, 96), 40, 96, 96, 1, id="thumbnail"),
    ],
)
def test_input_size_and_crops_depend_on_box_size(
    image_size, box_size, expected_input_size, expected_crop_size, expected_crop_count
):
    records = [make_record([(box_size, box_size)], image_size), make_record([], image_size)]
    assert fit_input_size(records) == expected_input_size
    assert fit_crop_size(records, expected_input_size) == expected_crop_size
    assert count_crops_per_image(records, expected_input_size, expected_crop_size) == expected_crop_count


@pytest.mark.parametrize(
    ("image_size", "box_size", "expected_input_size"),
    [((640, 480), 12, 896), ((640, 480), 48, 448), ((640, 480), 300, 256), ((4032, 3024), 30, 1920)],
)
def test_input_scale_enlarges_input_only_for_small_boxes(image_size, box_size, expected_input_size):
    assert fit_input_size([make_record([(box_size, box_size)], image_size)], input_scale=1.4) == expected_input_size


def test_fit_crop_size_contains_large_boxes_among_small_ones():
    records = [make_record([(20, 20), (256, 200)] * 5)]
    assert fit_input_size(records) == 640
    assert fit_crop_size(records, 640) == 384


def test_allocate_crops_favors_crowded_image_and_keeps_background_image():
    records = [make_record([(20, 20)] * num_boxes) for num_boxes in (0, 1, 27)]
    assert allocate_crops(records, mean_crop_count=4) == [1, 1, 10]
    assert allocate_crops(records, mean_crop_count=1) == [1, 1, 3]
