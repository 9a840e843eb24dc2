"""Complete runs of every architecture, which are too slow for the default suite."""

import shutil

import pytest
from mmfruit.configs import PAPERS, list_builtin_configs

from helpers import get_min_input_size, make_runner
from mmfruit.data.synthetic import write_synthetic_dataset

pytestmark = pytest.mark.slow
DEFAULT_RECIPE_MODELS = [name for name in list_builtin_configs() if not name.endswith("-paper")]
# By the prefix of the model's name. The first match applies.
EPOCH_COUNTS = {"yolo": 200, "retinanet": 200, "vgg": 150, "rc-ssd": 50, "": 100}
BASELINES = ["faster-rcnn-r50", "retinanet-r50", "efficientdet-d0", "yolox-s", "yolov3", "yolov7-tiny", "vgg16-ssd"]


@pytest.fixture
def tiny_dataset(tmp_path):
    """Three images, which are also the validation set."""
    write_synthetic_dataset(tmp_path / "data", seed=3, train=3)
    return tmp_path / "data"


@pytest.mark.hub
@pytest.mark.parametrize("name", DEFAULT_RECIPE_MODELS)
def test_model_overfits_tiny_dataset(name, tiny_dataset, tmp_path):
    runner = make_runner(
        tiny_dataset,
        tmp_path / "run",
        name,
        pretrained=True,
        input_size=max(get_min_input_size(name), 160),
        train_pipeline=[{"type": "LoadPhoto"}, {"type": "ResizePhoto"}, {"type": "PackDetInputs"}],
        train_cfg__max_epochs=next(count for prefix, count in EPOCH_COUNTS.items() if name.startswith(prefix)),
        # VGG has no normalization layers, and the default fraction of so short a run is too little warm-up.
        param_scheduler__0__warmup=0.25 if name.startswith("vgg") else 0.03,
        train_cfg__validations=1,
    )
    runner.train()
    ap50 = runner.message_hub.get_info("history")[-1]["ap50"]
    print(f"{name}: AP50 {ap50:.3f}")
    # All of them together would take gigabytes.
    (tmp_path / "run" / "last.pth").unlink()
    assert ap50 >= 0.9


@pytest.mark.parametrize("paper", PAPERS)
@pytest.mark.parametrize("name", BASELINES)
def test_baseline_trains_with_each_recipe(name, paper, tiny_dataset, tmp_path):
    options = {"input_size": get_min_input_size(name), "train_cfg__max_epochs": 2, "pretrained": False}
    make_runner(tiny_dataset, tmp_path / "run", name, paper, **options).train()
    assert (tmp_path / "run" / "best.pth").exists()
    shutil.rmtree(tmp_path / "run")
