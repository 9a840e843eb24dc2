"""Measure the time and peak memory of every command, script and Python call, at 0.1, 1 and 10 times a size.

    python benchmarks/interfaces.py WORK_DIR [--only TEXT...] [--usual 500] [--sizes N...] [--rounds 1]

The size is the number of images or video frames. They are generated at 400x300, a size that nothing was tuned for.
Each case is a whole process, and uses a FruitNet that the first call trains on such images. `test` and `explain` take
the test split, which is a tenth of the images.
"""

import argparse
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np

from mmfruit.data.synthetic import draw_synthetic_image, write_synthetic_dataset
from mmfruit.runtime.benchmark import describe_machine
from synthetic_belt import write_video
from timing import ProcessMeasurement, format_markdown_table, measure_process

_IMAGE_SIZE = (400, 300)
_PAN_PIXELS_PER_FRAME = 10
_TOOLS_DIRECTORY = Path(__file__).parents[1] / "tools"
_STUDY_TOML = 'seeds = 1\nepochs = 1\nrows = ["fruitnet"]\n'
_SETUP_COMMANDS = (
    "-m mmfruit train fruitnet --data {data} --work-dir {work_dir}/model --epochs 6 --resume",
    "-m mmfruit export {checkpoint} {export}",
)
_FIXED_SIZE_COMMANDS = {
    "--help": "-m mmfruit --help",
    "models": "-m mmfruit models",
    "demo --minutes 0.5": "-m mmfruit demo --minutes 0.5 --work-dir {output}",
    "export": "-m mmfruit export {checkpoint} {output}/model.onnx",
    "tools/deploy.py": "{tools}/deploy.py onnxruntime fruitnet {checkpoint} {data}/val/0000.jpg --work-dir {output}",
}
_TRAIN_ARGUMENTS = "fruitnet --data {data} --work-dir {output} --cfg-options train_cfg.max_epochs=1"
_SIZING_ARGUMENTS = "--line 150,0,150,300 --line 250,0,250,300 --pixels-per-mm 1 --size-bands 30,50"
_VARIABLE_SIZE_COMMANDS = {
    "data check --html": "-m mmfruit data check {data} --html {output}/page.html",
    "data check --weights": "-m mmfruit data check {data} --weights {export} --html {output}/page.html",
    "data select": "-m mmfruit data select {data} --count 20 --out {output}",
    "data select --weights": "-m mmfruit data select {data} --count 20 --out {output} --weights {export}",
    "data convert": "-m mmfruit data convert {data} {output} --to coco",
    "train, 1 epoch": f"-m mmfruit train {_TRAIN_ARGUMENTS}",
    "tools/train.py, 1 epoch": f"{{tools}}/train.py {_TRAIN_ARGUMENTS}",
    "study, 1 epoch": "-m mmfruit study {data}.toml --data {data} --work-dir {output}",
    "test, checkpoint": "-m mmfruit test {checkpoint} --data {data} --work-dir {output}",
    "test --draw, export": "-m mmfruit test {export} --data {data} --work-dir {output} --draw {output}/drawn",
    "test --manual-counts": (
        "-m mmfruit test {export} --data {data}/test --manual-counts {data}.csv --work-dir {output}"
    ),
    "tools/test.py": "{tools}/test.py fruitnet {checkpoint} --data {data} --work-dir {output}",
    "export --int8": "-m mmfruit export {checkpoint} {output}/model.onnx --int8 --data {data}",
    "predict, checkpoint": "-m mmfruit predict {checkpoint} {data} --out {output}/fruit.csv",
    "predict, export": "-m mmfruit predict {export} {data} --out {output}/fruit.csv",
    "predict fruit": "-m mmfruit predict fruit {data} --out {output}/fruit.csv",
    "predict --counts": "-m mmfruit predict {export} {data} --counts {output}/counts.csv",
    "predict --draw": "-m mmfruit predict {export} {data} --draw {output}",
    "floor of predict --draw": "{work_dir}/drawing_floor.py {export} {data} {output}",
    "explain": "-m mmfruit explain {checkpoint} {data}/test --out {output}",
    "benchmark": "-m mmfruit benchmark {export} {data} --runs {num_images}",
    "count": "-m mmfruit count {export} {data}.mp4 --line 200,0,200,300 --out {output}/fruit.csv",
    "count --size-bands": f"-m mmfruit count {{export}} {{data}}.mp4 {_SIZING_ARGUMENTS} --out {{output}}/fruit.csv",
    "serve, one client": "{work_dir}/serve_client.py {export} {data}",
    "Python, one by one": "{work_dir}/python_api.py {export} {data} each",
    "Python, stream": "{work_dir}/python_api.py {export} {data} stream",
}
_PYTHON_API_SCRIPT = """
import sys, pathlib, mmfruit
_, weights_path, data_root, mode = sys.argv
detector = mmfruit.load(weights_path)
image_paths = pathlib.Path(data_root).rglob("*.jpg")
for detections in detector.stream(data_root) if mode == "stream" else map(detector, image_paths):
    list(detections)
"""
# Detects, and writes one image at the size and quality of `--draw` for each input. It neither decodes again nor draws.
_DRAWING_FLOOR_SCRIPT = """
import concurrent.futures, itertools, os, pathlib, sys, cv2, mmfruit
_, weights_path, data_root, output_directory = sys.argv
os.makedirs(output_directory)
image = cv2.imread(next(pathlib.Path(data_root).rglob("*.jpg")))
def write_image(index, _detections):
    cv2.imwrite(f"{output_directory}/{index}.jpg", cv2.resize(image, (1280, 960)), [cv2.IMWRITE_JPEG_QUALITY, 90])
with concurrent.futures.ThreadPoolExecutor(os.process_cpu_count()) as pool:
    list(pool.map(write_image, itertools.count(), mmfruit.load(weights_path).stream(data_root), buffersize=4))
"""
# The peak memory of a process includes that of the children that it waited for.
_SERVE_CLIENT_SCRIPT = """
import contextlib, http.client, pathlib, re, subprocess, sys
_, weights_path, data_root = sys.argv
command = [sys.executable, "-m", "mmfruit", "serve", weights_path, "--port", "0"]
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, contextlib.ExitStack() as cleanup:
    cleanup.callback(server.terminate)
    first_line = server.stderr.readline()
    address = re.search(r"http://(127.0.0.1:[0-9]+)", first_line) or sys.exit(first_line)
    connection = cleanup.enter_context(contextlib.closing(http.client.HTTPConnection(address[1])))
    for image_path in pathlib.Path(data_root).rglob("*.jpg"):
        connection.request("POST", "/detect", image_path.read_bytes())
        response = connection.getresponse()
        body = response.read()
        assert response.status == 200, body
"""
# By name, the files in the work directory that the commands read.
_SUPPORT_FILES = {
    "python_api.py": _PYTHON_API_SCRIPT,
    "serve_client.py": _SERVE_CLIENT_SCRIPT,
    "drawing_floor.py": _DRAWING_FLOOR_SCRIPT,
}


def _generate_panning_frames(num_frames: int) -> Iterator[np.ndarray]:
    """Yield BGR frames that pan across a row of synthetic images."""
    rng = np.random.default_rng(0)
    width, _ = _IMAGE_SIZE
    right_image = draw_synthetic_image(rng, *_IMAGE_SIZE)[0]
    for frame_index in range(num_frames):
        offset = frame_index * _PAN_PIXELS_PER_FRAME % width
        if offset == 0:
            left_image = right_image
            right_image = draw_synthetic_image(rng, *_IMAGE_SIZE)[0]
            image_pair = np.hstack([left_image, right_image])
        yield np.ascontiguousarray(image_pair[:, offset : offset + width, ::-1])


def _write_manual_counts(image_directory: Path, output_path: Path) -> None:
    """Write a spreadsheet with the number of rows in each YOLO label file of `image_directory`."""
    label_paths = sorted(image_directory.glob("*.txt"))
    rows = [f"{path.stem}.jpg,{len(path.read_bytes().splitlines())}\n" for path in label_paths]
    output_path.write_text("image,total\n" + "".join(rows), encoding="utf-8")


def _prepare_inputs(work_dir: Path, num_images: int) -> Path:
    """Return the root of a dataset, after writing what is missing of it, its video, study file and manual counts."""
    data_root = work_dir / f"synthetic-{num_images}"
    if not data_root.exists():
        split_sizes = {"train": num_images * 8 // 10, "val": num_images // 10, "test": num_images // 10}
        write_synthetic_dataset(data_root, num_images, _IMAGE_SIZE, **split_sizes)
        write_video(data_root.with_suffix(".mp4"), _generate_panning_frames(num_images), _IMAGE_SIZE)
        data_root.with_suffix(".toml").write_text(_STUDY_TOML, encoding="utf-8")
    if not data_root.with_suffix(".csv").exists():
        _write_manual_counts(data_root / "test", data_root.with_suffix(".csv"))
    return data_root


def _measure_command(command_template: str, work_dir: Path, num_images: int) -> ProcessMeasurement:
    output_directory = work_dir / "output"
    placeholders = {
        "work_dir": work_dir,
        "output": output_directory,
        "tools": _TOOLS_DIRECTORY,
        "data": _prepare_inputs(work_dir, num_images),
        "num_images": num_images,
        "checkpoint": work_dir / "model" / "best.pth",
        "export": work_dir / "model" / "model.onnx",
    }
    shutil.rmtree(output_directory, ignore_errors=True)
    return measure_process(*(argument.format_map(placeholders) for argument in command_template.split()))


def _format_cells(rounds: list[list[ProcessMeasurement]], size_count: int) -> list[str]:
    """Return the median time at each size, and the peak memory. Each of `rounds` has one measurement per size."""
    runs_by_size = list(zip(*rounds, strict=True))
    durations = [median(run.seconds for run in runs) for runs in runs_by_size]
    time_cells = [f"{seconds:.2f}" if seconds < 1 else f"{seconds:.1f}" for seconds in durations]
    memory_cell = ", ".join(f"{max(run.peak_mb for run in runs):.0f}" for runs in runs_by_size)
    return [*time_cells, *[""] * (size_count - len(time_cells)), memory_cell]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work_dir", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="run the cases whose name contains one")
    parser.add_argument(
        "--usual", type=int, default=500, metavar="NUM_IMAGES", help="the middle one of the three sizes"
    )
    parser.add_argument("--sizes", nargs="+", type=int, metavar="NUM_IMAGES", help="run these sizes, not the three")
    parser.add_argument("--rounds", type=int, default=1, help="report the median of this many interleaved runs")
    args = parser.parse_args()
    work_dir = args.work_dir
    work_dir.mkdir(exist_ok=True)
    for name, content in _SUPPORT_FILES.items():
        (work_dir / name).write_text(content, encoding="utf-8")
    if not (work_dir / "model" / "model.onnx").exists():
        for command_template in _SETUP_COMMANDS:
            _measure_command(command_template, work_dir, args.usual)

    print(describe_machine(), file=sys.stderr)
    image_counts = args.sizes or [args.usual // 10, args.usual, args.usual * 10]
    commands = _FIXED_SIZE_COMMANDS | _VARIABLE_SIZE_COMMANDS
    names = [name for name in commands if any(substring in name for substring in args.only)]
    runs_by_name: dict[str, list[list[ProcessMeasurement]]] = {name: [] for name in names}
    for name in names * args.rounds:
        print(name, file=sys.stderr)
        case_counts = image_counts if name in _VARIABLE_SIZE_COMMANDS else image_counts[:1]
        runs_by_name[name].append([_measure_command(commands[name], work_dir, count) for count in case_counts])
    rows = [[name, *_format_cells(runs, len(image_counts))] for name, runs in runs_by_name.items()]
    headers = ["", *(f"Seconds: {num_images:,} images" for num_images in image_counts), "Peak MB"]
    print(format_markdown_table(headers, rows))


if __name__ == "__main__":
    main()
