import json
import re
import shutil
import subprocess
import sys
from operator import itemgetter
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from coco_reference import compute_coco_ap
from helpers import CLASSES, TINY_MODEL, read_directory_contents, truncate_file, write_image
from mmfruit.cli.scripts import test_main as tools_test_main
from mmfruit.data.loader import load_dataset
from patch_detector import PatchDetector

PLOT_NAMES = ("precision-recall", "confusion", "counts")
PLOT_FILES = {f"{name}.{suffix}" for name in PLOT_NAMES for suffix in ("png", "pdf", "svg")}
REPORT_FILES = {"figures.json", "count-pairs.csv", *PLOT_FILES}


@pytest.fixture(scope="module")
def checkpoint_path(trained_work_dir):
    return trained_work_dir / "best.pth"


@pytest.fixture(scope="module")
def data_root(trained_work_dir):
    return trained_work_dir / "scenes"


def test_test_matches_pycocotools_on_predict_output(run_cli, checkpoint_path, data_root):
    status, stdout, _ = run_cli("test", checkpoint_path, "--data", data_root, "--json", "--work-dir", "plots")
    metrics = json.loads(stdout)
    assert status == 0
    assert metrics["ap50"] > 0.4
    assert metrics["classes"].keys() == set(CLASSES)
    assert {path.name for path in Path("plots").iterdir()} == REPORT_FILES

    _, stdout, _ = run_cli("predict", checkpoint_path, data_root / "test", "--score", 0.001)
    results = [json.loads(line) for line in stdout.splitlines()]
    predictions = [list(map(itemgetter("label", "score", "box"), result["detections"])) for result in results]
    expected = compute_coco_ap(load_dataset(data_root).select_split("test"), predictions, CLASSES)
    assert (metrics["ap50"], metrics["ap"]) == pytest.approx(expected, abs=0.002)
    assert metrics["ap_by_nms"]["one box per fruit"] == {"ap50": metrics["ap50"], "ap": metrics["ap"]}
    assert metrics["ap_by_nms"]["per class"]["ap50"] >= metrics["ap50"] - 0.02
    num_detections = sum(score >= metrics["score_threshold"] for rows in predictions for _, score, _ in rows)
    assert 16 * metrics["count"]["bias"] == pytest.approx(num_detections - metrics["boxes"])


def test_tools_test_prints_only_same_table_as_test(run_cli, checkpoint_path, data_root):
    import mmengine

    _, expected, _ = run_cli("test", checkpoint_path, "--data", data_root)
    script = Path(__file__).parents[2] / "tools/test.py"
    argv = [TINY_MODEL, checkpoint_path, "--data", data_root, "--out", "out.pkl", "--show-dir", "drawn"]
    # A new process, because MMEngine's loggers bind standard output when they are created.
    stdout = subprocess.check_output([sys.executable, script, *argv], text=True)
    # The test loop gives an SSD's boxes only the score of their own class.
    expected = re.sub(r"(?m)^per class .*", "per class - -", expected)
    # The last two words are the FPS and the device.
    assert stdout.split()[:-2] == expected.split()[:-2]
    assert stdout.startswith("class ")
    assert {"AP50", "parameters", "MACs", "FPS"} <= set(stdout.split())
    assert len(mmengine.load("out.pkl")) == len(list(Path("drawn").iterdir())) == 16


def test_tools_test_merges_classes_for_fruit_model(run_cli, synthetic_dataset, monkeypatch):
    monkeypatch.setattr("mmfruit.cli.scripts.print_report", lambda *arguments, **_: reports.append(arguments))
    reports = []
    assert run_cli("fruitnet", "fruit", "--data", synthetic_dataset, entry=tools_test_main)[0] == 0
    ((evaluations, *_),) = reports
    expected = sum(len(record.boxes) for record in load_dataset(synthetic_dataset).select_split("test"))
    assert [box.label for evaluation in evaluations for box in evaluation.record.boxes] == ["fruit"] * expected


def test_test_without_test_split_names_val_option(run_cli, mutable_dataset, monkeypatch):
    monkeypatch.setattr("mmfruit.load", lambda *_, **__: PatchDetector())
    shutil.rmtree(mutable_dataset / "test")
    status, _, (message,) = run_cli("test", "model", "--data", mutable_dataset)
    assert status == 2
    assert "pass --split val" in message


def test_test_rejects_class_that_model_lacks(run_cli, mutable_dataset):
    (mutable_dataset / "classes.txt").write_text("ripe\nrotten")
    status, _, (message,) = run_cli("test", "strawberry", "--data", mutable_dataset)
    assert status == 2
    assert "'rotten'" in message


def test_test_skips_corrupt_image(run_cli, mutable_dataset):
    truncate_file(mutable_dataset / "test/0001.jpg")
    status, stdout, _ = run_cli("test", "strawberry", "--data", mutable_dataset, "--json")
    assert (status, json.loads(stdout)["images"]) == (1, 3)


@pytest.mark.parametrize("name", [*sorted(REPORT_FILES), "worst-1-mine.drawn.jpg"])
def test_test_rejects_other_file_before_loading_weights(run_cli, synthetic_dataset, name):
    path = Path("out", name)
    path.parent.mkdir()
    if path.suffix in {".json", ".csv"}:
        path.write_text('{"figure 1": "apples.png"}')
    else:
        Figure((1, 1)).savefig(path)
    contents = read_directory_contents(path.parent)
    argv = ["missing.pth", "--data", synthetic_dataset, "--work-dir", "out", "--draw", "out"]
    status, _, (message,) = run_cli("test", *argv)
    assert status == 2
    assert name in message
    assert read_directory_contents(path.parent) == contents


def test_test_replaces_own_output_unless_read_only(run_cli, synthetic_dataset):
    argv = ["test", "strawberry", "--data", synthetic_dataset, "--work-dir", "out", "--draw", "out"]
    Path("out").mkdir()
    Path("out/figures.json").write_text("notes")
    user_image_path = write_image(Path("out/worst-9-mine.drawn.jpg"))
    assert run_cli(*argv, "--overwrite")[0] == 0
    user_image_path.unlink()
    assert run_cli(*argv)[0] == 0
    for path in Path("out").iterdir():
        path.chmod(0o444)
        status, _, (message,) = run_cli(*argv)
        assert status == 2
        assert path.name in message
        path.chmod(0o644)


@pytest.mark.slow
def test_demo_trains_tests_and_draws(run_cli):
    status, stdout, _ = run_cli("demo", "--minutes", 0.05)
    assert status == 0
    assert "AP50" in stdout
    assert len(list(Path("work_dirs/demo/drawn").iterdir())) == 60
