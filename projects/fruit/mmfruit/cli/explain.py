"""Draw Grad-CAM, attention maps or feature maps over images."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mmfruit.cli.arguments import add_device, add_score, add_tiling, resolve_tiling
from mmfruit.cli.error_handling import EXIT_INPUT_ERROR, EXIT_PARTIAL_FAILURE, EXIT_SUCCESS, print_message
from mmfruit.errors import InputError

if TYPE_CHECKING:
    from mmfruit.apis.inference import TorchDetector
    from mmfruit.explain.base_explainer import Explainer

# The methods that give one map per class.
_CAM_METHODS = ("grad-cam", "layer-cam")
_METHODS = (*_CAM_METHODS, "attention", "features")
# The end of each figure's file name.
_FIGURE_SUFFIXES = tuple(f".{method}.png" for method in _METHODS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `mmfruit explain` to `parser`."""
    parser.add_argument("weights", metavar="WEIGHTS", help="a checkpoint, `fruit` or `strawberry`")
    parser.add_argument("images", metavar="IMAGE", nargs="*", type=Path, help="images, or directories of images")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--out", type=Path, metavar="DIR", help="for each image's figure, as PNG, PDF and SVG")
    action.add_argument("--list-layers", action="store_true", help="print the names that --layer takes")
    parser.add_argument("--method", choices=_METHODS, default="grad-cam", help="default: %(default)s")
    parser.add_argument("--layer", metavar="NAME", help="default: the neck, or for attention every SAM and CBAM")
    for flag, dest, value_type, metavar, description in [
        ("--compare", "other_weights", str, "WEIGHTS", "show this checkpoint beside the first"),
        ("--class", "class_names", str, "NAME", "for a CAM: explain only this class"),
        ("--channel", "channel_indices", int, "INDEX", "for features: show this channel, not the mean of all"),
    ]:
        help_text = f"{description}; may be repeated"
        parser.add_argument(
            flag, dest=dest, type=value_type, action="append", default=[], metavar=metavar, help=help_text
        )
    add_score(parser)
    add_tiling(parser)
    add_device(parser)


def run(args: argparse.Namespace) -> int:
    """Run `mmfruit explain` with the parsed `args`, and return its exit status."""
    all_weights = [args.weights, *args.other_weights]
    _validate_arguments(args, all_weights)
    if args.list_layers:
        _print_layers(args)
        return EXIT_SUCCESS

    # Before PyTorch is imported, so that bad input fails at once.
    tile = resolve_tiling(args)
    image_paths, num_failed = _find_input_images(args.images)
    if not image_paths:
        return EXIT_INPUT_ERROR
    figure_paths = _prepare_figure_paths(image_paths, args)

    from mmfruit.apis.inference import load_detector
    from mmfruit.explain.figure import plot_explanations
    from mmfruit.media.image_io import read_image
    from mmfruit.utils.progress import create_progress_bar

    detectors = [load_detector(weights, args.device) for weights in all_weights]
    explainers = [_create_explainer(detector, args) for detector in detectors]
    model_names = _get_model_names(detectors, all_weights)
    num_processed = 0
    for figure_path, image_path in create_progress_bar(figure_paths.items(), desc="explain", unit="image"):
        try:
            image = read_image(image_path).image
        except InputError as error:
            print_message(error)
            num_failed += 1
            continue
        explanations = [explainer.explain(image, args.score, tile) for explainer in explainers]
        plot_explanations(explanations, model_names, explainers[0].quantity, figure_path)
        print(figure_path)
        num_processed += 1
    if not num_processed:
        return EXIT_INPUT_ERROR
    return EXIT_PARTIAL_FAILURE if num_failed else EXIT_SUCCESS


def _validate_arguments(args: argparse.Namespace, all_weights: Sequence[str]) -> None:
    for weights in all_weights:
        if weights.lower().endswith(".onnx"):
            cause = (
                "is an ONNX export, which has no layers or gradients to read; expected a checkpoint such as best.pth"
            )
            raise InputError(weights, cause)
    if args.out and not args.images:
        raise InputError("explain", "expected WEIGHTS and at least one IMAGE")
    if args.class_names and args.method not in _CAM_METHODS:
        raise InputError("--class", f"expected --method grad-cam or layer-cam, got {args.method}")
    if args.channel_indices and args.method != "features":
        raise InputError("--channel", f"expected --method features, got {args.method}")


def _print_layers(args: argparse.Namespace) -> None:
    from mmfruit.apis.inference import load_detector
    from mmfruit.explain.layers import list_layers

    for name, shapes in list_layers(load_detector(args.weights, args.device)).items():
        print(name, ", ".join("x".join(map(str, shape)) for shape in shapes), sep="  ")


def _find_input_images(sources: Sequence[Path]) -> tuple[list[Path], int]:
    """Return the images in `sources`, without the figures of an earlier run, and the number of errors printed."""
    from mmfruit.runtime.inputs import find_images

    paths, errors = find_images(sources)
    image_paths = [path for path in paths if not path.name.endswith(_FIGURE_SUFFIXES)]
    if paths and not image_paths:
        errors.append(InputError(paths[0], "is a figure that this command wrote; expected its source image"))
    for error in errors:
        print_message(error)
    return image_paths, len(errors)


def _prepare_figure_paths(image_paths: Sequence[Path], args: argparse.Namespace) -> dict[Path, Path]:
    """Return each of `image_paths` by the path of its figure, having checked that the figure may be written."""
    from mmfruit.media.image_io import DRAWN_SUFFIX
    from mmfruit.visualization.boxes import get_annotated_image_names
    from mmfruit.visualization.plot_files import validate_plot_files

    figure_paths = {}
    for image_path, relative_path in get_annotated_image_names(image_paths).items():
        figure_name = f"{relative_path.name.removesuffix(DRAWN_SUFFIX)}.{args.method}.png"
        figure_path = args.out / relative_path.with_name(figure_name)
        validate_plot_files(figure_path, args.overwrite)
        figure_paths[figure_path] = image_path
    return figure_paths


def _create_explainer(detector: TorchDetector, args: argparse.Namespace) -> Explainer:
    from mmfruit.explain.activations import AttentionExplainer, FeatureExplainer
    from mmfruit.explain.grad_cam import GradCamExplainer, LayerCamExplainer

    if args.method == "attention":
        return AttentionExplainer(detector, args.layer)
    if args.method == "features":
        return FeatureExplainer(detector, args.layer, args.channel_indices)
    explainer_type = LayerCamExplainer if args.method == "layer-cam" else GradCamExplainer
    return explainer_type(detector, args.layer, args.class_names)


def _get_model_names(detectors: Sequence[TorchDetector], all_weights: Sequence[str]) -> list[str]:
    """Return the config name of each of `detectors` or, if those do not tell them apart, `all_weights`."""
    model_names = [str(detector.run_config.get("model_name", detector.source)) for detector in detectors]
    return model_names if len(set(model_names)) == len(model_names) else list(all_weights)
