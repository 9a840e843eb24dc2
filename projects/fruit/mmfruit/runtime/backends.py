"""ONNX Runtime and OpenVINO, behind one interface."""

import os
import platform
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from types import ModuleType
from typing import NamedTuple

import numpy as np

from mmfruit.errors import InputError
from mmfruit.media.image_io import get_decoder_count
from mmfruit.utils.threads import get_thread_count

# Maps named inputs to the graph's outputs. Thread-safe.
type InferenceFunction = Callable[[dict[str, np.ndarray]], Sequence[np.ndarray]]

_FIRST_CALL_LOCK = threading.Lock()


class Backend(NamedTuple):
    """An inference library, "onnxruntime" or "openvino", and the device that it runs on."""

    name: str
    device: str

    def compile_model(self, model: bytes, throughput_mode: bool) -> InferenceFunction:
        """Prepare a model for inference on `get_thread_count()` threads.

        Args:
            model: A serialized ONNX model.
            throughput_mode: Divide the threads among concurrent calls: more images per second, at a higher latency.

        Returns:
            The function that runs the model.
        """
        if self.name == "openvino":
            return serialize_first_call(_compile_with_openvino(model, throughput_mode))
        return serialize_first_call(_compile_with_onnxruntime(model, throughput_mode, self.device))


def serialize_first_call(infer: InferenceFunction) -> InferenceFunction:
    """Return `infer` with a lock around its first call.

    OpenVINO's bindings initialize C++ statics in that call, and deadlock with the GIL if two threads make it.
    """
    first_call_done = threading.Event()

    def infer_with_lock(inputs: dict[str, np.ndarray]) -> Sequence[np.ndarray]:
        if not first_call_done.is_set():
            with _FIRST_CALL_LOCK:
                if not first_call_done.is_set():
                    outputs = infer(inputs)
                    first_call_done.set()
                    return outputs
        return infer(inputs)

    return infer_with_lock


def import_onnxruntime() -> ModuleType:
    """Return the `onnxruntime` module, with its telemetry disabled."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def import_openvino() -> ModuleType:
    """Return the `openvino` module, without its model converter, which starts a telemetry client on import."""
    if "openvino" not in sys.modules:
        sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
        try:
            __import__("openvino")
        finally:
            del sys.modules["openvino.tools.ovc"]
    return sys.modules["openvino"]


def list_installed_backends() -> list[str]:
    """Return the names of the installed backends, ONNX Runtime first. Raise `InputError` if there is none."""
    if names := [name for name in ("onnxruntime", "openvino") if find_spec(name)]:
        return names
    raise InputError("export", "needs an inference backend: pip install onnxruntime, or pip install openvino")


def select_backend(name: str | None, device: str | None, precision: str) -> Backend:
    """Choose the backend for an export.

    Args:
        name: "onnxruntime" or "openvino". None selects the faster one.
        device: "cpu", "cuda" or "cuda:N". None selects CUDA if ONNX Runtime was built with it.
        precision: The export's, "float32" or "int8".

    Returns:
        An installed backend that supports `device`.
    """
    installed_names = list_installed_backends()
    if name not in {None, *installed_names}:
        raise InputError(f"engine {name}", f"not installed; expected {' or '.join(installed_names)}")
    if device != "cpu" and name != "openvino" and "onnxruntime" in installed_names and _has_cuda_build():
        return Backend("onnxruntime", device or "auto")
    if device not in {None, "cpu"}:
        raise InputError(f"device {device}", "an export runs on cpu, or on cuda with onnxruntime-gpu installed")
    # In float32 the two are equally fast, and OpenVINO takes longer to start.
    is_openvino_faster = precision == "int8" and platform.machine() in {"x86_64", "AMD64"}
    default_name = installed_names[-1] if is_openvino_faster else installed_names[0]
    return Backend(name or default_name, "cpu")


def _has_cuda_build() -> bool:
    return "CUDAExecutionProvider" in import_onnxruntime().get_available_providers()


def _compile_with_onnxruntime(model: bytes, throughput_mode: bool, device: str) -> InferenceFunction:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    # Errors reach the caller as exceptions, so logging them would print each twice.
    options.log_severity_level = 4
    # The pool counts one calling thread as its own.
    extra_caller_count = get_decoder_count() - 1 if throughput_mode else 0
    options.intra_op_num_threads = get_thread_count() - extra_caller_count
    # Idle threads would spin while the next image is decoded.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    device_index = device.partition(":")[2] or "0"
    gpu_providers = [] if device == "cpu" else [("CUDAExecutionProvider", {"device_id": device_index})]
    session = onnxruntime.InferenceSession(model, options, providers=[*gpu_providers, "CPUExecutionProvider"])
    if device.startswith("cuda") and "CUDAExecutionProvider" not in session.get_providers():
        raise InputError(f"device {device}", "ONNX Runtime could not initialize it")
    return lambda inputs: session.run(None, inputs)


def _compile_with_openvino(model: bytes, throughput_mode: bool) -> InferenceFunction:
    core = import_openvino().Core()
    properties = {
        # The default is bfloat16 where the CPU has it, which shifts boxes.
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": get_thread_count(),
        "ENABLE_CPU_PINNING": False,
    }
    if throughput_mode:
        properties["NUM_STREAMS"] = str(get_decoder_count())
    else:
        properties["PERFORMANCE_HINT"] = "LATENCY"
    compiled_model = core.compile_model(core.read_model(model), "CPU", properties)
    thread_state = threading.local()

    def infer(inputs: dict[str, np.ndarray]) -> Sequence[np.ndarray]:
        if not hasattr(thread_state, "request"):
            thread_state.request = compiled_model.create_infer_request()
        return thread_state.request.infer(inputs).to_tuple()

    return infer
