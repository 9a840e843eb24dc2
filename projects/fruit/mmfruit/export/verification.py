"""Output parity between an export and its checkpoint."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmfruit.data.synthetic import draw_synthetic_image
from mmfruit.errors import InputError
from mmfruit.media.image_io import DecodedImage, to_decoded_image
from mmfruit.runtime.backends import list_installed_backends
from mmfruit.runtime.base_detector import Detector
from mmfruit.runtime.onnx_detector import OnnxDetector
from mmfruit.structures.box_ops import compute_iou
from mmfruit.structures.detections import Detections
from mmfruit.utils.logging import logger

# The number of top-scoring boxes compared per image.
_COMPARED_BOX_COUNT = 20
# Below 1, because rounding decides which of two tied boxes NMS keeps.
_MIN_MATCHED_FRACTION = 0.9
# Relative to the score.
_SCORE_TOLERANCE = 2e-3
# Relative to the image's long edge.
_BOX_TOLERANCE = 2e-3
# Above this score, float32 cannot rank the boxes on one object, so NMS may keep any of them.
_SATURATED_SCORE = 0.9999
# One landscape and one portrait image, as width and height.
_SYNTHETIC_IMAGE_SIZES = ((640, 400), (360, 480))


def verify_export(detector: Detector, path: Path, source: object, extra_images: Sequence[DecodedImage] = ()) -> None:
    """Raise `InputError` unless an export matches its checkpoint, in each backend and with the graph's own NMS.

    Args:
        detector: The checkpoint's detector.
        path: The export.
        source: The checkpoint's name, for error messages.
        extra_images: Images to compare on, besides two synthetic ones.
    """
    backend_names = list_installed_backends()
    onnx_detectors = [OnnxDetector(path, "cpu", name) for name in backend_names]
    onnx_detectors.append(OnnxDetector(path, "cpu", backend_names[0], use_graph_nms=True))
    total_box_count = 0
    for image in (*_create_synthetic_images(), *extra_images):
        box_count, matched_fraction = measure_output_parity(detector, onnx_detectors, image)
        total_box_count += box_count
        if matched_fraction < _MIN_MATCHED_FRACTION:
            mismatch = f"{1 - matched_fraction:.0%} of the top boxes on a {image.width}x{image.height} image"
            raise InputError(source, f"its export differs from it in {mismatch}, so none was written")
    if not total_box_count:
        raise InputError(source, "outputs no box at any score, so its export cannot be verified and none was written")
    logger.warning("the export matches the checkpoint on %d boxes, in %s", total_box_count, " and ".join(backend_names))


def _create_synthetic_images() -> list[DecodedImage]:
    rng = np.random.default_rng(0)
    rgb_images = [draw_synthetic_image(rng, width, height)[0] for width, height in _SYNTHETIC_IMAGE_SIZES]
    return [to_decoded_image(image[..., ::-1].copy()) for image in rgb_images]


def measure_output_parity(reference: Detector, detectors: Sequence[Detector], image: DecodedImage) -> tuple[int, float]:
    """Compare the top boxes of several detectors with those of a reference, however low their scores.

    Args:
        reference: The checkpoint's detector.
        detectors: The detectors to compare with it.
        image: The input.

    Returns:
        The number of boxes compared, and the minimum matched fraction over all detectors and both directions.
    """
    for score_threshold in (0.05, 1e-3, 1e-5, 0):
        (expected,) = reference.detect([image], score_threshold)
        # The margin keeps every compared box away from the threshold.
        if len(expected) >= _COMPARED_BOX_COUNT and expected.scores[_COMPARED_BOX_COUNT - 1] > 1.01 * score_threshold:
            break
    matched_fractions = []
    for detector in detectors:
        (actual,) = detector.detect([image], score_threshold)
        matched_fractions += [compute_matched_fraction(expected, actual), compute_matched_fraction(actual, expected)]
    return min(_COMPARED_BOX_COUNT, len(expected)), min(matched_fractions)


def compute_matched_fraction(reference: Detections, candidates: Detections) -> float:
    """Return the fraction of the top `reference` detections that have the same box, score and class in `candidates`."""
    if not len(reference):
        return 1
    boxes = reference.boxes[:_COMPARED_BOX_COUNT, None]
    scores = reference.scores[:_COMPARED_BOX_COUNT, None]
    class_ids = reference.class_ids[:_COMPARED_BOX_COUNT, None]
    box_errors = np.abs(boxes - candidates.boxes).max(2, initial=0)
    same_box = box_errors <= _BOX_TOLERANCE * max(reference.width, reference.height)
    same_box |= (scores > _SATURATED_SCORE) & (compute_iou(boxes, candidates.boxes) > 0.5)
    same_score = np.abs(scores - candidates.scores) <= _SCORE_TOLERANCE * scores
    same_class = class_ids == candidates.class_ids
    return float((same_box & same_score & same_class).any(1).mean())
