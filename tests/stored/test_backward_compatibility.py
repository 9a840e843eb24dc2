"""What earlier releases wrote. If one of these fails, users' files no longer open: migrate them, not the fixtures."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from mmdet.registry import RUNNERS
from mmengine import Config

import mmfruit
from mmfruit.data.synthetic import write_synthetic_dataset
from mmfruit.engine.checkpoint import read_checkpoint

FORMAT_DIRECTORIES = sorted(Path(__file__).parent.glob("format-*"))
EXPECTED_DETECTIONS = {
    directory / name: detections
    for directory in FORMAT_DIRECTORIES
    for name, detections in json.loads((directory / "boxes.json").read_bytes()).items()
}
RELEASED_CONFIG = Path(__file__).with_name("release-0.3.0") / "config.py.txt"


@pytest.mark.parametrize("weights_path", EXPECTED_DETECTIONS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_stored_weights_give_stored_detections(weights_path):
    detections = mmfruit.load(weights_path, device="cpu", score=0.01)(weights_path.with_name("scene.jpg"))
    # INT8 kernels differ between processors.
    tolerance_factor = 20 if "int8" in weights_path.name else 1
    assert EXPECTED_DETECTIONS[weights_path]
    for label, score, box in EXPECTED_DETECTIONS[weights_path]:
        nearest_index = np.abs(detections.boxes - box).max(1).argmin()
        assert detections.labels[nearest_index] == label
        assert detections.scores[nearest_index] == pytest.approx(score, abs=0.005 * tolerance_factor)
        assert detections.boxes[nearest_index] == pytest.approx(box, abs=0.5 * tolerance_factor)


@pytest.mark.parametrize("directory", FORMAT_DIRECTORIES, ids=lambda directory: directory.name)
def test_stored_unfinished_run_resumes(directory, run_cli):
    write_synthetic_dataset(Path("scenes"), seed=1, train=16, val=2)
    Path("run").mkdir()
    checkpoint_path = directory / "unfinished-fruitnet.pth"
    shutil.copy(checkpoint_path, "run/last.pth")
    # The other files, as 0.3.0 wrote them.
    shutil.copy(RELEASED_CONFIG, "run/config.py")
    Path("run/split.json").write_text('{\n "train": [\n  "a.jpg"\n ],\n "val": [],\n "test": []\n}\n')
    Path("run/history.csv").write_text("epoch,minutes,lr,loss,ap50,ap,score_threshold\n2,0.1,0.004,2,0,0,0.5\n")
    Path("run/last_checkpoint").write_text("last.pth")
    log_line = "2026/12/01 10:00:00 - mmengine - INFO - Python 3.14.0 (main) [GCC 14.2.0], torch 2.16.0, 2 threads\n"
    Path("run/train.log").write_text(log_line)

    assert run_cli("train", "fruitnet", "--data", "scenes", "--work-dir", "run", "--resume")[0] == 0
    assert read_checkpoint(checkpoint_path)["meta"]["epoch"] == 38
    finished = read_checkpoint("run/last.pth")
    assert (finished["meta"]["epoch"], finished["budget"]["progress"]) == (40, 1)
    assert Path("run/config.py").read_bytes() == RELEASED_CONFIG.read_bytes()
    assert Path("run/train.log").read_text(encoding="utf-8").startswith(log_line)


def test_released_config_propagates_changed_top_level_settings(synthetic_dataset):
    cfg = Config.fromfile(shutil.copy(RELEASED_CONFIG, "config.py"))
    cfg.merge_from_dict({"data_root": str(synthetic_dataset), "work_dir": "run", "input_size": 128})
    assert RUNNERS.build(cfg).val_dataloader.dataset[0]["inputs"].shape == (3, 96, 128)
