"""`predict --counts` and `test --manual-counts`, with a detector whose results are known."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mmfruit
from helpers import truncate_file
from mmfruit.data.image_hashes import compute_content_hash
from mmfruit.structures.annotations import ImageRecord
from patch_detector import PatchDetector

# The x, y and size of each image's square objects. The last one of b.png touches the image's edge.
OBJECTS = {
    "images/north/a.png": [(10, 10, 20), (50, 10, 40)],
    "images/north/b.png": [(10, 10, 30), (0, 60, 50)],
    "images/=south/c.png": [],
}


@pytest.fixture(autouse=True)
def detector(change_to_tmp_path, monkeypatch):
    for name, objects in OBJECTS.items():
        image = np.zeros((150, 200), np.uint8)
        for value, (x, y, size) in enumerate(objects, 1):
            image[y : y + size, x : x + size] = value
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(name)
    detector = PatchDetector()
    monkeypatch.setattr(mmfruit, "load", lambda *_, **__: detector)
    return detector


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8-sig").splitlines()))


def test_predict_counts_has_row_per_image_with_unclipped_sizes(run_cli):
    assert run_cli("predict", "model", "images", "--counts", "counts.csv")[0] == 0
    rows = read_rows("counts.csv")
    assert list(rows[0])[:4] == ["image", "ripe", "unripe", "total"]
    assert [[row[key] for key in ("image", "ripe", "total", "mean_diameter_px", "measured")] for row in rows] == [
        ["images/=south/c.png", "0", "0", "", "0"],
        ["images/north/a.png", "2", "2", "30.00", "2"],
        ["images/north/b.png", "2", "2", "30.00", "1"],
    ]


def test_predict_counts_sums_each_image_of_directory_once(run_cli, monkeypatch):
    monkeypatch.chdir("images")
    argv = ["north", Path("north/a.png").absolute(), "=south", "--group-by", "folder", "--pixels-per-mm", 2]
    assert run_cli("predict", "model", *argv, "--counts", "counts.csv", "--draw", "drawn")[0] == 0
    north, south = read_rows("counts.csv")
    assert [north[key] for key in ("image", "total", "images", "measured")] == ["north", "4", "2", "3"]
    diameters = [float(north[f"{name}_diameter_mm"]) for name in ("mean", "median", "sd", "min", "max")]
    assert diameters == [15, 15, 5, 10, 20]
    assert (north["mean_diameter_mm_ripe"], north["mean_diameter_mm_unripe"]) == ("15.00", "")
    assert south["image"] == "'=south"
    assert len(list(Path("drawn").rglob("*.jpg"))) == 3


def test_predict_counts_replaces_own_table_but_not_manual_counts(run_cli):
    argv = ["predict", "model", "images", "--counts", "counts.csv"]
    assert [run_cli(*argv, *flags)[0] for flags in (["--group-by", "folder"], [])] == [0, 0]
    Path("counts.csv").write_text("image,ripe,unripe,total\n")
    assert run_cli(*argv)[0] == 2
    assert Path("counts.csv").read_text() == "image,ripe,unripe,total\n"


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--pixels-per-mm", 2], "needs --counts"),
        (["--counts", "counts.xlsx"], "ends in .csv"),
        (["--counts", "a.csv", "--out", "a.csv"], "different files"),
        (["--counts", "out/a.csv", "--out", "out", "--to", "voc"], "outside --out"),
        (["belt.mp4", "--counts", "a.csv"], "mmfruit count"),
    ],
)
def test_predict_counts_rejects_conflicting_options(run_cli, argv, message):
    Path("belt.mp4").touch()
    status, _, (line,) = run_cli("predict", "model", "images", *argv)
    assert status == 2
    assert message in line


def test_predict_to_keeps_subdirectories(run_cli):
    Path("images/=south/c.png").unlink()
    assert run_cli("predict", "model", "images", "--out", "out", "--to", "labelme")[0] == 0
    assert sorted(path.parts[-2:] for path in Path("out").rglob("*.json")) == [("north", "a.json"), ("north", "b.json")]


def test_test_with_manual_counts_names_skipped_rows_and_leaks(run_cli, detector):
    truncate_file(Path("images/=south/c.png"))
    detector.image_splits = {compute_content_hash(ImageRecord(Path("images/north/a.png"), 200, 150, ())): "train"}
    Path("manual.csv").write_text("image,count\na,2\nb,5\nc,1\nd,7\n")
    argv = ["test", "model", "--data", "images", "--manual-counts", "manual.csv", "--work-dir", "out"]
    status, stdout, lines = run_cli(*argv, "--json")
    metrics = json.loads(stdout)
    assert status == 1
    assert [metrics["count"][key] for key in ("samples", "mae", "bias", "r2")] == [2, 1.5, -1.5, -1]
    assert [entry["row"] for entry in metrics["skipped_rows"]] == [4, 5]
    assert sum("is left out" in line for line in lines) == 2
    assert (metrics["leaked_images"], metrics["without_leaks"]["count"]["mae"]) == (1, 3)
    pairs = [(row["expected"], row["predicted"]) for row in read_rows("out/count-pairs.csv")]
    assert pairs == [("2", "2"), ("5", "2")]

    # The table of `predict --counts` is a valid sheet, and the earlier report is replaced.
    run_cli("predict", "model", "images/north", "--counts", "manual.csv", "--group-by", "folder", "--overwrite")
    status, stdout, _ = run_cli(*argv)
    assert status == 0
    assert ["all", "4.00", "0.00", "0.00", "+0.00", "-"] in [line.split() for line in stdout.splitlines()]
