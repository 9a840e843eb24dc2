import csv
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import mmfruit
from helpers import truncate_file
from mmfruit.media.resize import get_input_shape
from mmfruit.runtime import backends
from mmfruit.runtime.backends import list_installed_backends, serialize_first_call

# Small trained models, so that no test here waits for training.
STORED_EXPORT = Path(__file__).parents[1] / "stored/format-1/fruitnet.onnx"
STORED_CHECKPOINT = STORED_EXPORT.with_suffix(".pth")
for_both_formats = pytest.mark.parametrize("weights", [STORED_EXPORT, STORED_CHECKPOINT], ids=["onnx", "pth"])
for_each_backend = pytest.mark.parametrize("backend_name", list_installed_backends())


@pytest.fixture
def image_paths(synthetic_dataset):
    return sorted(synthetic_dataset.rglob("*.jpg"))[:6]


def write_video(path, image_paths):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 10, (320, 240))
    for image_path in image_paths:
        writer.write(cv2.imread(image_path))
    writer.release()
    return path


@pytest.mark.parametrize(
    ("image_size", "expected"), [((640, 360), (640, 352)), ((3024, 4032), (480, 640)), ((9000, 10), (640, 32))]
)
def test_input_shape_follows_aspect_ratio_without_padding(image_size, expected):
    assert get_input_shape(*image_size, 640, keep_ratio=True) == expected


@for_each_backend
@pytest.mark.parametrize(("size", "tolerance"), [((320, 240), 1e-3), ((2560, 1920), 4)], ids=["full", "reduced"])
def test_detector_gives_same_boxes_for_path_bytes_pil_image_and_array(synthetic_dataset, backend_name, size, tolerance):
    Image.open(synthetic_dataset / "train/0000.jpg").resize(size).save("image.jpg", quality=95)
    # Fixed weights: a briefly trained model differs by machine, and one or two gray levels can move its boxes.
    detector = mmfruit.load("strawberry", engine=backend_name, score=0.2, tile=False)
    expected = detector("image.jpg", 0.4)
    assert len(expected)
    results = [
        detector(Image.open("image.jpg")),
        detector(cv2.imread("image.jpg")),
        detector(Path("image.jpg").read_bytes()),
        *detector.stream(["image.jpg", "image.jpg", Path("image.jpg").read_bytes()]),
    ]
    for detections in results:
        box_errors = np.abs(expected.boxes[:, None] - detections.boxes).max(2)
        assert box_errors.min(1).max() <= tolerance
        assert detections.class_ids[box_errors.argmin(1)].tolist() == expected.class_ids.tolist()


@for_both_formats
def test_stream_keeps_order_over_directories_videos_arrays_and_corrupt_files(image_paths, weights):
    Path("images").mkdir()
    copied_paths = [Path(shutil.copy(image_path, "images")) for image_path in image_paths[:3]]
    truncate_file(copied_paths[1])
    video_path = write_video(Path("belt.avi"), image_paths[:2])
    results = mmfruit.load(weights).stream(["images", video_path, cv2.imread(image_paths[0]), "missing.mp4"])
    sources = [
        result.source if isinstance(result, mmfruit.InputError) else (result.path, result.frame) for result in results
    ]
    assert sources == [
        (copied_paths[0], None),
        str(copied_paths[1]),
        (copied_paths[2], None),
        (video_path, 0),
        (video_path, 1),
        (None, None),
        "missing.mp4",
    ]


def test_stream_prefetches_bounded_number_of_images(image_paths):
    read_counter = count()
    endless_paths = (image_paths[index % 6] for index in read_counter)
    assert len(list(islice(mmfruit.load(STORED_EXPORT).stream(endless_paths), 40))) == 40
    assert next(read_counter) < 80


def test_serialize_first_call_blocks_other_threads_until_it_returns():
    events = []

    def infer(inputs):
        events.append("start")
        time.sleep(0.05)
        events.append("end")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(serialize_first_call(infer), [{}] * 3))
    assert events == ["start", "end", "start", "start", "end", "end"]


@for_each_backend
def test_backend_follows_thread_count(backend_name, image_paths, monkeypatch):
    thread_counts = []
    monkeypatch.setattr(backends, "get_thread_count", lambda: 1)
    if backend_name == "openvino":
        core_class = backends.import_openvino().Core
        compile_model = core_class.compile_model

        def record_compilation(*args):
            compiled_model = compile_model(*args)
            thread_counts.append(compiled_model.get_property("INFERENCE_NUM_THREADS"))
            return compiled_model

        monkeypatch.setattr(core_class, "compile_model", record_compilation)
    else:
        onnxruntime = backends.import_onnxruntime()
        session_class = onnxruntime.InferenceSession

        def record_session(model, options, **kwargs):
            thread_counts.append(options.intra_op_num_threads)
            return session_class(model, options, **kwargs)

        monkeypatch.setattr(onnxruntime, "InferenceSession", record_session)
    mmfruit.load(STORED_EXPORT, engine=backend_name)(image_paths[0])
    assert thread_counts == [1]


def test_predict_numbers_video_frames_and_reports_truncated_video(image_paths, run_cli):
    write_video(Path("belt.avi"), image_paths * 4)
    status, stdout, _ = run_cli("predict", STORED_EXPORT, "belt.avi")
    assert status == 0
    assert [json.loads(line)["frame"] for line in stdout.splitlines()] == list(range(24))
    truncate_file(Path("belt.avi"))
    status, _, (message,) = run_cli("predict", STORED_EXPORT, "belt.avi", image_paths[0], "--out", "fruit.csv")
    assert status == 1
    assert "belt.avi" in message
    frames = [row["frame"] for row in csv.DictReader(Path("fruit.csv").read_text("utf-8-sig").splitlines())]
    assert (frames[0], frames[-1]) == ("0", "")


@for_each_backend
def test_runtime_needs_no_training_library_and_starts_no_telemetry(synthetic_dataset, image_paths, backend_name):
    blocked_modules = ["torch", "mmengine", "mmcv", "mmdet", "mmdeploy", "scipy", "matplotlib"]
    commands = [
        ["predict", str(STORED_EXPORT), str(image_paths[0]), "--draw", "drawn", "--engine", backend_name],
        ["test", str(STORED_EXPORT), "--data", str(synthetic_dataset), "--engine", backend_name],
        ["data", "check", str(synthetic_dataset), "--html", "page.html"],
    ]
    code = f"""
import os, sys
sys.modules.update(dict.fromkeys({blocked_modules}))
from mmfruit.cli import main
assert [main(argv) for argv in {commands}] == [0, 0, 0]
assert "openvino_telemetry" not in sys.modules
assert "onnxruntime" not in sys.modules or os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    environment = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    subprocess.run([sys.executable, "-c", code], check=True, env=environment)
    assert len(list(Path("drawn").iterdir())) == 1


@for_both_formats
def test_benchmark_times_every_stage(image_paths, run_cli, weights):
    status, stdout, (message,) = run_cli("benchmark", weights, *image_paths, "missing.jpg", "--runs", 6, "--json")
    assert status == 1
    assert "missing.jpg" in message
    report = json.loads(stdout)
    stages = report["milliseconds"]
    assert list(stages) == ["decode", "prepare", "network", "nms", "total"]
    assert all(0 < stage["median"] <= stage["p95"] for stage in stages.values())
    assert 1000 / stages["total"]["median"] < report["fps"] < 1000 / stages["network"]["median"]
    assert np.isfinite(report["photos_per_second"])
    assert report["memory_mb"] > 50
    assert "cores" in report["machine"]
