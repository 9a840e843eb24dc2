import json
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from mmdet.registry import TRANSFORMS
from mmfruit.configs import find_deploy_config

import mmfruit
from helpers import TINY_MODEL, make_detections
from mmfruit.apis.inference import load_detector
from mmfruit.cli.scripts import deploy_main
from mmfruit.data.loader import load_dataset
from mmfruit.datasets import LoadPhoto
from mmfruit.export import deployment, exporter, quantization
from mmfruit.export.tracing import build_export_metadata
from mmfruit.export.verification import compute_matched_fraction
from mmfruit.runtime.backends import list_installed_backends
from mmfruit.runtime.onnx_metadata import read_export

requires_onnxruntime = pytest.mark.skipif("onnxruntime" not in list_installed_backends(), reason="needs ONNX Runtime")
STORED_EXPORT = Path(__file__).parents[1] / "stored/format-1/fruitnet.onnx"
STORED_CHECKPOINT = STORED_EXPORT.with_suffix(".pth")


@pytest.fixture
def skip_tracing(exported_model_path, monkeypatch):
    """Exporting the trained checkpoint reuses the graph that the session has traced."""
    monkeypatch.setattr(exporter, "trace_model", lambda *_: onnx.load_model(exported_model_path))


@pytest.mark.parametrize(("score", "expected_fraction"), [(1, 1), (0.9, 0)])
def test_matched_fraction_accepts_shifted_box_only_at_saturated_score(score, expected_fraction):
    reference = make_detections([("ripe", score, 0, 0, 50, 50)])
    shifted = make_detections([("ripe", score, 4, 0, 50, 50)])
    assert compute_matched_fraction(reference, shifted) == expected_fraction


def test_export_has_metrics_of_checkpoint(trained_work_dir, exported_model_path, run_cli):
    argv = ["--data", trained_work_dir / "scenes", "--json"]
    expected = json.loads(run_cli("test", trained_work_dir / "best.pth", *argv)[1])
    actual = json.loads(run_cli("test", exported_model_path, *argv)[1])
    assert expected["ap50"] > 0.3
    for key in ("ap50", "ap", "f1", "score_threshold", "parameters", "macs", "nms"):
        assert actual[key] == pytest.approx(expected[key], abs=0.003)


def test_export_rejects_differing_output_and_keeps_old_file(trained_work_dir, run_cli, monkeypatch, skip_tracing):
    def build_wrong_metadata(*args):
        return replace(build_export_metadata(*args), bgr_to_rgb=False)

    monkeypatch.setattr(exporter, "build_export_metadata", build_wrong_metadata)
    shutil.copy(STORED_EXPORT, "model.onnx")
    status, _, (message,) = run_cli("export", trained_work_dir / "best.pth", "model.onnx")
    assert status == 2
    assert "differs" in message
    assert [path.read_bytes() for path in Path().iterdir()] == [STORED_EXPORT.read_bytes()]


def write_foreign_model(path):
    model = onnx.load_model(STORED_EXPORT)
    model.ClearField("metadata_props")
    onnx.save_model(model, path)


def write_read_only_export(path):
    shutil.copy(STORED_EXPORT, path)
    path.chmod(0o444)


@pytest.mark.parametrize(
    "write_file", [write_foreign_model, write_read_only_export, lambda path: path.write_text("notes")]
)
def test_export_keeps_file_that_is_not_its_own_writable_output(run_cli, write_file):
    path = Path("model.onnx")
    write_file(path)
    expected = path.read_bytes()
    status, _, (message,) = run_cli("export", STORED_CHECKPOINT, path)
    assert status == 2
    assert "model.onnx" in message
    assert "--overwrite" in message
    assert path.read_bytes() == expected


@pytest.mark.parametrize(
    ("write_file", "flags"),
    [(write_foreign_model, ["--overwrite"]), (lambda path: shutil.copy(STORED_EXPORT, path), [])],
    ids=["overwrite", "own"],
)
def test_export_replaces_own_output_or_with_overwrite(trained_work_dir, run_cli, skip_tracing, write_file, flags):
    write_file(Path("model.onnx"))
    status, _, messages = run_cli("export", trained_work_dir / "best.pth", "model.onnx", *flags)
    assert status == 0
    assert int(re.search(r"on (\d+) boxes", messages[-1])[1]) == 40
    assert read_export("model.onnx")[1].config["model_name"] == TINY_MODEL


@pytest.mark.parametrize(
    ("argv", "cause"),
    [(["best.pth"], "ends in .onnx"), (["a.onnx", "--int8"], "both or neither")],
    ids=["name", "int8"],
)
def test_export_rejects_invalid_arguments(run_cli, argv, cause):
    status, _, (message,) = run_cli("export", STORED_CHECKPOINT, *argv)
    assert status == 2
    assert cause in message


def test_export_metadata_matches_pipeline_by_class(monkeypatch):
    class CustomLoader(LoadPhoto):
        pass

    monkeypatch.setitem(TRANSFORMS.module_dict, "CustomLoader", CustomLoader)
    checkpoint = torch.load(STORED_CHECKPOINT)
    load_step, resize_step, pack_step = checkpoint["meta"]["mmfruit"]["detector"]["test_pipeline"]
    load_step["type"] = "CustomLoader"
    pack_step["type"] = "mmdet.PackDetInputs"
    torch.save(checkpoint, "custom.pth")
    detector = load_detector("custom.pth")
    assert build_export_metadata(detector, "custom.pth").input_size == resize_step["size"]

    detector.pipeline.transforms.insert(2, TRANSFORMS.build({"type": "RandomBrightness", "gain": 2}))
    with pytest.raises(mmfruit.InputError, match=r"test_pipeline .* got .*RandomBrightness"):
        build_export_metadata(detector, "custom.pth")


def test_export_without_mmdeploy_prints_install_command(run_cli, monkeypatch):
    for name in [name for name in sys.modules if name.startswith(("mmdeploy", "mmfruit.export"))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "mmdeploy", None)
    status, _, (message,) = run_cli("export", STORED_CHECKPOINT, "model.onnx")
    assert status == 2
    assert message.endswith("pip install --no-deps mmdeploy==1.3.1")


def test_rewriter_replaces_imported_references_and_restores_them():
    from mmdeploy.core import RewriterContext
    from mmdet.structures.bbox import transforms
    from mmengine import Config

    from mmfruit.export.tracing import Codebase, import_codebase

    import_codebase(Codebase.MMDET)
    original = transforms.distance2bbox
    namespace = {"distance2bbox": original}
    with RewriterContext(Config.fromfile(find_deploy_config("onnxruntime")), backend="onnxruntime"):
        assert namespace["distance2bbox"].__module__.startswith("mmdeploy")
    assert namespace["distance2bbox"] is original
    assert transforms.distance2bbox is original


@requires_onnxruntime
def test_int8_export_is_smaller_and_reports_accuracy(
    trained_work_dir, exported_model_path, run_cli, monkeypatch, skip_tracing
):
    monkeypatch.setattr(quantization, "_MAX_CALIBRATION_IMAGES", 16)
    monkeypatch.setattr(quantization, "_SCHEMES", quantization._SCHEMES[1:2])
    data_argv = ["--data", trained_work_dir / "scenes"]
    status, _, messages = run_cli("export", trained_work_dir / "best.pth", "int8.onnx", "--int8", *data_argv)
    assert status == 0
    assert "INT8 takes val AP50" in messages[-1]
    assert Path("int8.onnx").stat().st_size < 0.7 * exported_model_path.stat().st_size
    metrics = json.loads(run_cli("test", "int8.onnx", *data_argv, "--json")[1])
    assert "int8" in metrics["device"]
    assert metrics["ap50"] > 0.3


@requires_onnxruntime
def test_int8_export_rejects_large_accuracy_drop(trained_work_dir, exported_model_path, monkeypatch):
    constant_inputs = [{"input": np.zeros((1, 3, 128, 128), np.float32)}]
    monkeypatch.setattr(quantization, "_iter_calibration_inputs", lambda *_: iter(constant_inputs))
    monkeypatch.setattr(quantization, "_SCHEMES", quantization._SCHEMES[:1])
    path = Path(shutil.copy(exported_model_path, "model.onnx"))
    with pytest.raises(mmfruit.InputError, match="none was written"):
        quantization.quantize_and_validate(path, load_dataset(trained_work_dir / "scenes"), "best.pth")
    assert path.read_bytes() == exported_model_path.read_bytes()


@requires_onnxruntime
def test_deploy_output_runs_in_mmdeploy_inference(trained_work_dir, run_cli):
    from mmdeploy.apis import inference_model

    image_path = next((trained_work_dir / "scenes").rglob("*.jpg"))
    deploy_config_path = find_deploy_config("onnxruntime")
    argv = [deploy_config_path, trained_work_dir / "config.py", trained_work_dir / "best.pth", image_path]
    status, stdout, _ = run_cli(*argv, "--work-dir", "out", "--dump-info", entry=deploy_main)
    assert (status, stdout) == (0, f"{Path('out/end2end.onnx')}\n")
    assert json.loads(Path("out/deploy.json").read_text())["models"][0]["net"] == "end2end.onnx"

    (sample,) = inference_model("out/model.py", str(deploy_config_path), ["out/end2end.onnx"], str(image_path), "cpu")
    expected = mmfruit.load(trained_work_dir / "best.pth")(image_path)
    assert len(expected)
    assert sample.pred_instances.labels.tolist() == expected.class_ids.tolist()
    assert sample.pred_instances.bboxes.numpy() == pytest.approx(expected.boxes, abs=0.1)


def test_deploy_passes_input_shapes_to_tensorrt(trained_work_dir, run_cli, monkeypatch):
    backend_configs = []
    monkeypatch.setattr(deployment, "export_detector", lambda *_: None)
    monkeypatch.setattr(deployment, "to_backend", lambda *args, device: backend_configs.append(args[-1].backend_config))
    image_path = next((trained_work_dir / "scenes").rglob("*.jpg"))
    argv = ["tensorrt-fp16", TINY_MODEL, trained_work_dir / "best.pth", image_path]
    assert "--device cuda" in run_cli(*argv, entry=deploy_main)[2][0]
    assert run_cli(*argv, "--device", "cuda", entry=deploy_main)[0] == 0
    (backend_config,) = backend_configs
    assert backend_config.common_config.fp16_mode
    assert list(backend_config.model_inputs[0].input_shapes.input.values()) == [[1, 3, 128, 128]] * 3
