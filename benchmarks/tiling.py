"""The accuracy of tiling on 12 MP wide shots, and the cost of automatic tiling on images that do not need it.

    python benchmarks/tiling.py WEIGHTS DATA [--wide-shots SOURCE...] [--close-ups SOURCE...] [--sahi]

The 12 MP images are made from DATA's test images: mosaics at their own size, and each one enlarged.

`--sahi` needs `pip install ultralytics onnxslim sahi`. SAHI runs YOLO26n in its fastest format, on tiles of the same
size and on the whole image. That model has random weights and detects nothing, which spares SAHI its merging.
"""

import argparse
import sys
import tempfile
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import cv2
import numpy as np

import mmfruit
import ultralytics_baseline
from coco_reference import compute_coco_ap
from mmfruit.data.loader import load_dataset
from mmfruit.runtime.base_detector import Detector
from mmfruit.runtime.benchmark import describe_machine
from mmfruit.runtime.inputs import find_images
from mmfruit.runtime.tiled_detector import compute_tile_windows, get_default_tile_size
from mmfruit.structures.annotations import Box, ImageRecord
from mmfruit.structures.box_ops import compute_areas
from mmfruit.utils.table import format_table
from timing import Workload, measure_throughputs

# Of a 12 MP image.
_WIDTH = 4032
_HEIGHT = 3024
# Low enough for AP.
_SCORE_THRESHOLD = 0.02
# An image is a close-up if its median object is at least this fraction of its long edge: COCO's medium size, at 640 px.
_MIN_CLOSE_UP_FRACTION = 32 / 640
# The number of images whose timings select the format of SAHI's model.
_NUM_FORMAT_SELECTION_IMAGES = 20


def _transform_boxes(boxes: Sequence[Box], scale_factor: float = 1, x: int = 0, y: int = 0) -> list[Box]:
    return [
        box._replace(
            x0=box.x0 * scale_factor + x,
            y0=box.y0 * scale_factor + y,
            x1=box.x1 * scale_factor + x,
            y1=box.y1 * scale_factor + y,
        )
        for box in boxes
    ]


def _read_image(path: Path) -> np.ndarray:
    return np.asarray(cv2.imread(str(path)))


def _write_mosaics(records: Sequence[ImageRecord], output_directory: Path) -> Iterator[ImageRecord]:
    """Paste the images at their own size, row by row."""
    pending_records = deque(sorted(records, key=lambda record: record.height))
    while pending_records:
        mosaic = np.zeros((_HEIGHT, _WIDTH, 3), np.uint8)
        boxes = []
        x = 0
        y = 0
        row_bottom = 0
        while pending_records:
            if x + pending_records[0].width > _WIDTH:
                x = 0
                y = row_bottom
            if y + pending_records[0].height > _HEIGHT:
                break
            record = pending_records.popleft()
            mosaic[y : y + record.height, x : x + record.width] = _read_image(record.path)
            boxes += _transform_boxes(record.boxes, x=x, y=y)
            x += record.width
            row_bottom = y + record.height
        path = output_directory / f"mosaic-{len(pending_records)}.jpg"
        cv2.imwrite(str(path), mosaic)
        yield ImageRecord(path, _WIDTH, _HEIGHT, tuple(boxes))


def _write_enlarged_images(records: Sequence[ImageRecord], output_directory: Path) -> Iterator[ImageRecord]:
    for index, record in enumerate(records):
        scale_factor = _WIDTH / max(record.width, record.height)
        image = cv2.resize(
            _read_image(record.path), None, fx=scale_factor, fy=scale_factor, interpolation=cv2.INTER_CUBIC
        )
        path = output_directory / f"enlarged-{index}.jpg"
        cv2.imwrite(str(path), image)
        yield ImageRecord(path, image.shape[1], image.shape[0], tuple(_transform_boxes(record.boxes, scale_factor)))


def _is_close_up(record: ImageRecord) -> bool:
    sizes = np.sqrt(compute_areas(record.get_xyxy())) / max(record.width, record.height)
    return bool(len(sizes) and np.median(sizes) >= _MIN_CLOSE_UP_FRACTION)


def _detect_sequentially(detector: Detector, image_paths: Sequence[Path]) -> list[int]:
    """Return the number of detections in each image."""
    return [len(detector(path)) for path in image_paths]


def _format_accuracy(record_sets: Mapping[str, Sequence[ImageRecord]], detectors: Mapping[str, Detector]) -> str:
    rows = [["AP50, AP", *detectors]]
    for set_name, records in record_sets.items():
        row = [set_name]
        for mode, detector in detectors.items():
            # Tiles of an enlarged image take long, and show only parts of objects.
            if mode == "--tile" and set_name != "mosaics":
                row.append("")
                continue
            predictions = [list(detector(record.path, _SCORE_THRESHOLD)) for record in records]
            ap50, ap = compute_coco_ap(records, predictions, detector.classes)
            row.append(f"{100 * ap50:.1f}, {100 * ap:.1f}")
        rows.append(row)
    return format_table(rows)


def _format_cost(path_sets: Mapping[str, Sequence[Path]], detectors: Mapping[str, Detector]) -> str:
    rows = [["ms per image", "images", "--no-tile", "default", "cost", "results changed"]]
    for set_name, image_paths in path_sets.items():
        untiled_detector = detectors["--no-tile"]
        default_detector = detectors["default"]
        workloads = {
            "--no-tile": partial(_detect_sequentially, untiled_detector, image_paths),
            "default": partial(_detect_sequentially, default_detector, image_paths),
        }
        untiled_ms, default_ms = (1000 / rate for rate in measure_throughputs(workloads, len(image_paths)).values())
        num_changed = sum(list(untiled_detector(path)) != list(default_detector(path)) for path in image_paths)
        cost = default_ms / untiled_ms - 1
        rows.append(
            [
                set_name,
                str(len(image_paths)),
                f"{untiled_ms:.1f}",
                f"{default_ms:.1f}",
                f"{cost:+.1%}",
                str(num_changed),
            ]
        )
    return format_table(rows)


def _format_detection_counts(image_paths: Sequence[Path], detectors: Mapping[str, Detector]) -> str:
    rows = [[path.name, *(str(len(detector(path))) for detector in detectors.values())] for path in image_paths]
    return format_table([["detections", *detectors], *rows])


def _compare_with_sahi(
    tiled_detector: Detector, mosaic_paths: Sequence[Path], image_paths: Sequence[Path], output_directory: Path
) -> str:
    input_size = tiled_detector.input_size
    model_path, _ = ultralytics_baseline.export_fastest_untrained(output_directory, input_size, image_paths)
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction
    from sahi.slicing import get_slice_bboxes

    model = AutoDetectionModel.from_pretrained("ultralytics", str(model_path), image_size=input_size, task="detect")
    tile_width, tile_height = get_default_tile_size(tiled_detector)

    def run_sahi() -> None:
        for path in mosaic_paths:
            get_sliced_prediction(str(path), model, slice_width=tile_width, slice_height=tile_height, verbose=0)

    workloads: dict[str, Workload] = {
        "mmfruit": partial(_detect_sequentially, tiled_detector, mosaic_paths),
        "SAHI": run_sahi,
    }
    mmfruit_rate, sahi_rate = measure_throughputs(workloads, len(mosaic_paths), 2).values()
    num_tiles = len(compute_tile_windows(_WIDTH, _HEIGHT, (tile_width, tile_height)))
    num_sahi_tiles = len(get_slice_bboxes(_HEIGHT, _WIDTH, tile_height, tile_width))
    rows = [
        ["per mosaic", "seconds", "tiles"],
        ["--tile", f"{1 / mmfruit_rate:.2f}", str(num_tiles)],
        [f"SAHI with {model_path.name}", f"{1 / sahi_rate:.2f}", str(num_sahi_tiles)],
    ]
    return format_table(rows)


def _get_paths(records: Sequence[ImageRecord]) -> list[Path]:
    return [record.path for record in records]


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("weights")
    parser.add_argument("data", type=Path)
    parser.add_argument("--wide-shots", nargs="+", type=Path, default=[], help="images to count the detections of")
    parser.add_argument("--close-ups", nargs="+", type=Path, default=[], help="further images to measure the cost on")
    parser.add_argument("--sahi", action="store_true", help="compare the speed of --tile with SAHI's")
    return parser.parse_args()


def main() -> None:
    """Print the tables."""
    args = _parse_arguments()
    test_records = load_dataset(args.data).select_split("test")
    tile_arguments = {"--no-tile": False, "default": None, "--tile": True}
    detectors = {mode: mmfruit.load(args.weights, tile=tile) for mode, tile in tile_arguments.items()}
    with tempfile.TemporaryDirectory() as temporary_directory, redirect_stdout(sys.stderr):
        output_directory = Path(temporary_directory)
        mosaics = list(_write_mosaics(test_records, output_directory))
        enlarged_records = list(_write_enlarged_images(test_records, output_directory))
        record_sets = {
            "test images": test_records,
            "enlarged close-ups": [record for record in enlarged_records if _is_close_up(record)],
            "enlarged distant views": [record for record in enlarged_records if not _is_close_up(record)],
            "mosaics": mosaics,
        }
        record_sets = {name: records for name, records in record_sets.items() if records}
        path_sets = {name: _get_paths(records) for name, records in record_sets.items()}
        if args.close_ups:
            path_sets["--close-ups"], _ = find_images(args.close_ups)
        tables = [_format_accuracy(record_sets, detectors), _format_cost(path_sets, detectors)]
        if args.wide_shots:
            wide_shot_paths, _ = find_images(args.wide_shots)
            tables.append(_format_detection_counts(wide_shot_paths, detectors))
        if args.sahi:
            image_paths = _get_paths(test_records[:_NUM_FORMAT_SELECTION_IMAGES])
            tables.append(_compare_with_sahi(detectors["--tile"], _get_paths(mosaics), image_paths, output_directory))
    print(describe_machine(), *tables, sep="\n\n")


if __name__ == "__main__":
    main()
