"""Store tiny checkpoints and exports, trained on synthetic images, which every later release must open.

    python tests/stored/generate_fixtures.py tests/stored/format-N

Run it once for each new format, and never change the existing directories.
"""

import json
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from mmengine.hooks import Hook
from mmfruit.configs import find_config

import mmfruit
from mmfruit.apis.train import build_train_runner
from mmfruit.cli import main
from mmfruit.data.synthetic import write_synthetic_dataset

EPOCHS = 40
BACKBONE = {"_delete_": True, "type": "YOLOv5Backbone", "widths": (8, 8, 16, 16, 16), "depths": (1, 1, 1, 1)}
# The output channels of `BACKBONE`.
CHANNELS = [16, 16, 16]
# By model name, the options below `model` that make it tiny.
MODEL_OPTIONS = {
    "fruitnet": {"neck.in_channels": CHANNELS, "neck.out_channels": 16, "bbox_head.in_channels": 16},
    "yolov5s-bqc": {"neck.in_channels": CHANNELS, "bbox_head.in_channels": CHANNELS},
    "mobilenetv3-rfb-sam-ssd": {
        "neck.out_channels": [16] * 6,
        "neck.level_strides": [2] * 3,
        "neck.level_paddings": [1] * 3,
        "bbox_head.anchor_generator.strides": [8, 16, 32, None, None, None],
    },
}


class CopyUnfinishedCheckpoint(Hook):
    def __init__(self, output_path):
        self.output_path = output_path

    def before_train_epoch(self, runner):
        if runner.epoch == EPOCHS - 1:
            shutil.copy(Path(runner.work_dir, "last.pth"), self.output_path)


def train_model(name, data_root, work_dir, output_directory):
    options = {"data_root": str(data_root), "work_dir": str(work_dir), "input_size": 128, "device": "cpu"}
    options |= {"train_cfg.max_epochs": EPOCHS, "train_cfg.validations": 20, "mixed_precision": False}
    options |= {f"model.{key}": value for key, value in ({"backbone": BACKBONE} | MODEL_OPTIONS[name]).items()}
    if name == "fruitnet":
        options["crop_size"] = 96
    runner = build_train_runner(find_config(name), options)
    if name == "fruitnet":
        runner.register_hook(CopyUnfinishedCheckpoint(output_directory / "unfinished-fruitnet.pth"))
    runner.train()


def generate_fixtures(output_directory, temporary_directory):
    data_root = temporary_directory / "data"
    write_synthetic_dataset(data_root, seed=1, train=64, val=8)
    output_directory.mkdir()
    image_path = shutil.copy(data_root / "val/0000.jpg", output_directory / "scene.jpg")
    for name in MODEL_OPTIONS:
        train_model(name, data_root, temporary_directory / name, output_directory)
        checkpoint_path = shutil.copy(temporary_directory / name / "best.pth", output_directory / f"{name}.pth")
        assert main(["export", str(checkpoint_path), str(output_directory / f"{name}.onnx")]) == 0
    int8_paths = [str(output_directory / "fruitnet.pth"), str(output_directory / "fruitnet-int8.onnx")]
    assert main(["export", *int8_paths, "--int8", f"--data={data_root}"]) == 0
    weights_paths = sorted([*output_directory.glob("*.pth"), *output_directory.glob("*.onnx")])
    detections = {path.name: list(mmfruit.load(path)(image_path)) for path in weights_paths}
    (output_directory / "boxes.json").write_text(json.dumps(detections) + "\n", encoding="utf-8")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        generate_fixtures(Path(sys.argv[1]), Path(temporary_directory))
