"""Write a checkpoint as one ONNX file, which runs without PyTorch."""

import argparse
from pathlib import Path

from mmfruit.cli.error_handling import EXIT_SUCCESS, get_exit_status
from mmfruit.configs import find_deploy_config
from mmfruit.errors import InputError
from mmfruit.utils.output_guard import validate_output_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("weights", metavar="WEIGHTS", help="a checkpoint, such as a run's best.pth")
    parser.add_argument("output_path", metavar="OUT.onnx", type=Path)
    parser.add_argument("--int8", action="store_true", help="quantize to 8 bits; needs --data")
    parser.add_argument("--data", type=Path, help="for --int8: calibrates on its train split and validates on val")


def run(args: argparse.Namespace) -> int:
    if args.output_path.suffix.lower() != ".onnx":
        raise InputError(args.output_path, "expected a file name that ends in .onnx")
    if args.int8 != bool(args.data):
        raise InputError("--int8 and --data", "expected both or neither: quantization needs the annotated images")

    from mmfruit.data.issues import report_issues
    from mmfruit.data.loader import load_dataset
    from mmfruit.data.splits import split_for_testing
    from mmfruit.runtime.onnx_metadata import is_export

    # Before PyTorch is imported, so that bad input fails at once.
    validate_output_file(args.output_path, is_export, args.overwrite)
    dataset = load_dataset(args.data) if args.data else None

    from mmengine import Config

    from mmfruit.apis.inference import load_detector
    from mmfruit.export.exporter import export_detector

    detector = load_detector(args.weights, device="cpu")
    if dataset:
        dataset = split_for_testing(dataset, detector.image_splits)
        report_issues(dataset.issues)
    deploy_cfg = Config.fromfile(find_deploy_config("onnxruntime"))
    export_detector(detector, args.weights, args.output_path, deploy_cfg, int8_dataset=dataset)
    print(args.output_path)
    return get_exit_status(dataset.issues) if dataset else EXIT_SUCCESS
