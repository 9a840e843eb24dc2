"""MMDetection's own APIs and tools, on this project's runs."""

import ast
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from mmdet.registry import DATASETS
from mmengine import Config
from mmfruit.configs import find_config

import mmfruit
from helpers import TINY_ARGV, TINY_MODEL, make_runner
from mmfruit.cli.scripts import deploy_main
from mmfruit.data.synthetic import write_synthetic_dataset
from mmfruit.stack.__main__ import main as run_upstream_tool

pytestmark = [pytest.mark.usefixtures("mmdet_scope"), pytest.mark.filterwarnings("ignore::UserWarning")]

# FruitNet and each paper's model, with about the smallest input that each accepts.
INPUT_SIZES = {"fruitnet": 64, "rc-ssd": 300, "mobilenetv3-rfb-sam-ssd": 64, "yolov5s-bqc": 64}


@pytest.fixture
def run_tool(capsys, monkeypatch):
    """Run one of MMDetection's tools in this process, and return its standard output."""
    monkeypatch.setattr(sys, "argv", sys.argv.copy())
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("MPLBACKEND", "agg")
    # MMEngine's progress bars write to the standard output that existed when it was imported.
    monkeypatch.setattr("mmengine.utils.progressbar.ProgressBar.start", lambda _: None)
    monkeypatch.setattr("mmengine.utils.progressbar.ProgressBar.update", lambda _: None)

    def run(*argv):
        capsys.readouterr()
        run_upstream_tool([str(argument) for argument in argv])
        return capsys.readouterr().out

    return run


def assert_same_detections(pred_instances, expected):
    """`pred_instances` may also have boxes below the threshold of `expected`."""
    boxes, scores, labels = (np.asarray(pred_instances[key]) for key in ("bboxes", "scores", "labels"))
    assert len(expected) > 0 and np.sum(scores >= expected.scores.min() * (1 - 1e-4)) >= len(expected)
    for box, score, label in zip(expected.boxes, expected.scores, expected.class_ids, strict=True):
        is_match = (np.abs(boxes - box).max(1) <= 0.5) & np.isclose(scores, score, rtol=1e-3) & (labels == label)
        assert is_match.any()


def assert_upstream_apis_match_predict(config_path, checkpoint_path, image_path, score_threshold=None, box_count=None):
    from mmdet.apis import DetInferencer, inference_detector, init_detector

    detector = mmfruit.load(checkpoint_path, score=score_threshold, tile=False)
    model = init_detector(str(config_path), str(checkpoint_path), device="cpu")
    inferencer = DetInferencer(str(config_path), str(checkpoint_path), device="cpu", show_progress=False)
    assert model.dataset_meta["classes"] == inferencer.model.dataset_meta["classes"] == detector.classes
    for source in (str(image_path), cv2.imread(image_path)):
        expected = detector(source)[:box_count]
        assert_same_detections(inference_detector(model, source).pred_instances, expected)
        assert_same_detections(inferencer(source)["predictions"][0], expected)


# RC-SSD takes half a minute, and has the head and the pipeline of the other SSD.
@pytest.mark.parametrize(
    "model_name", [pytest.param(name, marks=pytest.mark.slow if name == "rc-ssd" else ()) for name in INPUT_SIZES]
)
def test_upstream_apis_and_tools_run_on_a_run(model_name, run_tool):
    # Large enough for `predict` to decode them at a reduced size, unlike MMDetection's loader.
    write_synthetic_dataset(Path("data"), seed=3, size=(800, 640), train=2, val=1, test=2)
    # Without a threshold and NMS, a barely trained model outputs boxes, and near ties do not change which.
    options = {"score_thr": 0, "nms_pre": 100, "nms__iou_threshold": 1.0, "max_per_img": 40}
    options = {f"model__test_cfg__{key}": value for key, value in options.items()}
    make_runner(
        "data", "run", model_name, input_size=INPUT_SIZES[model_name], train_cfg__max_epochs=1, **options
    ).train()
    config_path = Path("run/config.py")
    image_path = Path("data/test/0000.jpg")
    # Near ties decide which boxes are the last within `max_per_img`.
    assert_upstream_apis_match_predict(config_path, "run/best.pth", image_path, score_threshold=0, box_count=10)

    test_output = run_tool("test", config_path, "run/best.pth", "--out", "predictions.pkl")
    metrics = ast.literal_eval(test_output.splitlines()[-1])
    assert metrics.keys() == {"ap50", "ap", "score_threshold"}
    assert ast.literal_eval(run_tool("eval_metric", config_path, "predictions.pkl").splitlines()[-1]) == metrics
    assert "Flops: " in run_tool("get_flops", config_path, "--num-images", 1)
    run_tool("browse_dataset", config_path, "--output-dir", "browse", "--not-show")
    assert sorted(path.name for path in Path("browse").iterdir()) == ["0000.jpg", "0001.jpg"]
    run_tool("confusion_matrix", config_path, "predictions.pkl", "confusion")
    assert Path("confusion/confusion_matrix.png").is_file()
    run_tool("analyze_results", config_path, "predictions.pkl", "analysis", "--topk", 1, "--show-score-thr", 0.3)
    assert [len(list(Path("analysis", name).iterdir())) for name in ("good", "bad")] == [1, 1]


def test_upstream_apis_match_predict_on_a_trained_model(trained_work_dir):
    from mmdet.apis import DetInferencer

    checkpoint_path = trained_work_dir / "best.pth"
    image_path = trained_work_dir / "scenes/test/0001.jpg"
    assert_upstream_apis_match_predict(trained_work_dir / "config.py", checkpoint_path, image_path)
    inferencer = DetInferencer(weights=str(checkpoint_path), device="cpu", show_progress=False)
    assert_same_detections(inferencer(str(image_path))["predictions"][0], mmfruit.load(checkpoint_path)(image_path))


def test_upstream_apis_load_deployed_model_config(trained_work_dir, run_cli, monkeypatch):
    # The export tests cover the ONNX file.
    monkeypatch.setattr("mmfruit.export.deployment.export_detector", lambda *_: None)
    checkpoint_path = trained_work_dir / "best.pth"
    image_path = trained_work_dir / "scenes/test/0001.jpg"
    argv = ["onnxruntime", trained_work_dir / "config.py", checkpoint_path, image_path, "--work-dir", "deploy"]
    assert run_cli(*argv, entry=deploy_main)[0] == 0
    assert_upstream_apis_match_predict("deploy/model.py", checkpoint_path, image_path)


def test_upstream_test_script_runs_through_the_documented_line(trained_work_dir, run_cli):
    checkpoint_path = trained_work_dir / "best.pth"
    argv = [trained_work_dir / "config.py", checkpoint_path, "--work-dir", "upstream", "--show-dir", "drawn"]
    output = subprocess.check_output([sys.executable, "-m", "mmfruit.stack", "test", *argv], text=True)
    expected = json.loads(run_cli("test", checkpoint_path, "--data", trained_work_dir / "scenes", "--json")[1])
    assert ast.literal_eval(output.splitlines()[-1])["ap50"] == pytest.approx(expected["ap50"], abs=1e-4)
    assert expected["ap50"] > 0 and len(list(Path("upstream").glob("*/drawn/*.jpg"))) == expected["images"]


def test_upstream_train_script_trains_a_builtin_config(synthetic_dataset):
    import mmdet

    script_path = Path(mmdet.__file__).parent / ".mim/tools/train.py"
    options = [*TINY_ARGV, f"data_root={synthetic_dataset}", "train_cfg.max_epochs=1"]
    subprocess.run([sys.executable, script_path, find_config(TINY_MODEL), "--amp", *options], check=True)
    assert mmfruit.load(f"work_dirs/{TINY_MODEL}/best.pth").classes == ("ripe", "unripe")


def test_upstream_dataset_has_the_split_of_a_moved_run(run_tool):
    write_synthetic_dataset(Path("data"), seed=2, images=12)
    make_runner("data", "run", "fruitnet", train_cfg__max_epochs=1).train()
    work_dir = Path(shutil.move("run", "o'clock"))
    expected = [f"data/{name}" for name in json.loads((work_dir / "split.json").read_bytes())["test"]]
    run_tool("test", work_dir / "config.py", work_dir / "best.pth", "--out", "predictions.pkl")
    assert [sample["img_path"] for sample in pickle.loads(Path("predictions.pkl").read_bytes())] == expected

    # A split that was computed again would now differ.
    write_synthetic_dataset(Path("data"), seed=5, more=12)
    dataset = DATASETS.build(Config.fromfile(work_dir / "config.py").test_dataloader.dataset)
    assert [dataset.get_data_info(index)["img_path"] for index in range(len(dataset))] == expected
    runner = make_runner("data", "rerun", work_dir / "config.py")
    assert "split_file" not in str(runner.cfg.to_dict())
