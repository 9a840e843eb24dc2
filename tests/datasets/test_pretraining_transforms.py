import numpy as np
import pytest
from mmdet.structures.bbox import HorizontalBoxes

from mmfruit.datasets import PasteFruit, RandomColor, RandomCrops
from mmfruit.datasets.transforms import paste
from mmfruit.datasets.transforms.loading import get_gt_bboxes
from mmfruit.datasets.transforms.rendering import Sprite


def make_sample(bboxes=(), size=128):
    return {
        "img": np.zeros((size, size, 3), np.uint8),
        "gt_bboxes": HorizontalBoxes(np.array(bboxes, np.float32).reshape(-1, 4)),
        "gt_bboxes_labels": np.zeros(len(bboxes), np.int64),
        "gt_ignore_flags": np.zeros(len(bboxes), bool),
    }


@pytest.mark.parametrize("seed", range(10))
def test_paste_fruit_box_encloses_visible_pixels(seed, monkeypatch):
    render_fruit = paste.render_fruit
    monkeypatch.setattr(
        paste, "render_fruit", lambda skin, light: render_fruit(skin, light)._replace(colors=skin * 0 + 255)
    )
    np.random.seed(seed)
    # Leaves take their color from the image, so they are black too.
    result = PasteFruit(1, (30, 60), max_count=1)(make_sample())
    rows, columns = np.nonzero(result["img"][..., 0] > 127)
    expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert get_gt_bboxes(result).tolist() == [pytest.approx(expected, abs=1)]


def test_paste_fruit_drops_hidden_boxes_and_ignores_covered_ones(monkeypatch):
    square = Sprite(np.zeros((40, 40, 3), np.float32), np.ones((40, 40), np.float32))
    monkeypatch.setattr(PasteFruit, "_sample_objects", lambda *_, **__: [(square, np.array([20, 20]), True)])
    hidden, covered, clear = [5, 5, 30, 30], [20, 0, 60, 40], [80, 80, 120, 120]
    result = PasteFruit(1, (40, 40))(make_sample([hidden, covered, clear]))
    assert get_gt_bboxes(result).tolist() == [covered, clear, [0, 0, 40, 40]]
    assert result["gt_ignore_flags"].tolist() == [True, False, False]


def test_paste_fruit_on_belt_drops_annotations_and_keeps_source_image():
    np.random.seed(0)
    sample = make_sample([[0, 0, 128, 128]])
    result = PasteFruit(1, (14, 30), belt_prob=1)(sample)
    assert 0 < np.ptp(get_gt_bboxes(result).reshape(-1, 2, 2), axis=1).max() < 45
    assert not sample["img"].any()


def test_random_color_rotates_hue_and_keeps_gray():
    np.random.seed(0)
    image = np.array([[[90, 90, 90], [60, 60, 180]]], np.uint8)
    gray, red = RandomColor(1, hue=60, saturation=1, white_balance=0)({"img": image})["img"][0].tolist()
    assert gray == [90, 90, 90]
    assert red[0] != red[1] and sum(red) == pytest.approx(300, abs=2)


@pytest.mark.parametrize(("box_size", "expected_size"), [(16, 32), (80, 32), (4, 12)])
def test_random_crops_scales_median_box_within_zoom(box_size, expected_size):
    np.random.seed(0)
    crop = RandomCrops(crop=96, on_fruit=1, box_size_range=(32, 32), size=128, keep_ratio=True, zoom=(0.25, 3))
    ((x0, y0, x1, y1),) = get_gt_bboxes(crop(make_sample([[40, 40, 40 + box_size, 40 + box_size]])))
    assert (x1 - x0, y1 - y0) == pytest.approx((expected_size, expected_size))


def test_paste_fruit_on_belt_casts_shadows_outside_boxes(monkeypatch):
    monkeypatch.setattr(paste, "render_belt", lambda height, width: np.full((height, width, 3), 200, np.uint8))
    np.random.seed(0)
    darkest_levels = []
    for _ in range(5):
        result = PasteFruit(1, (30, 40), max_count=1, belt_prob=1)(make_sample())
        ((left, top, right, bottom),) = get_gt_bboxes(result).astype(int)
        result["img"][max(0, top - 3) : bottom + 3, max(0, left - 3) : right + 3] = 200
        darkest_levels.append(result["img"].min())
    assert min(darkest_levels) < 170
