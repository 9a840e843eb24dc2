"""`mmfruit.evaluation` as an MMEngine metric."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, override

import numpy as np
from mmdet.registry import METRICS
from mmengine.evaluator import BaseMetric, Evaluator

from mmfruit.evaluation.average_precision import RankedDetections, compute_average_precision
from mmfruit.evaluation.matching import ImageEvaluation
from mmfruit.runtime.base_detector import MIN_EVALUATION_SCORE
from mmfruit.structures.detections import Detections

# With "gpu", MMEngine gathers the ranks' results through the process group, on CPUs too, and not through files.
COLLECT_DEVICE = "gpu"


def to_detections(pred_instances: Mapping[str, Any], classes: Sequence[str], width: int, height: int) -> Detections:
    """Convert a head's `pred_instances`, sorted by score and clipped to an image of `width` by `height` pixels."""
    boxes = pred_instances["bboxes"].cpu().numpy()
    scores = pred_instances["scores"].cpu().numpy()
    class_ids = pred_instances["labels"].cpu().numpy()
    order = np.argsort(-scores, kind="stable")
    boxes = boxes[order].clip(0, np.array([width, height, width, height], np.float32))
    detections = Detections(boxes, scores[order], class_ids[order], tuple(classes), width, height)
    if "class_scores" in pred_instances:
        return replace(detections, class_scores=pred_instances["class_scores"].cpu().numpy()[order])
    return detections


@METRICS.register_module()
class FruitMetric(BaseMetric):
    """Reports `ap50`, `ap` and the best `score_threshold`. Without detections the APs are zero, not absent.

    Attributes:
        image_evaluations: Each image's ground truth and detections in the latest evaluation, on rank 0.
    """

    def __init__(self) -> None:
        # A prefix avoids the constructor's warning. The metrics' names have none.
        super().__init__(COLLECT_DEVICE, prefix="fruit")
        self.prefix = None
        self.image_evaluations: list[ImageEvaluation] = []

    @override
    def process(self, data_batch: object, data_samples: Sequence[dict[str, Any]]) -> None:
        classes = self.dataset_meta["classes"]
        for sample in data_samples:
            record = sample["record"]
            detections = to_detections(sample["pred_instances"], classes, record.width, record.height)
            self.results.append(ImageEvaluation(record, detections.filter_by_score(MIN_EVALUATION_SCORE)))

    @override
    def compute_metrics(self, results: list[ImageEvaluation]) -> dict[str, float]:
        self.image_evaluations = list(results)
        ranked_detections = RankedDetections(results)
        metrics = compute_average_precision(list(ranked_detections.compute_curves().values()))
        return metrics | {"score_threshold": ranked_detections.find_best_threshold()}


def get_fruit_metric(evaluator: Evaluator) -> FruitMetric:
    """Return the `FruitMetric` among the metrics of `evaluator`."""
    return next(metric for metric in evaluator.metrics if isinstance(metric, FruitMetric))
