"""Names that users' files depend on. If one of these fails, a rename has made those files unusable."""

import json
import shutil
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

import pytest
import torch
from mmfruit.configs import find_config, find_study_config

import mmfruit
from helpers import build_model
from mmfruit.data.dataset import AnnotatedDataset
from mmfruit.data.loader import load_dataset
from mmfruit.data.splits import split_for_training
from mmfruit.engine.checkpoint import read_checkpoint
from mmfruit.structures.annotations import Box, ImageRecord
from mmfruit.study import scheduler
from mmfruit.study.config import read_study
from mmfruit.study.storage import compute_dataset_hash

RELEASE_DIRECTORY = Path(__file__).with_name("release-0.3.0")
STATE_DICT_HASHES = json.loads((RELEASE_DIRECTORY / "state_dict_hashes.json").read_bytes())


def hash_state_dict_layout(config_path, **settings):
    with torch.device("meta"):
        model, _ = build_model(config_path, input_size=320, **settings)
    layout = [(name, list(tensor.shape)) for name, tensor in model.state_dict().items()]
    return sha256(json.dumps(layout).encode()).hexdigest()[:16]


@pytest.mark.usefixtures("mmdet_scope")
@pytest.mark.parametrize("name", STATE_DICT_HASHES)
def test_config_keeps_parameter_names_shapes_and_order(name):
    # What opening a checkpoint of 0.3.0 does to the config.
    without_optional_parts = {"model.neck.bottom_up": False, "model.bbox_head.refiner_channels": 0}
    settings = without_optional_parts if name == "fruitnet" else {}
    assert hash_state_dict_layout(find_config(name), **settings) == STATE_DICT_HASHES[name]


def test_study_keeps_row_file_names(synthetic_dataset, monkeypatch):
    study = replace(read_study(find_study_config("jujube")), num_epochs=31, options={"input_size": 320}, num_seeds=1)
    study = replace(study, recipe="jujube")
    monkeypatch.setattr(scheduler, "compute_dataset_hash", lambda _dataset: "e93623652b")
    jobs = scheduler.plan_jobs(study, [split_for_training(load_dataset(synthetic_dataset))], Path("study"), {})
    expected = {"vgg16-ssd.seed0.3e20e72f38.json", "mobilenetv3-rfb-sam-ssd.seed0.d0f3065844.json"}
    assert expected <= {job.paths.result_path.name for job in jobs}


@pytest.mark.parametrize(
    ("name", "schedule", "expected_hash"),
    [("vgg16-ssd", "default-large", "43bb2cf002"), ("mobilenetv3-rfb-sam-ssd", "default", "7dd146fad0")],
)
def test_whole_image_row_keeps_released_file_name(synthetic_dataset, monkeypatch, name, schedule, expected_hash):
    base_directory = find_config(name).parents[1] / "_base_"
    base_paths = [str(base_directory / f"models/{name}.py"), str(base_directory / f"schedules/{schedule}.py")]
    config_path = Path(f"{name}.py")
    config_path.write_text(f"_base_ = {base_paths}")
    study = replace(read_study(find_study_config("jujube")), num_epochs=31, options={"input_size": 320}, num_seeds=1)
    study = replace(study, rows={name: replace(study.rows[name], config_path=config_path)})
    monkeypatch.setattr(scheduler, "compute_dataset_hash", lambda _dataset: "e93623652b")
    jobs = scheduler.plan_jobs(study, [split_for_training(load_dataset(synthetic_dataset))], Path("study"), {})
    assert f"{name}.seed0.{expected_hash}.json" in {job.paths.result_path.name for job in jobs}


def test_study_keeps_dataset_hash():
    Path("a.jpg").write_bytes(b"content")
    record = ImageRecord(Path("a.jpg"), 96, 64, (Box("ripe", 1.0, 2.0, 30.0, 40.0, ignored=True),), "train")
    assert compute_dataset_hash(AnnotatedDataset(Path(), ("ripe",), (record,))) == "55ae47830e"


def test_dumped_config_trains(synthetic_dataset, run_cli):
    config_path = shutil.copy(RELEASE_DIRECTORY / "config.py.txt", "config.py")
    assert run_cli("train", config_path, "--data", synthetic_dataset, "--work-dir", "run", "--epochs", 1)[0] == 0
    assert read_checkpoint("run/best.pth")["meta"]["epoch"] == 1


def test_pretrained_model_keeps_tile_size():
    assert list(mmfruit.load("strawberry", tile=True).tile) == [640, 360]
