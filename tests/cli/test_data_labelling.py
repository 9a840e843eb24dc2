"""From unlabelled images to checked labels: `data select`, and `data check --weights`."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

from helpers import TINY_ARGV, TINY_MODEL, truncate_file
from mmfruit.data.loader import load_dataset
from mmfruit.data.writer import write_dataset
from mmfruit.structures.annotations import Box
from video_files import encode_video


@pytest.fixture
def image_paths(synthetic_dataset):
    return sorted(synthetic_dataset.glob("train/*.jpg"))


@pytest.fixture
def field_directory(image_paths):
    """Two plots of three unlabelled images, with the same names."""
    for index, image_path in enumerate(image_paths[:6]):
        plot_directory = Path(f"field/plot {index // 3}")
        plot_directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(image_path, plot_directory / f"{index % 3}.jpg")
    return Path("field")


def test_selected_images_train_as_they_are(run_cli, field_directory, exported_model_path):
    status, _, (line,) = run_cli("data", "check", field_directory)
    assert status == 2 and "mmfruit data select field --count" in line
    argv = ["data", "select", field_directory, "--count", 4, "--out", "drafts", "--weights", exported_model_path]
    assert run_cli(*argv)[:2] == (0, "drafts\n")
    records = load_dataset("drafts").records
    assert sorted(record.path.parent.name for record in records) == ["plot 0", "plot 0", "plot 1", "plot 1"]
    for record in records:
        assert record.path.read_bytes() == (field_directory / record.path.relative_to("drafts/images")).read_bytes()
        assert json.loads(record.path.with_suffix(".json").read_text())["imagePath"] == record.path.name
    assert run_cli("train", TINY_MODEL, "--data", "drafts", "--work-dir", "run", "--epochs", 1, *TINY_ARGV)[0] == 0
    assert run_cli(*argv)[0] == 2


def test_select_skips_copy_and_corrupt_image_with_default_weights(run_cli, field_directory):
    shutil.rmtree("field/plot 1")
    shutil.copy("field/plot 0/0.jpg", "field/copy.jpg")
    truncate_file(Path("field/plot 0/2.jpg"))
    status, _, stderr_lines = run_cli(
        "data", "select", field_directory, "--count", 9, "--out", "drafts", "--to", "coco"
    )
    assert status == 1 and "2.jpg" in stderr_lines[0]
    assert "selected 2 of 3 images; the others are near-duplicates" in stderr_lines[1]
    dataset = load_dataset("drafts")
    assert (dataset.classes, len({record.path.read_bytes() for record in dataset.records})) == (("fruit",), 2)


def test_select_extracts_one_frame_of_each_scene(run_cli, image_paths, exported_model_path):
    scenes = [cv2.imread(str(image_path)) for image_path in image_paths[:3]]
    encode_video("row.mp4", [scene for scene in scenes for _ in range(5)])
    argv = ["data", "select", "row.mp4", "--count", 5, "--out", "drafts", "--weights", exported_model_path]
    assert run_cli(*argv)[0] == 0
    frame_paths = sorted(Path("drafts/images").glob("row-*.jpg"))
    assert [int(path.stem.removeprefix("row-")) // 5 for path in frame_paths] == [0, 1, 2]
    for frame_path, scene in zip(frame_paths, scenes, strict=True):
        assert cv2.absdiff(cv2.imread(str(frame_path)), scene).mean() < 8


def test_select_skips_images_of_the_models_dataset(run_cli, image_paths, trained_work_dir, exported_model_path):
    known_paths = sorted(trained_work_dir.glob("scenes/train/*.jpg"))[:3]
    options = ["--count", 3, "--weights", exported_model_path]
    assert run_cli("data", "select", *known_paths, image_paths[0], "--out", "new", *options)[0] == 0
    assert [record.path.read_bytes() for record in load_dataset("new").records] == [image_paths[0].read_bytes()]
    status, _, stderr_lines = run_cli("data", "select", *known_paths, "--out", "again", *options)
    assert (status, len(load_dataset("again").records)) == (0, 3) and "selected again" in stderr_lines[0]


@pytest.mark.parametrize(
    ("source", "output_path", "message"),
    [("missing", "drafts", "no such file"), ("field", "field/drafts", "lies inside"), ("field", "field", "exists")],
)
def test_select_rejects_paths_before_loading_weights(run_cli, field_directory, source, output_path, message):
    status, _, (line,) = run_cli("data", "select", source, "--count", 1, "--out", output_path, "--weights", "none.pth")
    assert status == 2 and message in line


def test_check_ranks_planted_errors_first(run_cli, trained_work_dir, exported_model_path):
    dataset = load_dataset(trained_work_dir / "scenes")
    first, second, *others = [record for record in dataset.filter_split("train") if record.boxes][:8]
    deleted_box = first.boxes[0]
    relabeled_box = second.boxes[0]._replace(label="unripe" if second.boxes[0].label == "ripe" else "ripe")
    records = [
        replace(first, boxes=first.boxes[1:]),
        replace(second, boxes=(relabeled_box, *second.boxes[1:], Box("<b>x", 5, 5, 200, 6))),
        *others,
    ]
    write_dataset(records, [*dataset.classes, "<b>x"], Path("data"), "coco")
    argv = ["data", "check", "data", "--weights", exported_model_path]
    status, stdout, _ = run_cli(*argv, "--json", "--html", "page.html")
    summary = json.loads(stdout)
    scores = [suspect["score"] for suspect in summary["suspects"]]
    assert status == 0 and scores == sorted(scores, reverse=True)
    for record, kind, box in ((first, "missing_box", deleted_box), (second, "wrong_class", relabeled_box)):
        suspect = next(suspect for suspect in summary["suspects"][:4] if suspect["kind"] == kind)
        assert Path(suspect["image"]).name == record.path.name
        assert np.allclose(suspect["box"], box[1:5], atol=15)
    assert [issue["box"] for issue in summary["problems"] if "sliver" in issue["message"]] == [[5, 5, 200, 6]]
    page = Path("page.html").read_text()
    assert "wrong class: " in page and "a box of &lt;b&gt;x is a sliver" in page and "<b>x" not in page
    assert f"{first.path.name} [" in run_cli(*argv)[1].partition("suspected label error")[2]


def test_check_rejects_weights_without_any_class_of_the_dataset(run_cli, mutable_dataset, exported_model_path):
    (mutable_dataset / "classes.txt").write_text("apple\npear")
    status, _, (line,) = run_cli("data", "check", mutable_dataset, "--weights", exported_model_path)
    assert status == 2 and "apple" in line and "ripe" in line
