"""Compare training on the images that `data select` picks with training on random ones, and on all.

    python benchmarks/selection.py WORK_DIR DATA... [--count 20] [--minutes 2] [--seeds 3] [--split test]

It plays a user who has DATA's training images without labels: select, correct, train, test. The true labels stand in
for the corrections. That user has no other labels, so each small run holds out its own val and test images, and all
runs are scored on DATA's. A run that has finished in WORK_DIR is not repeated.
"""

import argparse
import json
import random
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean

from mmfruit.data.dataset import AnnotatedDataset
from mmfruit.data.formats.labelme import write_labelme
from mmfruit.data.image_hashes import compute_content_hash
from mmfruit.data.loader import load_dataset
from mmfruit.data.splits import split_for_training
from mmfruit.data.writer import write_dataset
from mmfruit.structures.annotations import ImageRecord
from timing import format_markdown_table, measure_process, run_mmfruit


def _write_selected_dataset(records: Sequence[ImageRecord], data_root: Path, count: int, seed: int) -> None:
    """Run `data select` on unlabelled copies of `records`, and replace its boxes with the true ones."""
    pool_directory = data_root.with_name("unlabelled")
    pool_directory.mkdir(parents=True)
    for record in records:
        shutil.copyfile(record.path, pool_directory / record.path.name)
    run_mmfruit("data", "select", pool_directory, "--count", count, "--out", data_root, "--seed", seed)
    shutil.rmtree(pool_directory)
    boxes_by_hash = {compute_content_hash(record): record.boxes for record in records}
    selected_records = load_dataset(data_root).records
    corrected_records = [replace(item, boxes=boxes_by_hash[compute_content_hash(item)]) for item in selected_records]
    write_labelme(corrected_records, (), data_root)


def _load_or_run_experiment(
    args: argparse.Namespace, dataset: AnnotatedDataset, method: str, seed: int
) -> dict[str, float]:
    """Return the AP50 and the number of labelled boxes of a run on the images that `method` gives."""
    minutes = args.full_minutes if method == "all" else args.minutes
    name = "all" if method == "all" else f"{method}-{args.count}"
    run_directory = args.work_dir / dataset.root.name / f"{name}-{minutes:g}min-seed{seed}"
    result_path = run_directory / f"{args.split}.json"
    if result_path.exists():
        return json.loads(result_path.read_text())

    records = dataset.select_split("train")
    data_root = dataset.root if method == "all" else run_directory / "data"
    checkpoint_path = run_directory / "finished.pth"
    if not checkpoint_path.exists():
        shutil.rmtree(run_directory, ignore_errors=True)
        if method == "selected":
            _write_selected_dataset(records, data_root, args.count, seed)
        elif method == "random":
            sample = [replace(record, split=None) for record in random.Random(seed).sample(records, args.count)]
            write_dataset(sample, dataset.classes, data_root, "labelme")
        options = ["--work-dir", run_directory / "run", "--minutes", minutes, "--seed", seed]
        run_mmfruit("train", "fruitnet", "--data", data_root, *options)
        shutil.copyfile(run_directory / "run/best.pth", checkpoint_path)

    options = ["--data", dataset.root, "--split", args.split, "--work-dir", run_directory / "test", "--json"]
    metrics = json.loads(measure_process("-m", "mmfruit", "test", checkpoint_path, *options).stdout)
    labeled_records = records if method == "all" else load_dataset(data_root).records
    result = {"ap50": 100 * metrics["ap50"], "boxes": sum(len(record.boxes) for record in labeled_records)}
    result_path.write_text(json.dumps(result))
    return result


def _measure_dataset(args: argparse.Namespace, data_root: Path) -> list[list[str]]:
    dataset = split_for_training(load_dataset(data_root))
    seed_counts = {"all": args.full_seeds, "selected": args.seeds, "random": args.seeds}
    rows = []
    mean_ap50s = {}
    for method, seed_count in seed_counts.items():
        results = [_load_or_run_experiment(args, dataset, method, seed) for seed in range(seed_count)]
        mean_ap50s[method] = mean(result["ap50"] for result in results)
        row = [
            data_root.name,
            f"all, {args.full_minutes:g} min" if method == "all" else f"{args.count} {method}, {args.minutes:g} min",
            f"{mean(result['boxes'] for result in results):.0f}",
            f"{mean_ap50s[method]:.1f}",
            ", ".join(f"{result['ap50']:.1f}" for result in results),
            f"{mean_ap50s[method] / mean_ap50s['all']:.0%}" if mean_ap50s["all"] else "-",
        ]
        rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work_dir", type=Path)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--full-minutes", type=float, default=10, help="the budget of a run on all images")
    parser.add_argument("--full-seeds", type=int, default=1)
    parser.add_argument("--split", default="test", choices=["val", "test"])
    args = parser.parse_args()
    rows = [row for data_root in args.data for row in _measure_dataset(args, data_root)]
    print(format_markdown_table(["Dataset", "Images", "Boxes", f"{args.split} AP50", "By seed", "Of all"], rows))


if __name__ == "__main__":
    main()
