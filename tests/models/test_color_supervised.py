import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

from helpers import build_model
from mmfruit.models.detectors.color_supervised import compute_color_histograms, sample_box_pixels

pytestmark = pytest.mark.usefixtures("mmdet_scope")

RED, GREEN, BLACK = 0, 3, 7


def make_sample(bboxes):
    bboxes = torch.tensor(bboxes, dtype=torch.float32).reshape(-1, 4)
    sample = DetDataSample(metainfo={"img_shape": (64, 64)})
    sample.gt_instances = InstanceData(bboxes=bboxes, labels=torch.zeros(len(bboxes), dtype=torch.long))
    return sample


def build_detector():
    torch.manual_seed(0)
    return build_model("fruitnet", input_size=64, **{"model.type": "ColorSupervisedDetector"})[0]


@pytest.mark.parametrize(
    ("rgb", "expected_bin"),
    [((210, 30, 30), RED), ((120, 20, 20), RED), ((90, 160, 40), GREEN), ((50, 80, 25), GREEN), ((0, 0, 0), BLACK)],
)
def test_color_histogram_peaks_at_hue_in_light_and_shade(rgb, expected_bin):
    histogram = compute_color_histograms(torch.tensor([[rgb]], dtype=torch.float32))[0]
    assert histogram.argmax() == expected_bin
    assert histogram.sum() == pytest.approx(1)


def test_sample_box_pixels_reads_each_box_from_its_image():
    images = torch.zeros(2, 3, 32, 64)
    images[1, :, 8:32, 40:64] = torch.tensor([1.0, 2, 3])[:, None, None]
    bboxes = torch.tensor([[40.0, 8, 64, 32]] * 2)
    outside, inside = sample_box_pixels(images, bboxes, torch.tensor([0, 1]))
    assert outside.unique(dim=0).tolist() == [[0, 0, 0]]
    assert inside.unique(dim=0).tolist() == [[1, 2, 3]]


def test_color_loss_trains_head_features_to_histogram():
    detector = build_detector().train()
    images_bgr = [
        torch.tensor(bgr, dtype=torch.uint8)[:, None, None].repeat(1, 64, 64) for bgr in ((35, 40, 200), (50, 150, 100))
    ]
    batch = detector.data_preprocessor(
        {"inputs": images_bgr, "data_samples": [make_sample([16, 16, 48, 48])] * 2}, True
    )
    optimizer = torch.optim.Adam(detector.bbox_head.parameters(), 0.05)
    for _ in range(20):
        optimizer.zero_grad()
        detector(**batch, mode="loss")["loss_color"].backward()
        optimizer.step()
    finest_feat = detector.bbox_head.run_towers(detector.extract_feat(batch["inputs"]))[0]
    assert finest_feat[:, :8, 4, 4].argmax(1).tolist() == [RED, GREEN]


def test_color_loss_is_zero_without_boxes():
    losses = build_detector().train()(torch.randn(2, 3, 64, 64), [make_sample([])] * 2, mode="loss")
    assert losses["loss_color"] == 0
