"""Train, test and draw on synthetic images. Needs no data and no network."""

import argparse
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from mmfruit.cli.arguments import add_device, create_positive_parser
from mmfruit.cli.error_handling import print_message
from mmfruit.cli.test import evaluate_weights
from mmfruit.cli.train import train_model
from mmfruit.errors import InputError
from mmfruit.utils.work_dir import BEST_CHECKPOINT, open_output_directory

_MODEL = "mobilenetv3-rfb-sam-ssd"
_CFG_OPTIONS = ["pretrained=False", "input_size=128", "train_cfg.validations=4"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `mmfruit demo` to `parser`."""
    parser.add_argument("--work-dir", type=Path, metavar="DIR", help="an empty directory (default: one in work_dirs)")
    parser.add_argument(
        "--minutes", type=create_positive_parser(float), default=1.75, metavar="M", help="of training (default: 1.75)"
    )
    add_device(parser)


def run(args: argparse.Namespace) -> int:
    """Run `mmfruit demo` with the parsed `args`, and return its exit status."""
    from mmfruit.data.synthetic import write_synthetic_dataset

    with open_output_directory(args.work_dir, "demo") as work_dir:
        if work_dir.exists() and any(work_dir.iterdir()) and not args.overwrite:
            raise InputError(work_dir, "is not empty; choose another --work-dir, or pass --overwrite")
        data_root = work_dir / "scenes"
        # `write_synthetic_dataset` needs new directories, and with `--overwrite` they may exist.
        with TemporaryDirectory() as temporary_directory:
            write_synthetic_dataset(Path(temporary_directory, data_root.name), train=400, val=40, test=60)
            shutil.copytree(Path(temporary_directory, data_root.name), data_root, dirs_exist_ok=True)
    flags = {
        "data_root": str(data_root),
        "work_dir": str(work_dir),
        "train_cfg.minutes": args.minutes,
        "device": args.device,
    }
    train_model(_MODEL, flags, _CFG_OPTIONS, overwrite=args.overwrite)
    exit_status = evaluate_weights(
        work_dir / BEST_CHECKPOINT,
        data_root,
        work_dir=work_dir / "test",
        draw_directory=work_dir / "drawn",
        device=args.device,
        overwrite=args.overwrite,
    )
    print_message("next, with your own images: mmfruit train fruitnet --data DIR --minutes 10")
    return exit_status
