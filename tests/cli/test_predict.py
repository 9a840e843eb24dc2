import json
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import mmfruit
from helpers import CLASSES, read_directory_contents, truncate_file, write_image
from mmfruit.evaluation.matching import compute_iou_matrix


@pytest.fixture(scope="module")
def checkpoint_path(trained_work_dir):
    return trained_work_dir / "best.pth"


@pytest.fixture(scope="module")
def image_path(trained_work_dir):
    return trained_work_dir / "scenes/test/0000.jpg"


def test_predict_prints_only_results_in_new_process(checkpoint_path, image_path):
    stdout = subprocess.check_output([sys.executable, "-m", "mmfruit", "predict", checkpoint_path, image_path])
    assert json.loads(stdout)["width"] == 320


def test_predict_names_corrupt_image_and_processes_others(run_cli, mutable_dataset):
    truncate_file(mutable_dataset / "test/0001.jpg")
    status, stdout, (error, totals) = run_cli("predict", "strawberry", mutable_dataset / "test", "--draw", "drawn")
    assert status == 1
    assert "0001.jpg" in error
    assert totals.endswith("in 3 images")
    assert [Path(json.loads(line)["image"]).stem for line in stdout.splitlines()] == ["0000", "0002", "0003"]
    assert len(list(Path("drawn").iterdir())) == 3


@pytest.mark.parametrize("source", ["missing.jpg", "corrupt.jpg"])
def test_predict_keeps_old_results_without_usable_input(run_cli, source):
    Path("corrupt.jpg").write_text("not an image")
    Path("out.csv").write_text("old")
    status, _, (message,) = run_cli("predict", "strawberry", source, "--out", "out.csv", "--overwrite")
    assert status == 2
    assert source in message
    assert Path("out.csv").read_text() == "old"


def test_predict_draws_into_source_directory_without_changing_images(run_cli):
    source_path = write_image(Path("a.jpg"))
    original_content = source_path.read_bytes()
    for _ in range(2):
        status, stdout, _ = run_cli("predict", "strawberry", ".", "--draw", ".")
        assert (status, len(stdout.splitlines())) == (0, 1)
    assert source_path.read_bytes() == original_content
    assert Path("a.jpg.drawn.jpg").exists()


@pytest.mark.parametrize(
    ("flags", "existing_name"),
    [
        (["--out", "out/harvest.csv"], "harvest.csv"),
        (["--draw", "out"], "a.jpg.drawn.jpg"),
        (["--out", "out", "--to", "yolo"], "data.yaml"),
    ],
)
def test_predict_replaces_other_file_only_with_overwrite(run_cli, flags, existing_name):
    write_image(Path("a.jpg"))
    existing_path = Path("out", existing_name)
    existing_path.parent.mkdir()
    existing_path.write_text("the user's")
    # The output is checked before the weights are loaded.
    status, _, (message,) = run_cli("predict", "missing.pth", "a.jpg", *flags)
    assert status == 2
    assert "--overwrite" in message
    assert read_directory_contents(Path("out")) == {existing_path: b"the user's"}
    assert run_cli("predict", "strawberry", "a.jpg", *flags, "--overwrite")[0] == 0
    assert existing_path.read_bytes() != b"the user's"


@pytest.mark.parametrize("flags", [["--draw", "a.jpg"], ["--out", "a.jpg/out.csv"]])
def test_predict_rejects_file_as_output_directory(run_cli, flags):
    write_image(Path("a.jpg"))
    status, _, (message,) = run_cli("predict", "missing.pth", "a.jpg", *flags, "--overwrite")
    assert status == 2
    assert "a.jpg: expected a directory" in message


def test_detector_gives_same_result_for_path_array_and_pil_image(checkpoint_path, image_path):
    detector = mmfruit.load(checkpoint_path, score=0.1)
    Image.open(image_path).save("a.png")
    expected = detector("a.png")
    assert len(expected)
    assert (expected.width, expected.height) == (320, 240)
    assert expected.scores.min() >= 0.1
    assert list(detector(cv2.imread("a.png"))) == list(expected)
    assert list(detector(Image.open("a.png"))) == list(expected)


def test_detector_applies_class_agnostic_nms(checkpoint_path, image_path):
    detector = mmfruit.load(checkpoint_path)
    detections = detector(image_path, score=0.001)
    assert detector.class_agnostic_nms
    assert set(detections.labels) == set(CLASSES)
    assert np.triu(compute_iou_matrix(detections.boxes, detections.boxes), 1).max() <= 0.451
