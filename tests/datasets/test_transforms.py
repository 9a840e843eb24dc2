from functools import partial

import cv2
import numpy as np
import pytest
from mmdet.structures.bbox import HorizontalBoxes
from mmengine.dataset import Compose
from mmfruit.configs import find_config

from helpers import write_image
from mmfruit.apis.config import read_config
from mmfruit.datasets import LoadPhoto, RandomBlurAndNoise, RandomCrops, RandomView
from mmfruit.engine.config.propagation import resolve_pipeline

pytestmark = pytest.mark.usefixtures("mmdet_scope")


def make_sample(image, gt_bbox, label=0):
    return {
        "img": image,
        "gt_bboxes": HorizontalBoxes(np.array([gt_bbox], np.float32)),
        "gt_bboxes_labels": np.array([label]),
        "gt_ignore_flags": np.zeros(1, bool),
    }


@pytest.mark.parametrize("transform_class", [RandomView, partial(RandomCrops, crop=96, on_fruit=0.5)])
def test_geometric_transform_keeps_boxes_aligned_with_image(transform_class):
    np.random.seed(0)
    image = np.zeros((120, 200, 3), np.uint8)
    image[20:60, 30:100] = 255
    transform = transform_class(
        size=100, zoom=(0.6, 2), stretch=1.3, flip_horizontal=0.5, flip_vertical=0.5, quarter_turns=True
    )
    box_count = 0
    for _ in range(60):
        results = transform(make_sample(image, [30, 20, 100, 60]))
        object_mask = (results["img"][..., 0] > 150).astype(np.uint8)
        x, y, width, height = cv2.boundingRect(object_mask)
        for box in results["gt_bboxes"].numpy():
            assert box == pytest.approx([x, y, x + width, y + height], abs=1)
            box_count += 1
    assert box_count > 40


@pytest.mark.parametrize("name", ["efficientdet-d0", "fruitnet", "mobilenetv3-ssd", "mobilenetv3-rfb-sam-ssd-paper"])
@pytest.mark.parametrize("bgr", [(90, 230, 200), (40, 150, 255), (215, 240, 235), (40, 30, 200)])
def test_train_pipeline_preserves_hue_and_saturation(name, bgr):
    def load_sample():
        return make_sample(np.full((64, 64, 3), bgr, np.uint8), [16, 16, 48, 48]) | {"load_random_sample": load_sample}

    np.random.seed(0)
    pipeline = resolve_pipeline(read_config(find_config(name)).train_pipeline, 64, crop_size=64)
    augment = Compose(pipeline[1:-1])  # Without loading and packing.
    samples = [augment(load_sample()) for _ in range(60)]
    colors = np.array(
        [sample["img"][y, x] for sample in samples for x, y in sample["gt_bboxes"].centers.int().tolist()]
    )
    channel_ratios = colors / colors.max(1, keepdims=True)
    assert np.abs(channel_ratios - np.divide(bgr, max(bgr))).max() < 0.01
    assert len(np.unique(colors, axis=0)) > 10


def test_loader_caches_reduced_images_up_to_cache_limit(tmp_path):
    image_paths = [write_image(tmp_path / name, (800, 400)) for name in ("a.jpg", "b.png", "c.jpg")]
    loader = LoadPhoto(size=50, cache_mb=0.035)
    loader.preload(image_paths)
    assert [decoded.image.shape for decoded in loader.cache.values()] == [(50, 100, 3)] * 2
    # The cached images must not be read again.
    for image_path in image_paths[:2]:
        image_path.unlink()
    for image_path in image_paths:
        results = loader(make_sample(None, [80, 40, 160, 80]) | {"img_path": str(image_path)})
        assert results["gt_bboxes"].numpy().tolist() == [[10, 5, 20, 10]]
        assert results["ori_shape"] == (400, 800)


def test_random_crops_contain_whole_object_at_inference_scale():
    np.random.seed(0)
    transform = RandomCrops(crop=64, on_fruit=1, size=320, keep_ratio=True)
    for _ in range(30):
        results = transform(make_sample(np.zeros((480, 640, 3), np.uint8), [600, 10, 640, 40]))
        ((x0, y0, x1, y1),) = results["gt_bboxes"].numpy()
        assert (x1 - x0, y1 - y0) == pytest.approx((20, 15), abs=1e-3)
        assert results["img"].shape == (64, 64, 3)
        assert results["img"][1:-1, 1:-1].max() == 0


def test_mosaic_combines_four_images_and_keeps_aspect_ratio_and_boxes():
    def make_red_square_sample(label):
        image = np.zeros((60, 120, 3), np.uint8)
        image[20:40, 50:70, 2] = 255
        return make_sample(image, [50, 20, 70, 40], label)

    np.random.seed(0)
    transform = RandomView(128, keep_ratio=True, zoom=(0.5, 0.8), flip_horizontal=0.5, mosaic=1)
    box_counts = []
    for _ in range(30):
        results = transform(make_red_square_sample(0) | {"load_random_sample": partial(make_red_square_sample, 1)})
        boxes = results["gt_bboxes"].numpy()
        box_mask = np.zeros((128, 128), bool)
        for x0, y0, x1, y1 in boxes.round().astype(int):
            box_mask[y0:y1, x0:x1] = True
        red_mask = (results["img"][..., 2] > 140) & (results["img"][..., 0] < 52)
        assert (red_mask ^ box_mask).sum() <= 0.2 * red_mask.sum() + 25

        unclipped_boxes = boxes[(boxes > 0).all(1) & (boxes < 128).all(1)]
        widths, heights = (unclipped_boxes[:, 2:] - unclipped_boxes[:, :2]).T
        assert widths == pytest.approx(heights, abs=1e-3)
        assert (results["gt_bboxes_labels"] == 0).sum() <= 1
        box_counts.append(len(boxes))
    assert max(box_counts) == 4


def test_blur_and_noise_preserve_mean_color():
    np.random.seed(0)
    bgr = (40, 90, 200)
    image = RandomBlurAndNoise(blur=1.5, noise=10, chance=1)({"img": np.full((64, 64, 3), bgr, np.uint8)})["img"]
    assert image.mean((0, 1)) == pytest.approx(bgr, abs=0.5)
    assert image.std((0, 1)).min() > 0
