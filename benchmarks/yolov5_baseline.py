"""Train the original YOLOv5 for compare_yolov5.py, which runs this in an environment that has PyPI's `yolov5`.

    python yolov5_baseline.py DATA.yaml WORK_DIR INPUT_SIZE EPOCHS BATCH_SIZE

Writes WORK_DIR/result.json: each epoch's seconds, and the detections of the last EMA weights on the test images.
"""

import json
import os
import shutil
import sys
from pathlib import Path
from time import perf_counter

import matplotlib
import numpy as np
import yaml

data_yaml_path = Path(sys.argv[1])
data_root = data_yaml_path.parent
work_dir = Path(sys.argv[2])
input_size, num_epochs, batch_size = map(int, sys.argv[3:6])
work_dir.mkdir(parents=True, exist_ok=True)
# YOLOv5 would otherwise download a font and missing packages. It pickles whole models, and loads only its own here.
shutil.copy(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), work_dir / "Arial.ttf")
os.environ |= {
    "YOLOV5_CONFIG_DIR": str(work_dir),
    "YOLO_CONFIG_DIR": str(work_dir),
    "YOLO_OFFLINE": "true",
    "YOLOv5_AUTOINSTALL": "false",
    "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1",
}
vars(np).setdefault("trapz", np.trapezoid)

import torch  # noqa: E402
import yolov5  # noqa: E402
from yolov5 import train  # noqa: E402
from yolov5.utils.callbacks import Callbacks  # noqa: E402

torch.set_num_threads(os.process_cpu_count())
package_directory = Path(yolov5.__file__).parent
hyperparameters = yaml.safe_load((package_directory / "data/hyps/hyp.scratch-low.yaml").read_text())
# Color determines the class, so neither run augments it.
(work_dir / "hyp.yaml").write_text(yaml.safe_dump(hyperparameters | {"hsv_h": 0, "hsv_s": 0, "hsv_v": 0}))
# `--noval` crashes, so validation runs on a single image. It is not part of the timed epochs.
(work_dir / "val.txt").write_text(str(min((data_root / "images/val").iterdir())))
data_config = yaml.safe_load(data_yaml_path.read_text()) | {"path": str(data_root), "val": str(work_dir / "val.txt")}
(work_dir / "data.yaml").write_text(yaml.safe_dump(data_config))

sys.argv[1:] = [
    *("--weights", "", "--cfg", str(package_directory / "models/yolov5s.yaml"), "--hyp", str(work_dir / "hyp.yaml")),
    *("--data", str(work_dir / "data.yaml"), "--project", str(work_dir), "--name", "run", "--exist-ok"),
    *("--imgsz", str(input_size), "--epochs", str(num_epochs), "--batch-size", str(batch_size), "--workers", "0"),
    *("--device", "cpu", "--cache", "ram", "--cos-lr", "--nosave", "--noplots"),
]
start_times = []
end_times = []
callbacks = Callbacks()
callbacks.register_action("on_train_epoch_start", callback=lambda: start_times.append(perf_counter()))
callbacks.register_action("on_train_epoch_end", callback=lambda epoch: end_times.append(perf_counter()))
train.main(train.parse_opt(), callbacks)

model = yolov5.load(str(work_dir / "run/weights/last.pt"), device="cpu")
model.conf = 0.001
model.iou = 0.6
model.multi_label = True
test_paths = (data_root / "images/test").iterdir()
rows_by_image = {image_path.stem: model(image_path, size=input_size).pred[0].tolist() for image_path in test_paths}
epoch_seconds = [end_time - start_time for start_time, end_time in zip(start_times, end_times, strict=True)]
(work_dir / "result.json").write_text(json.dumps({"epoch_seconds": epoch_seconds, "boxes": rows_by_image}))
