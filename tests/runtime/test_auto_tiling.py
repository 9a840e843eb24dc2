import copy
import json
import os
from pathlib import Path

import cv2
import numpy as np
import pytest

import mmfruit
from helpers import build_voc_xml
from mmfruit.runtime.auto_tiling import AutoTiledDetector
from mmfruit.structures.annotations import Box
from patch_detector import PatchDetector


def make_patch_image(image_size, object_sizes):
    """Return an image with squares of `object_sizes` on a grid, and their sorted boxes."""
    width, height = image_size
    image = np.zeros((height, width, 3), np.uint8)
    spacing = max(object_sizes, default=0) + 15
    boxes = []
    for index, size in enumerate(object_sizes):
        row, column = divmod(index, width // spacing)
        x = column * spacing + 3
        y = row * spacing + 3
        image[y : y + size, x : x + size] = index + 1
        boxes.append([x, y, x + size, y + size])
    return image, sorted(boxes)


@pytest.mark.parametrize(
    ("image_size", "object_sizes"),
    [
        pytest.param((1200, 900), [54] * 12, id="low-score"),
        pytest.param((1200, 900), [24], id="no-candidate"),
        pytest.param((900, 1200), [24] * 3, id="portrait"),
        pytest.param((3000, 100), [54] * 2, id="panorama"),
        pytest.param((400, 300), [18] * 3, id="twice-the-training-size"),
        pytest.param((1200, 900), [200, *[54] * 8], id="large-foreground-object"),
        pytest.param((1200, 900), [*[108] * 45, *[30] * 5], id="crowded"),
    ],
)
def test_auto_tiling_detects_every_object_of_wide_shot(image_size, object_sizes):
    image, expected_boxes = make_patch_image(image_size, object_sizes)
    assert len(PatchDetector()(image)) < len(expected_boxes)
    assert sorted(AutoTiledDetector(PatchDetector())(image).boxes.tolist()) == expected_boxes


@pytest.mark.parametrize(
    ("image_size", "object_sizes", "train_image_size"),
    [
        pytest.param((1200, 900), [300, 240, 54], (200, 150), id="close-up"),
        pytest.param((200, 150), [9] * 20, (200, 150), id="training-size"),
        pytest.param((600, 340), [], (200, 150), id="empty-frame"),
        pytest.param((2000, 1500), [], (2000, 1500), id="background-at-large-training-size"),
        pytest.param((2000, 1500), [90], (2000, 1500), id="one-candidate-at-large-training-size"),
    ],
)
def test_auto_tiling_runs_one_pass_without_evidence_of_small_objects(image_size, object_sizes, train_image_size):
    image, _ = make_patch_image(image_size, object_sizes)
    detector = PatchDetector(train_image_size=train_image_size)
    detections = AutoTiledDetector(detector)(image)
    assert detector.num_passes == 1
    assert list(detections) == list(detector(image))


def test_auto_tiling_uses_tiles_smaller_than_large_training_images():
    image, expected_boxes = make_patch_image((2000, 1500), [90] * 6)
    detector = AutoTiledDetector(PatchDetector(train_image_size=(2000, 1500)))
    assert sorted(detector(image).boxes.tolist()) == expected_boxes


def test_auto_tiling_keeps_whole_image_result_if_model_fails_on_enlarged_objects():
    class TinyObjectDetector(PatchDetector):
        def _detect_patches(self, values):
            return super()._detect_patches(values if max(values.shape) == 2000 else values * 0)

    image, expected_boxes = make_patch_image((2000, 1500), [130] * 6)
    detector = AutoTiledDetector(TinyObjectDetector(train_image_size=(2000, 1500)))
    assert sorted(detector(image).boxes.tolist()) == expected_boxes


@pytest.mark.parametrize(("texture_size", "is_tiled"), [((80, 60), False), ((400, 300), True)])
def test_auto_tiling_skips_blurred_image_with_few_detections(texture_size, is_tiled):
    image, _ = make_patch_image((1200, 900), [90] * 3)
    # `PatchDetector` reads only the first channel.
    texture = np.random.default_rng(0).integers(0, 256, texture_size[::-1], np.uint8)
    image[..., 1] = cv2.resize(texture, (1200, 900), interpolation=cv2.INTER_CUBIC)
    detector = PatchDetector()
    assert len(AutoTiledDetector(detector)(image)) == 3
    assert (detector.num_passes > 1) == is_tiled


def test_auto_tiling_decision_is_independent_of_score_threshold():
    image, _ = make_patch_image((1200, 900), [54] * 4)
    pass_counts = set()
    for score_threshold in (0.001, 0.5, 0.95):
        detector = AutoTiledDetector(PatchDetector())
        detector.score = score_threshold
        assert len(detector(image)) == (4 if score_threshold < 0.9 else 0)
        assert copy.copy(detector).without_auto_tiling().score == score_threshold
        pass_counts.add(detector.num_passes)
    assert len(pass_counts) == 1


def test_auto_tiling_stream_keeps_order_paths_and_errors():
    wide_shot, _ = make_patch_image((1200, 900), [54] * 5)
    close_up, _ = make_patch_image((1200, 900), [300])
    cv2.imwrite("wide.png", wide_shot)
    sources = [close_up, "wide.png", "missing.png", wide_shot, close_up]
    results = AutoTiledDetector(PatchDetector()).stream(sources)
    summaries = [result.source if isinstance(result, Exception) else (result.path, len(result)) for result in results]
    assert summaries == [(None, 1), (Path("wide.png"), 5), "missing.png", (None, 5), (None, 1)]


@pytest.mark.parametrize("use_stream", [False, True])
def test_auto_tiling_reads_pipe_once(use_stream):
    image, _ = make_patch_image((1200, 900), [54] * 5)
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(write_descriptor, "wb") as pipe:
        pipe.write(cv2.imencode(".png", image)[1].tobytes())
    detector = AutoTiledDetector(PatchDetector())
    with os.fdopen(read_descriptor):
        path = f"/dev/fd/{read_descriptor}"
        assert len(next(detector.stream(path)) if use_stream else detector(path)) == 5


@pytest.fixture
def strawberry_wide_shot():
    """The path of a wide shot of 12 drawn strawberries, in a VOC dataset."""
    rng = np.random.default_rng(0)
    image = np.full((700, 3200, 3), (36, 60, 36), np.uint8)
    boxes = []
    for index in range(12):
        x = 130 + 260 * index
        y = int(rng.integers(50, 650))
        cv2.ellipse(image, (x, y), (15, 18), 0, 0, 360, (35, 30, 205), -1)
        for x_offset, y_offset in rng.integers(-10, 11, (14, 2)).tolist():
            cv2.circle(image, (x + x_offset, y + y_offset), 1, (120, 210, 235), -1)
        cv2.ellipse(image, (x, y - 16), (9, 4), 0, 0, 360, (50, 140, 60), -1)
        boxes.append(Box("ripe", x - 15, y - 19, x + 15, y + 18))
    path = Path("data/test/wide.jpg")
    path.parent.mkdir(parents=True)
    cv2.imwrite(path, image)
    path.with_suffix(".xml").write_text(build_voc_xml(boxes, (3200, 700), path.name))
    return path


def test_load_tiles_wide_shot_by_default(strawberry_wide_shot):
    assert len(mmfruit.load("strawberry")(strawberry_wide_shot)) == 12
    assert len(mmfruit.load("strawberry", tile=False)(strawberry_wide_shot)) < 6


@pytest.mark.parametrize(("flags", "is_tiled"), [([], True), (["--no-tile"], False)])
def test_predict_and_test_tile_unless_disabled(run_cli, strawberry_wide_shot, monkeypatch, flags, is_tiled):
    # The plots take most of the time.
    monkeypatch.setattr("mmfruit.visualization.plot_files.find_spec", lambda name: None)
    _, stdout, _ = run_cli("predict", "strawberry", strawberry_wide_shot, *flags)
    assert (len(json.loads(stdout)["detections"]) == 12) == is_tiled
    _, stdout, _ = run_cli("test", "strawberry", "--data", "data", "--json", *flags)
    assert (json.loads(stdout)["recall"] == 1) == is_tiled


def test_predict_rejects_tile_size_with_no_tile(run_cli, strawberry_wide_shot):
    status, _, (message,) = run_cli("predict", "strawberry", strawberry_wide_shot, "--no-tile", "--tile-size", 640)
    assert status == 2
    assert "--no-tile" in message
