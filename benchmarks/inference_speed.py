"""Images per second, from file to boxes: exports against Ultralytics' YOLO26n and MMDetection's `DetInferencer`.

    pip install ultralytics onnxslim
    python benchmarks/inference_speed.py CHECKPOINT... --large DIR_OF_12_MP_IMAGES --small DIR_OF_640_PX_IMAGES

The first checkpoint is compared with YOLO26n at 320, in the faster of its ONNX Runtime and OpenVINO formats.
YOLO26n has random weights, which do not affect its speed. Everything is float32, except for the `yolo` command, which
lets OpenVINO use bfloat16. The workloads are interleaved, and each result is the median of its rounds.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import cv2

import mmfruit
import ultralytics_baseline
from mmfruit.runtime.benchmark import describe_machine
from mmfruit.runtime.inputs import find_images
from mmfruit.utils.table import format_table
from timing import (
    Workload,
    build_stream_workload,
    decode_full_size,
    describe_reduced_decode_recall,
    detect_sequentially,
    measure_throughputs,
)

_DISABLE_TELEMETRY_CODE = "import sys; sys.modules['openvino_telemetry'] = None"
_MMFRUIT_MAIN_CODE = "from mmfruit.cli import main; sys.exit(main())"
_YOLO_MAIN_CODE = "from ultralytics.cfg import entrypoint; entrypoint()"
# The key of the baseline among the workloads.
_PEER = "peer"


def _write_image_sets(large_root: Path, small_root: Path, output_directory: Path) -> dict[str, list[Path]]:
    """Write one directory of images per size, and return their paths by the size's name."""
    image_sets = {}
    specifications = [("12 MP", large_root, 20), ("1280x960", large_root, 80), ("640 px", small_root, 100)]
    for name, source_root, num_images in specifications:
        image_directory = output_directory / name.replace(" ", "-")
        image_directory.mkdir()
        image_sets[name] = [image_directory / f"{index:03}.jpg" for index in range(num_images)]
        source_paths = islice(cycle(find_images([source_root])[0]), num_images)
        for output_path, source_path in zip(image_sets[name], source_paths, strict=True):
            if name == "1280x960":
                image = cv2.resize(decode_full_size(source_path), (1280, 960), interpolation=cv2.INTER_AREA)
                cv2.imwrite(str(output_path), image)
            else:
                shutil.copy(source_path, output_path)
    return image_sets


def _build_command_workload(code: str, *argv: object) -> Workload:
    command = [sys.executable, "-c", f"{_DISABLE_TELEMETRY_CODE}; {code}", *map(str, argv)]
    return partial(subprocess.run, command, check=True, capture_output=True)


def _measure_row(title: str, workloads: Mapping[str, Workload], num_images: int, rounds: int = 3) -> list[str]:
    """Return a table row: `title`, the peer's throughput, and each other workload's with its ratio to the peer's."""
    throughputs = measure_throughputs(workloads, num_images, rounds)
    peer_throughput = throughputs.pop(_PEER)
    row = [title, f"{peer_throughput:.2f}"]
    for throughput in throughputs.values():
        row += [f"{throughput:.2f}", f"{throughput / peer_throughput:.1f}x"]
    return row


def _compare_with_yolo(export_path: Path, image_sets: Mapping[str, list[Path]], work_dir: Path) -> list[list[str]]:
    with redirect_stdout(sys.stderr):
        yolo_path, yolo = ultralytics_baseline.export_fastest_untrained(work_dir, 320, image_sets["640 px"][:30])
    detectors = {backend: mmfruit.load(export_path, engine=backend) for backend in ("onnxruntime", "openvino")}
    yolo_options = [f"model={yolo_path}", "imgsz=320", "save=False", "task=detect", "verbose=False"]
    rows = [["", yolo_path.name, *(cell for backend in detectors for cell in (backend, "ratio"))]]
    workloads: dict[str, Workload]
    for name, image_paths in image_sets.items():
        directory = image_paths[0].parent
        num_images = len(image_paths)

        workloads = {
            backend: partial(detect_sequentially, detector, image_paths) for backend, detector in detectors.items()
        }
        workloads[_PEER] = partial(detect_sequentially, yolo, image_paths)
        rows.append(_measure_row(f"{name}, Python, one at a time", workloads, num_images))

        workloads = {
            backend: build_stream_workload(detector.stream, directory) for backend, detector in detectors.items()
        }
        workloads[_PEER] = build_stream_workload(yolo, directory, stream=True)
        rows.append(_measure_row(f"{name}, Python, directory", workloads, num_images))

        sources = [("one image", image_paths[0], 1), (f"directory of {num_images}", directory, num_images)]
        for source_name, source, image_count in sources:
            argv = ["predict", export_path, source, "--engine"]
            workloads = {backend: _build_command_workload(_MMFRUIT_MAIN_CODE, *argv, backend) for backend in detectors}
            workloads[_PEER] = _build_command_workload(_YOLO_MAIN_CODE, "predict", f"source={source}", *yolo_options)
            rows.append(_measure_row(f"{name}, command, {source_name}", workloads, image_count, rounds=1))
    return rows


def _compare_with_inferencer(checkpoint_path: Path, export_path: Path, image_paths: Sequence[Path]) -> list[list[str]]:
    from mmfruit.apis.inference import load_detector
    from mmfruit.export.deployment import build_upstream_config

    # isort: split
    # MMDetection's APIs can only be imported after the modules above have applied their patches.
    from mmdet.apis import DetInferencer

    checkpoint_detector = load_detector(checkpoint_path)
    model_name = checkpoint_detector.run_config["model_name"]
    cfg = build_upstream_config(checkpoint_detector)
    cfg.test_dataloader = {"dataset": {"pipeline": cfg.test_pipeline}}
    cfg.visualizer = {"type": "DetLocalVisualizer"}
    with redirect_stdout(sys.stderr):
        inferencer = DetInferencer(cfg, str(checkpoint_path), "cpu", palette="random", show_progress=False)
    detector = mmfruit.load(export_path)
    single_workloads: dict[str, Workload] = {
        "mmfruit": partial(detect_sequentially, detector, image_paths),
        _PEER: partial(detect_sequentially, inferencer, image_paths),
    }
    list_workloads: dict[str, Workload] = {
        "mmfruit": build_stream_workload(detector.stream, image_paths),
        _PEER: partial(inferencer, list(map(str, image_paths))),
    }
    return [
        _measure_row(f"{model_name}, one at a time", single_workloads, len(image_paths)),
        _measure_row(f"{model_name}, as a list", list_workloads, len(image_paths)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoints", nargs="+", type=Path)
    parser.add_argument("--large", type=Path, required=True)
    parser.add_argument("--small", type=Path, required=True)
    args = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_dir = Path(temporary_directory)
        image_sets = _write_image_sets(args.large, args.small, work_dir)
        export_paths = {path: work_dir / f"{index}.onnx" for index, path in enumerate(args.checkpoints)}
        for checkpoint_path, export_path in export_paths.items():
            _build_command_workload(_MMFRUIT_MAIN_CODE, "export", checkpoint_path, export_path)()

        first_export_path = export_paths[args.checkpoints[0]]
        print(format_table(_compare_with_yolo(first_export_path, image_sets, work_dir)))
        print(describe_reduced_decode_recall(first_export_path, find_images([args.large])[0]))

        rows = [["", "DetInferencer", "export", "ratio"]]
        for checkpoint_path, export_path in export_paths.items():
            rows += _compare_with_inferencer(checkpoint_path, export_path, image_sets["640 px"][:12])
        print(format_table(rows))


if __name__ == "__main__":
    main()
