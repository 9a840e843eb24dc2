"""Ultralytics' models, in their best configuration for a CPU. Needs `pip install ultralytics onnxslim`."""

import os
import sys
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import onnx
import yaml

from mmfruit.utils.memory import keep_freed_memory
from timing import detect_sequentially, measure_throughputs

# Disable downloads and telemetry.
os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "ORT_DISABLE_TELEMETRY": "1"}
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
# Importing Ultralytics would otherwise set this to 1, which mmfruit's subprocesses would inherit.
os.environ.setdefault("OMP_NUM_THREADS", str(os.process_cpu_count()))

_BATCH_SIZE = 8
# A rectangular input keeps the image's aspect ratio.
_INPUT_SHAPES = ("square", "rectangular")


def load_model(weights_path: Path | str) -> Any:
    """Return the `ultralytics.YOLO` model of `weights_path`: a checkpoint, an export or a YAML definition."""
    import ultralytics

    # By default it leaves one core unused.
    ultralytics.utils.torch_utils.NUM_THREADS = os.process_cpu_count()
    return ultralytics.YOLO(weights_path, task="detect")


def train_model(
    initial_weights_path: Path,
    data_yaml_path: Path,
    work_dir: Path,
    input_size: int,
    minutes: float,
    validate_each_epoch: bool = True,
) -> None:
    """Train on the CPU, and write `weights/best.pt` under `work_dir`.

    Args:
        initial_weights_path: The checkpoint to start from.
        data_yaml_path: The `data.yaml` of a YOLO dataset.
        work_dir: The run's directory.
        input_size: The long edge of the input, in pixels.
        minutes: The time budget.
        validate_each_epoch: Whether to validate and save after every epoch, instead of only after the last.
    """
    # mmfruit's trainer sets the allocator this way, and this one benefits equally.
    keep_freed_memory()
    load_model(initial_weights_path).train(
        data=data_yaml_path,
        device="cpu",
        project=work_dir.parent,
        name=work_dir.name,
        exist_ok=True,
        imgsz=input_size,
        time=minutes / 60,
        batch=_BATCH_SIZE,
        # An optimizer step at every batch instead of every eighth, and a short warm-up, which a short run needs.
        nbs=_BATCH_SIZE,
        warmup_epochs=0.5,
        cache="ram",
        val=validate_each_epoch,
        save=validate_each_epoch,
        plots=False,
    )


def export_fastest(weights_path: Path, input_size: int, image_paths: Sequence[Path]) -> tuple[Path, Any]:
    """Export in float32 for ONNX Runtime and OpenVINO, with a square and with a rectangular input, and time each.

    Args:
        weights_path: The checkpoint. The exports are written beside it.
        input_size: The long edge of the input, in pixels.
        image_paths: The images to time the exports on.

    Returns:
        The path of the fastest, and a function that runs it on an image.
    """
    onnx_paths = [_export_onnx(weights_path, input_size, input_shape) for input_shape in _INPUT_SHAPES]
    export_paths = [*onnx_paths, *map(_convert_to_openvino, onnx_paths)]
    _force_openvino_float32()
    models = {str(path): partial(load_model(path), imgsz=input_size, verbose=False) for path in export_paths}
    workloads = {path: partial(detect_sequentially, model, image_paths) for path, model in models.items()}
    throughputs = measure_throughputs(workloads, len(image_paths), rounds=2)
    fastest_path = max(throughputs, key=throughputs.__getitem__)
    return Path(fastest_path), models[fastest_path]


def export_fastest_untrained(output_directory: Path, input_size: int, image_paths: Sequence[Path]) -> tuple[Path, Any]:
    """Export a float32 model with random weights, which do not affect its speed, in its fastest format.

    Args:
        output_directory: The directory for the checkpoint and its exports.
        input_size: The long edge of the input, in pixels.
        image_paths: The images to time the formats on.

    Returns:
        As `export_fastest`.
    """
    from ultralytics.nn.tasks import DetectionModel

    weights_path = output_directory / "yolo26n.pt"
    model = load_model("yolo26n.yaml")
    model.model = DetectionModel("yolo26n.yaml", nc=2, verbose=False)
    model.save(weights_path)
    return export_fastest(weights_path, input_size, image_paths)


def _export_onnx(weights_path: Path, input_size: int, input_shape: str) -> Path:
    onnx_path = load_model(weights_path).export(format="onnx", imgsz=input_size, dynamic=input_shape == "rectangular")
    return Path(onnx_path).replace(weights_path.with_name(f"{input_shape}.onnx"))


def _convert_to_openvino(onnx_path: Path) -> Path:
    """Convert an ONNX file, since Ultralytics' OpenVINO export needs `torch.jit.trace`, which PyTorch has removed."""
    import openvino

    model = openvino.Core().read_model(onnx_path)
    model_directory = onnx_path.with_name(f"{onnx_path.stem}_openvino_model")
    openvino.save_model(model, model_directory / "model.xml", compress_to_fp16=False)
    metadata = {entry.key: entry.value for entry in onnx.load_model(onnx_path).metadata_props}
    (model_directory / "metadata.yaml").write_text(yaml.safe_dump(metadata))
    return model_directory


@cache
def _force_openvino_float32() -> None:
    """Stop OpenVINO from using bfloat16 on a CPU that supports it."""
    import openvino

    compile_model = openvino.Core.compile_model

    def compile_in_float32(core: Any, model: Any, device_name: str, config: dict[str, str] | None = None) -> Any:
        return compile_model(core, model, device_name, (config or {}) | {"INFERENCE_PRECISION_HINT": "f32"})

    openvino.Core.compile_model = compile_in_float32
