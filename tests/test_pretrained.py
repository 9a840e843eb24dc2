import json
import runpy
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import mmfruit
from helpers import make_runner
from mmfruit.engine.checkpoint import read_checkpoint, write_checkpoint
from mmfruit.pretrained import resolve_weights_path


@pytest.mark.parametrize(("name", "expected_classes"), [("fruit", ("fruit",)), ("strawberry", ("ripe", "unripe"))])
def test_pretrained_checkpoint_and_export_are_one_small_model(synthetic_dataset, name, expected_classes):
    export_path = Path(resolve_weights_path(name, ".onnx"))
    checkpoint_path = Path(resolve_weights_path(name, ".pth"))
    assert export_path.stat().st_size + checkpoint_path.stat().st_size < 7e6
    image_path = synthetic_dataset / "train/0000.jpg"
    expected = mmfruit.load(checkpoint_path, device="cpu")(image_path, 0.01)
    actual = mmfruit.load(export_path, device="cpu")(image_path, 0.01)
    assert actual.classes == expected_classes
    assert len(actual) >= 3
    np.testing.assert_allclose(actual.boxes[:3], expected.boxes[:3], atol=0.5)
    np.testing.assert_allclose(actual.scores[:3], expected.scores[:3], atol=0.005)


def test_fruit_model_is_tested_on_all_classes_as_one(run_cli, synthetic_dataset):
    metrics = json.loads(run_cli("test", "fruit", "--data", synthetic_dataset, "--json")[1])
    assert list(metrics["classes"]) == ["fruit"]
    assert metrics["ap50"] > 0.5


def test_predict_names_checkpoint_whose_stored_value_fails_at_inference(run_cli, synthetic_dataset):
    checkpoint = read_checkpoint("strawberry")
    checkpoint["meta"]["mmfruit"]["detector"]["model"]["test_cfg"]["nms_pre"] = -1
    write_checkpoint(checkpoint, Path("edited.pth"))
    status, _, (message,) = run_cli("predict", "edited.pth", synthetic_dataset / "train/0000.jpg")
    assert status == 2
    assert message.startswith("mmfruit: edited.pth: ")


def test_pretrained_name_resolves_beside_directory_of_same_name(run_cli, synthetic_dataset):
    Path("strawberry").mkdir()
    status, stdout, (summary,) = run_cli("predict", "strawberry", synthetic_dataset / "test", "--tile", "--score", 0.2)
    assert status == 0
    results = [json.loads(line) for line in stdout.splitlines()]
    assert len(results) == 4
    assert all(result["detections"] for result in results)
    label_counts = Counter(detection["label"] for result in results for detection in result["detections"])
    assert f"{label_counts['ripe']} ripe, {label_counts['unripe']} unripe in 4 " in summary


def test_pretrained_model_fine_tunes_on_other_classes(mutable_dataset, tmp_path):
    classes = ["sound", "bruised", "rotten"]
    (mutable_dataset / "classes.txt").write_text("\n".join(classes))
    options = {"load_from": "strawberry", "classes": classes, "pretrained": True, "train_cfg__max_epochs": 1}
    make_runner(mutable_dataset, tmp_path / "run", "fruitnet", **options).train()
    initial_weights = read_checkpoint("strawberry")["state_dict"]
    final_weights = read_checkpoint(tmp_path / "run/best.pth")["state_dict"]
    stem_key = "backbone.timm_model.conv_stem.weight"
    assert torch.equal(initial_weights[stem_key].float(), final_weights[stem_key])
    assert mmfruit.load(tmp_path / "run/best.pth").classes == tuple(classes)


def test_pretrained_model_matches_its_model_card(run_cli, shared_directory):
    metrics = json.loads(run_cli("test", "strawberry", "--data", shared_directory / "data/strawberry", "--json")[1])
    card = Path(resolve_weights_path("strawberry", ".pth")).with_suffix(".md").read_text(encoding="utf-8")
    (cells,) = (line.split("|") for line in card.splitlines() if line.startswith("| all"))
    assert [100 * metrics["ap50"], 100 * metrics["ap"]] == pytest.approx([float(cells[3]), float(cells[4])], abs=0.2)


def test_average_checkpoints_writes_mean_weights_and_replaces_no_file(monkeypatch):
    script_path = str(Path(__file__).parents[1] / "tools/average_checkpoints.py")
    key = "bbox_head.predictors.0.bias"
    checkpoint = read_checkpoint("strawberry")
    for value in (1, 4):
        checkpoint["state_dict"][key].fill_(value)
        write_checkpoint(checkpoint, Path(f"{value}.pth"))
    monkeypatch.setattr("sys.argv", [script_path, "average.pth", "1.pth", "4.pth"])
    runpy.run_path(script_path)
    assert read_checkpoint("average.pth")["state_dict"][key].tolist() == [2.5] * 6
    with pytest.raises(SystemExit, match="already exists"):
        runpy.run_path(script_path)
