"""Running a detector over one split of a dataset."""

from mmfruit.data.dataset import AnnotatedDataset
from mmfruit.data.merging import merge_fruit_classes
from mmfruit.errors import InputError
from mmfruit.evaluation.matching import ImageEvaluation
from mmfruit.runtime.base_detector import MIN_EVALUATION_SCORE, Detector
from mmfruit.utils.progress import create_progress_bar


def detect_on_split(detector: Detector, dataset: AnnotatedDataset, split: str) -> list[ImageEvaluation]:
    """Detect at a score threshold that is low enough for AP.

    Args:
        detector: The detector, which must have every class that `dataset` uses, or only the class `fruit`.
        dataset: A dataset whose records have splits.
        split: "train", "val" or "test".

    Returns:
        The ground truth and detections of each image of `split`.
    """
    dataset = merge_fruit_classes(dataset, detector.classes)
    dataset.validate_classes(detector.classes)
    records = dataset.select_split(split)
    score_threshold = min(MIN_EVALUATION_SCORE, detector.score)
    results = detector.stream([record.path for record in records], score_threshold)
    evaluations = []
    for record, result in zip(create_progress_bar(records, desc="test", unit="image"), results, strict=True):
        if isinstance(result, InputError):
            raise result
        evaluations.append(ImageEvaluation(record, result))
    return evaluations
