"""Play the pointing game: how often does a class's Grad-CAM peak inside a labelled box of that class?

    python benchmarks/explanations.py WEIGHTS DATA [--split val] [--layers NAME...] [--shuffles 2]

A class is tried on the images that have a box of it. The control is the same network with each convolution's weights
shuffled, whose maps can follow only the image's own structure. Chance is the area that the boxes cover.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from math import prod
from pathlib import Path

import numpy as np
import torch

from mmfruit.apis.inference import TorchDetector, load_detector
from mmfruit.data.loader import load_dataset
from mmfruit.data.splits import split_for_testing
from mmfruit.explain.grad_cam import GradCamExplainer, LayerCamExplainer
from mmfruit.media.image_io import read_image
from mmfruit.structures.annotations import SPLITS, ImageRecord
from timing import format_markdown_table

# For one image, by the name of each class that it has: the probability that the peak is inside a box of that class.
type HitRates = dict[str, float]


@torch.no_grad()
def shuffle_weights(model: torch.nn.Module, seed: int) -> None:
    """Permute the values within each convolution's and linear layer's weight in `model`, in an order set by `seed`."""
    generator = torch.Generator().manual_seed(seed)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            order = torch.randperm(layer.weight.numel(), generator=generator)
            layer.weight.copy_(layer.weight.flatten()[order].view(layer.weight.shape))


def compute_box_masks(record: ImageRecord, shape: Sequence[int]) -> dict[str, np.ndarray]:
    """Return, by class name, which pixels of a map of `shape` (H, W) have their center in a box of `record`."""
    height, width = shape
    ys = (np.arange(height)[:, None] + 0.5) * record.height / height
    xs = (np.arange(width) + 0.5) * record.width / width
    masks = {box.label: np.zeros(shape, bool) for box in record.boxes if not box.ignored}
    for box in record.boxes:
        if box.label in masks:
            masks[box.label] |= (box.x0 <= xs) & (xs <= box.x1) & (box.y0 <= ys) & (ys <= box.y1)
    return masks


def measure_hit_rates(explainer: GradCamExplainer, record: ImageRecord) -> HitRates:
    """Play the pointing game on `record`. Tied peaks count equally, so an empty map scores as chance does."""
    explanation = explainer.explain(read_image(record.path).image)
    maps = {heatmap.name: heatmap.values for heatmap in explanation.heatmaps}
    box_masks = compute_box_masks(record, explanation.image.shape[:2])
    return {name: mask[maps[name] == maps[name].max()].mean() for name, mask in box_masks.items()}


def _measure_chance(record: ImageRecord) -> HitRates:
    return {name: mask.mean() for name, mask in compute_box_masks(record, (record.height, record.width)).items()}


def _measure_best_detection(detector: TorchDetector, record: ImageRecord) -> HitRates:
    """Point at the center of each class's best detection, whatever its score."""
    detections = detector(record.path, score=0.001)
    hit_rates = {}
    for name, mask in compute_box_masks(record, (record.height, record.width)).items():
        boxes = detections.boxes[detections.class_ids == detector.classes.index(name)][:1]
        center_xs, center_ys = ((boxes[:, :2] + boxes[:, 2:]) / 2).astype(int).T
        hit_rates[name] = mask[center_ys, center_xs].sum()
    return hit_rates


def _group_hit_rates(image_results: Sequence[HitRates], classes: Sequence[str]) -> dict[str, list[float]]:
    """Return the values behind each column of the table, by its title."""
    columns = {name: [hit_rates[name] for hit_rates in image_results if name in hit_rates] for name in classes}
    columns["All maps"] = [hit_rate for hit_rates in image_results for hit_rate in hit_rates.values()]
    columns["Every class of an image"] = [prod(hit_rates.values()) for hit_rates in image_results]
    return {title: values for title, values in columns.items() if values}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("weights")
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", choices=SPLITS, default="test")
    parser.add_argument("--layers", nargs="+", default=[None], metavar="NAME", help="default: that of `explain`")
    parser.add_argument("--shuffles", type=int, default=2, metavar="N", help="the number of controls")
    args = parser.parse_args()
    detector = load_detector(args.weights)
    classes = detector.classes
    dataset = split_for_testing(load_dataset(args.data), detector.image_splits)
    dataset.validate_classes(classes)
    records = [record for record in dataset.select_split(args.split) if not record.get_ignore_flags().all()]

    measurements: dict[str, Callable[[ImageRecord], HitRates]] = {}
    for layer_name, explainer_type in product(args.layers, (GradCamExplainer, LayerCamExplainer)):
        explainer = explainer_type(detector, layer_name, classes)
        measurements[f"{explainer.quantity} at `{explainer.layer_name}`"] = partial(measure_hit_rates, explainer)
    for seed in range(args.shuffles):
        shuffled_detector = load_detector(args.weights)
        shuffle_weights(shuffled_detector.model, seed)
        explainer = GradCamExplainer(shuffled_detector, args.layers[0], classes)
        measurements[f"Grad-CAM, shuffled weights, seed {seed}"] = partial(measure_hit_rates, explainer)
    measurements["Chance"] = _measure_chance
    measurements["The best detection's center"] = partial(_measure_best_detection, detector)

    rows = []
    for name, measure_record in measurements.items():
        columns = _group_hit_rates([measure_record(record) for record in records], classes)
        rows.append([name, *(f"{np.mean(hit_rates):.1%}" for hit_rates in columns.values())])
    print(format_markdown_table(["", *(f"{title} ({len(hit_rates)})" for title, hit_rates in columns.items())], rows))


if __name__ == "__main__":
    main()
