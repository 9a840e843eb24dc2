"""Scoring any library's detections: AP by pycocotools, without its limit on detections per image, and counts."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmfruit.structures.annotations import ImageRecord

# The label, score and xyxy box of each detection in one image.
type ImageDetections = Sequence[tuple[str, float, Sequence[float]]]


def compute_coco_ap(
    records: Sequence[ImageRecord], detections: Sequence[ImageDetections], classes: Sequence[str]
) -> tuple[float, float]:
    """Evaluate detections with pycocotools.

    Args:
        records: The ground truth of each image.
        detections: The detections of each image, in the same order.
        classes: The class names.

    Returns:
        AP50 and AP, from 0 to 1.
    """

    def build_annotation(image_id: int, label: str, x0: float, y0: float, x1: float, y1: float) -> dict[str, Any]:
        bbox = [x0, y0, x1 - x0, y1 - y0]
        return {"image_id": image_id, "category_id": classes.index(label), "bbox": bbox, "area": bbox[2] * bbox[3]}

    gt_annotations = [
        build_annotation(image_id, box.label, box.x0, box.y0, box.x1, box.y1) | {"iscrowd": box.crowd}
        for image_id, record in enumerate(records)
        for box in record.boxes
    ]
    coco_gt = COCO()
    coco_gt.dataset = {
        "images": [{"id": image_id} for image_id in range(len(records))],
        "categories": [{"id": category_id} for category_id in range(len(classes))],
        # The ids start at 1, because pycocotools treats a match with id 0 as no match.
        "annotations": [annotation | {"id": index} for index, annotation in enumerate(gt_annotations, 1)],
    }
    coco_gt.createIndex()
    pred_annotations = [
        build_annotation(image_id, label, *box) | {"score": score}
        for image_id, image_detections in enumerate(detections)
        for label, score, box in image_detections
    ]

    evaluator = COCOeval(coco_gt, coco_gt.loadRes(pred_annotations), "bbox")
    evaluator.params.maxDets = [10**6]
    evaluator.params.areaRng = [[0, 1e10]]
    evaluator.evaluate()
    evaluator.accumulate()
    # The first axis is the IoU threshold, from 0.5. A class without ground truth has precision -1.
    precision = evaluator.eval["precision"]
    precision_at_50 = precision[0]
    return precision_at_50[precision_at_50 > -1].mean(), precision[precision > -1].mean()


def compute_count_mae(records: Sequence[ImageRecord], detections: Sequence[ImageDetections], threshold: float) -> float:
    """Return the mean absolute error of each image's number of `detections` whose score reaches `threshold`."""
    gt_counts = [sum(not box.ignored for box in record.boxes) for record in records]
    pred_counts = [sum(score >= threshold for _, score, _ in image_detections) for image_detections in detections]
    return fmean(abs(pred - gt) for pred, gt in zip(pred_counts, gt_counts, strict=True))
