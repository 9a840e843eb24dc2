"""The papers' networks on crops, at a fitted scale."""

from pathlib import Path

import pytest
import torch

from helpers import build_model, make_runner
from mmfruit.cli import main
from mmfruit.data.synthetic import write_synthetic_dataset
from mmfruit.errors import InputError
from mmfruit.models import FruitSSDNeck

pytestmark = pytest.mark.usefixtures("mmdet_scope")


@pytest.mark.parametrize(
    ("name", "expected_centers"),
    [
        ("mobilenetv3-ssd", [8, 16, 32, 64, 128, 256]),
        ("rc-ssd", [4, 8, 16, 32, 96, 160]),
        ("vgg16-ssd", [4, 8, 16, 32, 96, 160]),
    ],
)
def test_ssd_with_keep_ratio_has_same_priors_on_crop_and_whole_image(name, expected_centers):
    with torch.device("meta"):
        model, _ = build_model(name, keep_ratio=True, input_size=640)
    generator = model.bbox_head.prior_generator
    generator = type(generator)(640, generator.configured_strides, [[2]] * 6, offsets=generator.offsets)
    crop_priors = generator.grid_priors([(1, 1)] * 6, device="cpu")
    image_priors = generator.grid_priors([(2, 5)] * 6, device="cpu")
    assert [priors[0].mean().item() for priors in crop_priors] == pytest.approx(expected_centers, abs=1e-3)
    assert all(torch.equal(crop, image[: len(crop)]) for crop, image in zip(crop_priors, image_priors, strict=True))


@torch.no_grad()
def test_ssd_neck_pads_only_maps_that_are_too_small():
    arguments = {"out_channels": (4, 4, 4), "level_strides": (1, 1), "level_paddings": (0, 0)}
    neck = FruitSSDNeck(**arguments)
    padding_neck = FruitSSDNeck(**arguments, pad_small_maps=True)
    padding_neck.load_state_dict(neck.state_dict())
    feat = torch.randn(1, 4, 5, 6)
    assert all(map(torch.equal, neck([feat]), padding_neck([feat]), strict=True))
    assert [level.shape[2:] for level in padding_neck([feat[:, :, :2]])] == [(2, 6), (1, 4), (1, 2)]


def test_ssd_rejects_crops_without_keep_ratio(synthetic_dataset):
    with pytest.raises(InputError, match="keep_ratio: expected True for an SSD that trains on crops"):
        make_runner(synthetic_dataset, "run", "mobilenetv3-ssd", keep_ratio=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mobilenetv3-ssd", "rc-ssd", "yolov5s-bqc"])
def test_default_recipe_trains_on_crops_and_exports(name):
    write_synthetic_dataset(Path("data"), train=4, val=2, test=1)
    options = {"input_size": 128, "crop_size": 64, "train_cfg__max_epochs": 2, "train_dataloader__batch_size": 4}
    runner = make_runner("data", "run", name, **options)
    runner.train()
    assert runner.train_dataloader.dataset[0]["inputs"].shape == (3, 64, 64)
    assert runner.detector.state_dict().keys() == build_model(name)[0].state_dict().keys()
    # The export is verified on a landscape and a portrait image.
    assert main(["export", "run/best.pth", "model.onnx"]) == 0
