"""Simulated study runs, whose true difference is known."""

from pathlib import Path

import numpy as np

from helpers import CLASSES
from mmfruit.evaluation.matching import ImageEvaluation
from mmfruit.structures.annotations import Box, ImageRecord
from mmfruit.structures.detections import Detections
from mmfruit.study.bootstrap import bootstrap_metric
from mmfruit.study.results import RunResult, TestResults


def simulate_evaluations(rng, num_images, num_false_positives=6, num_gts=4):
    """Detections are the jittered ground truth plus false positives. Every two images form a group."""
    evaluations = []
    for image_index in range(num_images):
        gt_bboxes = np.array([[60 * index, 0, 60 * index + 40, 40] for index in range(num_gts)], np.float32)
        gt_labels = rng.integers(2, size=num_gts)
        false_bboxes = np.tile([0, 100, 9, 109], (num_false_positives, 1))
        pred_bboxes = np.vstack([gt_bboxes + rng.normal(0, 3, gt_bboxes.shape), false_bboxes])
        scores = np.concatenate([rng.uniform(0.2, 1, num_gts), rng.uniform(0, 0.8, num_false_positives) ** 2])
        pred_labels = np.concatenate([gt_labels, rng.integers(2, size=num_false_positives)])
        order = np.argsort(-scores)
        detections = Detections(pred_bboxes[order], scores[order], pred_labels[order], CLASSES, 640, 480)
        boxes = tuple(
            Box(CLASSES[label], *bbox, ignored=rng.random() < 0.1)
            for label, bbox in zip(gt_labels, gt_bboxes, strict=True)
        )
        record = ImageRecord(Path(f"{image_index}.jpg"), 640, 480, boxes, group=image_index // 2)
        evaluations.append(ImageEvaluation(record, detections))
    return evaluations


def simulate_test_results(rng, separation, image_offsets):
    """Each image has 3 true and 3 false positives. The true ones score `separation` plus the image's offset higher."""
    num_images = len(image_offsets)
    image_indices = np.arange(num_images).repeat(6)
    is_true_positive = np.arange(len(image_indices)) % 2
    scores = is_true_positive * (separation + image_offsets[image_indices]) + rng.normal(0, 0.5, len(image_indices))
    order = np.argsort(-scores)
    ranking = {
        "fruit": [3] * num_images,
        "photo": image_indices[order],
        "hit": is_true_positive[order],
        "ignored": np.zeros_like(order),
    }
    group_ids = np.arange(num_images) // 2
    run = TestResults(figures={}, groups=group_ids.tolist(), tallies={}, rankings={"ripe": ranking}, curve=[0.5] * 101)
    run.figures["ap50"] = bootstrap_metric(run, "ap50", np.ones((1, group_ids.max() + 1), np.float32)).item()
    return run


def make_history(val_scores):
    return [
        {"epoch": epoch, "loss": 1 / epoch, "ap50": score, "ap": score} for epoch, score in enumerate(val_scores, 1)
    ]


def make_run_result(row, seed, test_results, **overrides):
    """By default the run has converged, although its last third gains much, and was timed from an export."""
    fields = {"starts_from": "ImageNet", "input_size": 300, "nms": "per class", "leaked_photos": 0, "machine": "one"}
    fields |= {"history": make_history([0.1, 0.3, 0.5]), "half_budget_history": make_history([0.2, 0.495])}
    fields |= {"export_backend": "onnxruntime"}
    return RunResult(row=row, seed=seed, setting={}, evidence=test_results, **fields | overrides)
