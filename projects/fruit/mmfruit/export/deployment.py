"""The files that MMDeploy's `tools/deploy.py` writes to its work directory."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from mmdeploy.apis.utils import to_backend
from mmdeploy.backend.sdk.export_info import export2SDK
from mmengine import Config

from mmfruit.apis.inference import TorchDetector
from mmfruit.configs import find_deploy_config
from mmfruit.engine.config.dump import build_inference_config, format_config, is_generated_config, write_config_file
from mmfruit.errors import InputError
from mmfruit.export.exporter import export_detector
from mmfruit.media.resize import get_input_shape
from mmfruit.runtime.onnx_metadata import INPUT, is_export
from mmfruit.utils.atomic_write import atomic_write
from mmfruit.utils.output_guard import validate_output_file

# The values of `backend_config.type`. The first two read the ONNX file itself.
_BACKENDS = ("onnxruntime", "openvino", "tensorrt")
# The model's config, for MMDeploy's and MMDetection's Python APIs.
_MODEL_CONFIG_FILE = "model.py"
# The files of MMDeploy's SDK, each with a key that its format always has.
_SDK_FILE_KEYS = {"deploy.json": "models", "pipeline.json": "pipeline", "detail.json": "codebase_config"}


def read_deploy_config(name: str, device: str) -> Config:
    """Read the built-in deploy config `name`, or the file of that path, and check that it suits `device`."""
    config_path = find_deploy_config(name)
    try:
        cfg = Config.fromfile(config_path)
        backend = cfg.backend_config.type
        missing_keys = {"save_file", "opset_version"} - cfg.onnx_config.keys()
    except Exception as error:  # A config is a program, and can raise anything.
        raise InputError(config_path, f"cannot be read as a deploy config: {type(error).__name__}: {error}") from None
    if missing_keys:
        raise InputError(config_path, f"onnx_config.{min(missing_keys)} is not set")
    if backend not in _BACKENDS:
        raise InputError(config_path, f"backend_config.type must be one of {', '.join(_BACKENDS)}, got {backend!r}")
    if backend == "tensorrt" and not device.startswith("cuda"):
        raise InputError(config_path, f"TensorRT needs --device cuda, got {device}")
    if cfg.onnx_config.get("input_shape"):
        raise InputError(config_path, "onnx_config.input_shape must be None, because the model has its own")
    return cfg


def validate_deploy_outputs(work_dir: Path, deploy_cfg: Config, dump_info: bool, overwrite: bool) -> None:
    """Raise `InputError` if `deploy_detector` would replace a file in `work_dir` that it did not write.

    Args:
        work_dir: The output directory.
        deploy_cfg: What `read_deploy_config` returns.
        dump_info: Whether the SDK's files will be written.
        overwrite: Allow replacing any file, as `--overwrite` does.
    """
    onnx_path = work_dir / deploy_cfg.onnx_config.save_file
    outputs: dict[Path, Callable[[Path], bool]] = {
        onnx_path: is_export,
        work_dir / _MODEL_CONFIG_FILE: is_generated_config,
    }
    if deploy_cfg.backend_config.type == "tensorrt":
        outputs[onnx_path.with_suffix(".engine")] = lambda _: is_generated_config(work_dir / _MODEL_CONFIG_FILE)
    if dump_info:
        outputs |= {work_dir / name: partial(_is_sdk_file, key) for name, key in _SDK_FILE_KEYS.items()}
    for path, is_own_output in outputs.items():
        validate_output_file(path, is_own_output, overwrite)


def _is_sdk_file(key: str, path: Path) -> bool:
    return is_generated_config(path.with_name(_MODEL_CONFIG_FILE)) and f'"{key}"'.encode() in path.read_bytes()


def deploy_detector(
    detector: TorchDetector,
    checkpoint_path: Path,
    image_path: Path,
    deploy_cfg: Config,
    work_dir: Path,
    device: str,
    dump_info: bool,
) -> Path:
    """Write the ONNX file, `model.py`, and the files that the backend and the SDK need.

    Args:
        detector: The detector to export.
        checkpoint_path: Its checkpoint, which errors and the SDK's files name.
        image_path: An image on which the export must match `detector`.
        deploy_cfg: What `read_deploy_config` returns.
        work_dir: The output directory.
        device: The device that the backend will run on.
        dump_info: Whether to write the SDK's files.

    Returns:
        The ONNX file's path.
    """
    onnx_path = work_dir / deploy_cfg.onnx_config.save_file
    export_detector(detector, checkpoint_path, onnx_path, deploy_cfg, [detector.read(image_path)])
    write_config_file(work_dir / _MODEL_CONFIG_FILE, format_config(build_upstream_config(detector)))
    if deploy_cfg.backend_config.type == "tensorrt":
        _build_tensorrt_engine(detector, onnx_path, deploy_cfg, device)
    if dump_info:
        _write_sdk_files(detector, checkpoint_path, deploy_cfg, work_dir, device)
    return onnx_path


def build_upstream_config(detector: TorchDetector) -> Config:
    """Return the config of `detector` for MMDeploy's and MMDetection's inference APIs."""
    return build_inference_config(detector.cfg, detector.score, ["mmfruit.export"])


def _build_tensorrt_engine(detector: TorchDetector, onnx_path: Path, deploy_cfg: Config, device: str) -> None:
    size = detector.input_size
    _, min_size = get_input_shape(size, 1, size, detector.keep_ratio)
    typical_width, typical_height = get_input_shape(4, 3, size, detector.keep_ratio)
    max_size, _ = get_input_shape(1, 1, size, detector.keep_ratio)
    input_shapes = {
        "min_shape": [1, 3, min_size, min_size],
        "opt_shape": [1, 3, typical_height, typical_width],
        "max_shape": [1, 3, max_size, max_size],
    }
    deploy_cfg.backend_config.setdefault("model_inputs", [{"input_shapes": {INPUT: input_shapes}}])
    to_backend("tensorrt", [str(onnx_path)], str(onnx_path.parent), deploy_cfg, device=device)


def _write_sdk_files(
    detector: TorchDetector, checkpoint_path: Path, deploy_cfg: Config, work_dir: Path, device: str
) -> None:
    model_cfg = build_upstream_config(detector)
    # The SDK implements MMDetection's transforms only.
    resize = {"type": "Resize", "scale": (detector.input_size, detector.input_size), "keep_ratio": detector.keep_ratio}
    model_cfg.test_pipeline = [{"type": "LoadImageFromFile"}, resize, {"type": "PackDetInputs"}]
    with TemporaryDirectory() as temporary_directory:
        export2SDK(deploy_cfg, model_cfg, temporary_directory, pth=checkpoint_path.name, device=device)
        for name in _SDK_FILE_KEYS:
            with atomic_write(work_dir / name) as temporary_path:
                shutil.copyfile(Path(temporary_directory, name), temporary_path)
