"""Drawing false positives, false negatives and misclassified objects."""

from collections.abc import Sequence
from pathlib import Path

from mmfruit.evaluation.matching import IGNORED, NO_MATCH, ImageEvaluation
from mmfruit.media.image_io import DRAWN_SUFFIX, create_decoder_pool, get_decoder_count
from mmfruit.utils.output_guard import validate_output_directory, validate_output_file
from mmfruit.utils.progress import create_progress_bar
from mmfruit.visualization.boxes import BoxOverlay, draw_overlays, is_annotated_image
from mmfruit.visualization.fonts import select_font

_TRUE_POSITIVE_COLOR = "#ffffff"
_FALSE_NEGATIVE_COLOR = "#ffea00"
_FALSE_POSITIVE_COLOR = "#ff80ff"
_MISCLASSIFIED_COLOR = "#00e5ff"
_FILE_PATTERN = f"worst-[0-9]*{DRAWN_SUFFIX}"


def validate_draw_directory(output_directory: Path, overwrite: bool = False) -> None:
    """Raise `InputError` unless `draw_detection_errors` may write into `output_directory`, given `overwrite`."""
    validate_output_directory(output_directory)
    for path in output_directory.glob(_FILE_PATTERN):
        validate_output_file(path, is_annotated_image, overwrite)


def draw_detection_errors(
    evaluations: Sequence[ImageEvaluation], score_threshold: float, output_directory: Path
) -> None:
    """Write an annotated copy of each image, numbered in descending order of its error count.

    Args:
        evaluations: The images' ground truth and detections.
        score_threshold: The minimum score of a detection.
        output_directory: Gets the `worst-*.drawn.jpg` files, which replace an earlier set. The caller checks
            it with `validate_draw_directory`.
    """
    font_file, display_names = select_font(evaluations[0].detections.classes)
    annotated_images = [
        (evaluation.record.path, build_error_overlays(evaluation, score_threshold, display_names))
        for evaluation in evaluations
    ]
    annotated_images.sort(key=lambda annotated_image: -_count_errors(annotated_image[1]))
    # The files of an earlier ranking would interleave with these.
    for stale_path in filter(is_annotated_image, output_directory.glob(_FILE_PATTERN)):
        stale_path.unlink()
    num_digits = len(str(len(annotated_images)))

    def draw_image(index: int) -> None:
        image_path, overlays = annotated_images[index]
        output_path = output_directory / f"worst-{index + 1:0{num_digits}}-{image_path.stem}{DRAWN_SUFFIX}"
        draw_overlays(image_path, overlays, font_file, output_path)

    with create_decoder_pool() as pool:
        results = pool.map(draw_image, range(len(annotated_images)), buffersize=2 * get_decoder_count())
        list(create_progress_bar(results, total=len(annotated_images), desc="draw", unit="image"))


def _count_errors(overlays: Sequence[BoxOverlay]) -> int:
    return sum(overlay.color != _TRUE_POSITIVE_COLOR for overlay in overlays)


def build_error_overlays(
    evaluation: ImageEvaluation, score_threshold: float, display_names: Sequence[str]
) -> list[BoxOverlay]:
    """Color and caption one image's boxes by their match result.

    Args:
        evaluation: The image's ground truth and detections.
        score_threshold: The minimum score of a detection.
        display_names: The name to draw for each class.

    Returns:
        The overlays of the detections, followed by those of the false negatives.
    """
    detections = evaluation.detections
    matches = evaluation.match_across_classes(score_threshold)
    overlays = []
    for index, gt_index in enumerate(matches):
        if gt_index == IGNORED:
            continue
        box = detections.boxes[index]
        pred_label = detections.class_ids[index]
        if gt_index == NO_MATCH:
            caption = f"false {display_names[pred_label]} {detections.scores[index]:.2f}"
            overlays.append(BoxOverlay(box, caption, _FALSE_POSITIVE_COLOR))
        elif (gt_label := evaluation.gt_labels[gt_index]) != pred_label:
            caption = f"{display_names[gt_label]} predicted as {display_names[pred_label]}"
            overlays.append(BoxOverlay(box, caption, _MISCLASSIFIED_COLOR))
        else:
            overlays.append(BoxOverlay(box, "", _TRUE_POSITIVE_COLOR))
    gt_bboxes = evaluation.record.get_xyxy()
    for gt_index in evaluation.find_false_negatives(matches):
        caption = f"missed {display_names[evaluation.gt_labels[gt_index]]}"
        overlays.append(BoxOverlay(gt_bboxes[gt_index], caption, _FALSE_NEGATIVE_COLOR))
    return overlays
