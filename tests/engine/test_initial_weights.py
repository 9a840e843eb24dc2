"""`fruitnet` starts from the pretrained `fruit` model, with no download."""

from pathlib import Path

import pytest
import torch
from mmfruit.configs import find_config

import mmfruit
from helpers import make_runner
from mmfruit.apis.config import read_config
from mmfruit.apis.inference import load_detector
from mmfruit.data.synthetic import write_synthetic_dataset
from mmfruit.engine.checkpoint import read_checkpoint
from mmfruit.engine.config.initial_weights import select_initial_weights
from mmfruit.engine.config.overrides import apply_options

PRETRAINING_CONFIG = find_config("fruitnet").parents[1] / "pretraining" / "fruit.py"


def read_initial_weights(data_root, **options):
    """Train at a learning rate of zero, and return the run's weights."""
    options |= {"pretrained": True, "train_cfg__max_epochs": 1, "optim_wrapper__optimizer__lr": 0}
    make_runner(data_root, "run", "fruitnet", **options).train()
    return read_checkpoint("run/best.pth")["state_dict"]


@pytest.mark.parametrize(
    ("recipe", "options", "expected"),
    [
        (None, {}, "fruit"),
        (None, {"model.backbone.attention.type": "SE"}, "fruit"),
        (None, {"load_from": "other.pth"}, "other.pth"),
        (None, {"pretrained": False}, None),
        (None, {"pretrained_detector": None}, None),
        (None, {"model.backbone.last_blocks": 6}, None),
        ("jujube", {}, None),
    ],
)
def test_select_initial_weights_follows_config(recipe, options, expected):
    cfg = read_config(find_config("fruitnet"), recipe)
    apply_options(cfg, options)
    assert select_initial_weights(cfg) == expected


def test_every_class_starts_from_fruit_beside_new_module(synthetic_dataset):
    weights = read_initial_weights(synthetic_dataset, model__neck__attention__type="SE")
    pretrained = read_checkpoint("fruit")["state_dict"]
    predictor, refiner = "bbox_head.predictors.0.weight", "bbox_head.refiner.reduce.weight"
    assert torch.equal(weights[predictor], pretrained[predictor][[0, 1, 2, 3, 4, 4]].float())
    assert torch.equal(weights[refiner], pretrained[refiner].float())
    assert any(name.startswith("neck.attention") for name in weights)
    assert read_config(Path("run/config.py")).load_from is None


def test_predictors_have_higher_learning_rate_than_pretrained_features(synthetic_dataset):
    runner = make_runner(synthetic_dataset, "run", find_config("fruitnet"))
    groups = runner.build_optim_wrapper(runner.optim_wrapper).optimizer.param_groups
    rates_by_parameter = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    rates = {name: rates_by_parameter.get(parameter) for name, parameter in runner.detector.named_parameters()}
    assert rates["bbox_head.predictors.2.weight"] == pytest.approx(5 * rates["neck.laterals.0.conv.weight"])
    assert rates["backbone.timm_model.blocks.1.0.conv.weight"] < rates["neck.laterals.0.conv.weight"]


def test_checkpoint_without_optional_parts_keeps_its_network(synthetic_dataset):
    # Release 0.3.0's `fruitnet`.
    model_path = find_config("fruitnet").parents[1] / "_base_/models/fruitnet.py"
    schedule_path = model_path.parents[1] / "schedules/default-crops.py"
    Path("plain.py").write_text(f"_base_ = {[str(model_path), str(schedule_path)]}")
    make_runner(synthetic_dataset, "plain", "plain.py", train_cfg__max_epochs=1).train()
    expected_names = read_checkpoint("plain/best.pth")["state_dict"].keys()
    assert not any("refiner" in name or "bottom_up" in name for name in expected_names)

    assert read_initial_weights(synthetic_dataset, load_from="plain/best.pth").keys() == expected_names
    detector = load_detector("plain/best.pth", "cpu", read_config(find_config("fruitnet")))
    assert detector.model.state_dict().keys() == expected_names


def test_checkpoint_keeps_its_refiner_steps():
    cfg = read_config(find_config("fruitnet"))
    cfg.model.bbox_head.refiner_steps = 1
    assert load_detector("fruit", "cpu", cfg).model.bbox_head.refiner_steps == 2


@pytest.mark.parametrize("file_name", ["fruit.py", "fruit-stage3.py"])
def test_pretraining_config_trains_one_class(synthetic_dataset, file_name):
    options = {"sources": [{"directory": synthetic_dataset.name}], "train_dataloader__num_workers": 0}
    options |= {"train_cfg__max_epochs": 1, "train_cfg__minutes": None, "crop_size": 64}
    make_runner(synthetic_dataset.parent, "run", PRETRAINING_CONFIG.with_name(file_name), **options).train()
    assert mmfruit.load("run/best.pth").classes == ("fruit",)


def test_train_takes_several_datasets_and_its_config_reruns(run_cli):
    write_synthetic_dataset(Path("a"), seed=1, train=3, val=1)
    write_synthetic_dataset(Path("b"), seed=2, train=4, val=1)
    options = "--epochs", 1, "--cfg-options", "input_size=64"
    for argv in (["fruitnet", "--data", "a", "--data", "b", "--work-dir", "run"], ["run/config.py"]):
        status, _, messages = run_cli("train", *argv, *options)
        assert status == 0 and any("7 train, 2 val" in message for message in messages)
