"""Compare the time and memory of `mmfruit data check` with Ultralytics' scan of the same YOLO dataset.

    python benchmarks/data_check.py [DATA...] [--generated 5000 50000]

Each is timed as a whole process, on a YOLO copy of DATA or on generated 320x240 images with no splits.
Ultralytics' columns need `pip install ultralytics`. Its scan reads labels and headers; `data check` also decodes
and compares every image, and assigns the splits. Each runs twice, since both cache what they read.
The floor is a process that only reads the label files, and decodes the images at an eighth of their size on all cores.
"""

import argparse
import os
import tempfile
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np

from timing import format_markdown_table, measure_process

_PEER_SCRIPT = """
import sys, time, pathlib, yaml
from ultralytics.data.dataset import YOLODataset
data_root = pathlib.Path(sys.argv[1])
names = yaml.safe_load((data_root / "data.yaml").read_text())["names"]
start_time = time.perf_counter()
YOLODataset(str(data_root / "images"), data={"names": names, "channels": 3}, augment=False)
print(time.perf_counter() - start_time)
"""
_FLOOR_SCRIPT = """
import concurrent.futures, os, pathlib, sys, cv2
def read_files(paths):
    for path in paths:
        cv2.imread(path, cv2.IMREAD_REDUCED_COLOR_8) if path.suffix == ".jpg" else path.read_bytes()
paths = list(pathlib.Path(sys.argv[1]).rglob("*.*"))
thread_count = os.process_cpu_count()
with concurrent.futures.ThreadPoolExecutor(thread_count) as pool:
    list(pool.map(read_files, [paths[start::thread_count] for start in range(thread_count)]))
"""


def _generate_dataset(data_root: Path, num_images: int) -> None:
    """Write a YOLO dataset of random 320x240 images with four boxes each, and no splits."""
    rng = np.random.default_rng(num_images)
    noise = rng.integers(0, 24, (240, 320, 3), np.uint8)
    for name in ("images", "labels"):
        (data_root / name).mkdir(parents=True)
    for index in range(num_images):
        background = cv2.resize(rng.integers(0, 230, (6, 8, 3), np.uint8), (320, 240))
        cv2.imwrite(str(data_root / f"images/{index}.jpg"), background + noise, [cv2.IMWRITE_JPEG_QUALITY, 80])
        lines = (f"{rng.integers(2)} {x:.4f} {y:.4f} 0.1 0.1\n" for x, y in rng.uniform(0.1, 0.9, (4, 2)))
        (data_root / f"labels/{index}.txt").write_text("".join(lines))
    (data_root / "data.yaml").write_text("names: {0: ripe, 1: unripe}\n")


def _measure_dataset(data_root: Path) -> list[str]:
    """Return the table cells of mmfruit and, if it is installed, of Ultralytics."""
    check, second_check = (measure_process("-m", "mmfruit", "data", "check", data_root) for _ in range(2))
    floor = measure_process("-c", _FLOOR_SCRIPT, data_root)
    cells = [f"{run.seconds:.1f} s" for run in (floor, check, second_check)] + [f"{check.peak_mb:.0f} MB"]
    if not find_spec("ultralytics"):
        return [*cells, "-", "-", "-", "-"]
    peer, second_peer = (measure_process("-c", _PEER_SCRIPT, data_root) for _ in range(2))
    scan_seconds = float(peer.stdout.split()[-1])
    cells += [f"{peer.seconds:.1f} s", f"{second_peer.seconds:.1f} s", f"{peer.peak_mb:.0f} MB"]
    return [*cells, f"{scan_seconds:.1f} s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="*", type=Path)
    parser.add_argument("--generated", nargs="*", type=int, default=[5000, 50000], metavar="NUM_IMAGES")
    args = parser.parse_args()
    rows = []
    for source in [*args.data, *args.generated]:
        with tempfile.TemporaryDirectory() as temporary_directory:
            data_root = Path(temporary_directory, "data")
            os.environ["XDG_CACHE_HOME"] = temporary_directory
            if isinstance(source, Path):
                measure_process("-m", "mmfruit", "data", "convert", source, data_root, "--to", "yolo")
                name = source.name
            else:
                _generate_dataset(data_root, source)
                name = f"{source:,} generated"
            rows.append([name, *_measure_dataset(data_root)])
    peer_headers = ["Ultralytics", "Again", "Memory", "Its first scan alone"]
    headers = ["Dataset", "Floor", "`data check`", "Again", "Memory", *peer_headers]
    print(format_markdown_table(headers, rows))


if __name__ == "__main__":
    main()
