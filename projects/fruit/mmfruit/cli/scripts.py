"""`tools/train.py`, `tools/test.py` and `tools/deploy.py`, with the arguments of upstream's scripts."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from mmfruit.cli.arguments import add_cfg_options, add_common_arguments, add_device, add_launcher
from mmfruit.cli.error_handling import EXIT_SUCCESS, get_exit_status, run_command
from mmfruit.cli.test import print_report, validate_report_outputs, validate_test_split
from mmfruit.cli.train import merge_options, train_model
from mmfruit.configs import find_config
from mmfruit.errors import InputError
from mmfruit.utils.output_guard import validate_output_file
from mmfruit.utils.work_dir import open_output_directory

# The suffixes of `--out` for MMDetection's pickle of predictions.
_PICKLE_SUFFIXES = {".pkl", ".pickle"}
# The suffixes of `--out` for the formats of `mmfruit predict`.
_TEXT_SUFFIXES = {".jsonl", ".csv"}


def _create_runner_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, suggest_on_error=True)
    parser.add_argument("config", metavar="CONFIG", help="a config file, or a name from `mmfruit models`")
    parser.add_argument("--data", help="a directory of annotated images")
    parser.add_argument("--work-dir", metavar="DIR", help="for logs and results (default: a new one in work_dirs)")
    add_device(parser)
    add_cfg_options(parser)
    add_launcher(parser)
    add_common_arguments(parser)
    return parser


def _parse_runner_arguments(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    args = parser.parse_args(argv)
    os.environ.setdefault("LOCAL_RANK", str(args.local_rank))
    return args


def _get_runner_flags(args: argparse.Namespace) -> dict[str, object]:
    return {"data_root": args.data, "work_dir": args.work_dir, "device": args.device, "launcher": args.launcher}


def train_main(argv: Sequence[str] | None = None) -> int:
    """Run `tools/train.py` with the arguments `argv`, and return its exit status."""
    parser = _create_runner_parser("Train a detector.")
    parser.add_argument("--resume", nargs="?", const="auto", metavar="CHECKPOINT", help="continue a run")
    parser.add_argument("--amp", action="store_true", help="use mixed precision, even where the config disables it")
    parser.add_argument("--auto-scale-lr", action="store_true", help="scale the learning rate by the total batch size")
    return run_command(_run_train, _parse_runner_arguments(parser, argv))


def _run_train(args: argparse.Namespace) -> int:
    flags = _get_runner_flags(args) | {
        "resume": bool(args.resume) or None,
        "load_from": None if args.resume == "auto" else args.resume,
        "mixed_precision": args.amp or None,
        "auto_scale_lr.enable": args.auto_scale_lr or None,
    }
    return train_model(args.config, flags, args.cfg_options, overwrite=args.overwrite)


def test_main(argv: Sequence[str] | None = None) -> int:
    """Run `tools/test.py` with the arguments `argv`, and return its exit status."""
    parser = _create_runner_parser("Test a detector.")
    parser.add_argument("checkpoint", metavar="CHECKPOINT", type=Path)
    parser.add_argument("--out", type=Path, metavar="FILE", help="every prediction, as .pkl, .jsonl or .csv")
    parser.add_argument("--show-dir", type=Path, metavar="DIR", help="draw the detection errors, worst image first")
    return run_command(_run_test, _parse_runner_arguments(parser, argv))


def _run_test(args: argparse.Namespace) -> int:
    config_path = find_config(args.config)
    output_suffix = args.out.suffix.lower() if args.out else None
    if args.out and output_suffix not in _PICKLE_SUFFIXES | _TEXT_SUFFIXES:
        raise InputError(args.out, "expected a file name that ends in .pkl, .jsonl or .csv")

    from mmfruit.apis.test import build_test_runner, is_prediction_dump, run_test
    from mmfruit.data.merging import ANY_FRUIT_CLASS
    from mmfruit.engine.checkpoint import CheckpointMetadata, read_checkpoint
    from mmfruit.runtime.result_writers import open_result_writer, validate_result_file

    pickle_path = args.out if output_suffix in _PICKLE_SUFFIXES else None
    if pickle_path:
        validate_output_file(pickle_path, is_prediction_dump, args.overwrite)
    elif args.out:
        validate_result_file(args.out, args.overwrite)
    validate_report_outputs(Path(args.work_dir) if args.work_dir else None, args.show_dir, args.overwrite)
    options = merge_options(args.cfg_options, _get_runner_flags(args))
    # The runner reads the dataset before the checkpoint's config, and merges its classes only for this value.
    if (classes := CheckpointMetadata.from_checkpoint(read_checkpoint(args.checkpoint)).classes) == [ANY_FRUIT_CLASS]:
        options.setdefault("classes", classes)
    runner = build_test_runner(config_path, args.checkpoint, options)
    split = runner.cfg.test_dataloader.dataset.split
    validate_test_split(runner.dataset, split, "--cfg-options test_dataloader.dataset.split=val")
    evaluations, detector = run_test(runner, pickle_path)
    if runner.rank == 0:
        print_report(evaluations, detector, split, Path(runner.cfg.work_dir), args.show_dir, overwrite=args.overwrite)
        if output_suffix in _TEXT_SUFFIXES:
            with open_result_writer(args.out, overwrite=args.overwrite) as write_result:
                for evaluation in evaluations:
                    write_result(evaluation.record.path, evaluation.detections)
    return get_exit_status(runner.dataset.issues)


def deploy_main(argv: Sequence[str] | None = None) -> int:
    """Run `tools/deploy.py` with the arguments `argv`, and return its exit status."""
    parser = argparse.ArgumentParser(description="Export a detector for a backend.", suggest_on_error=True)
    parser.add_argument("deploy_cfg", metavar="DEPLOY_CFG", help="a file in configs/deploy, or its name")
    parser.add_argument("model_cfg", metavar="MODEL_CFG", help="a config file, or a name from `mmfruit models`")
    parser.add_argument("checkpoint", metavar="CHECKPOINT", type=Path)
    parser.add_argument("image", metavar="IMAGE", type=Path, help="the export must match the checkpoint on it")
    parser.add_argument("--work-dir", type=Path, metavar="DIR", help="default: a new one in work_dirs")
    parser.add_argument("--device", default="cpu", help="that the backend will run on (default: cpu)")
    parser.add_argument("--dump-info", action="store_true", help="also write the files that MMDeploy's SDK reads")
    add_common_arguments(parser)
    return run_command(_run_deploy, parser.parse_args(argv))


def _run_deploy(args: argparse.Namespace) -> int:
    config_path = find_config(args.model_cfg)

    from mmfruit.apis.config import copy_trained_input_size, read_config
    from mmfruit.apis.inference import load_detector
    from mmfruit.engine.checkpoint import read_checkpoint
    from mmfruit.export.deployment import deploy_detector, read_deploy_config, validate_deploy_outputs

    deploy_cfg = read_deploy_config(args.deploy_cfg, args.device)
    cfg = read_config(config_path)
    copy_trained_input_size(cfg, read_checkpoint(args.checkpoint), args.checkpoint)
    detector = load_detector(args.checkpoint, "cpu", cfg)
    with open_output_directory(args.work_dir, f"deploy-{config_path.stem}") as work_dir:
        validate_deploy_outputs(work_dir, deploy_cfg, args.dump_info, args.overwrite)
        onnx_path = deploy_detector(
            detector, args.checkpoint, args.image, deploy_cfg, work_dir, args.device, args.dump_info
        )
    print(onnx_path)
    return EXIT_SUCCESS
