"""From boxes as an annotation file states them to boxes in pixels of the EXIF-transposed image."""

from math import isclose

from mmfruit.data.formats.base import RawAnnotations, RawImageAnnotation
from mmfruit.errors import InputError
from mmfruit.media.image_io import ImageHeader
from mmfruit.structures.annotations import Box

# A box is clipped without a note if it exceeds the image by no more than this fraction of its size.
_MAX_SILENT_OVERSHOOT = 0.02
# The relative difference up to which two aspect ratios are equal.
_ASPECT_RATIO_TOLERANCE = 0.02
# Normalized corners that are read as COCO's position and size add up to this at most.
_MAX_NORMALIZED_COORDINATE = 2


def normalize_boxes(
    annotation: RawImageAnnotation, header: ImageHeader, annotations: RawAnnotations
) -> tuple[Box, ...]:
    """Rescale, transpose and clip the boxes of one image, and drop repeated and empty ones.

    Args:
        annotation: The boxes as their file states them.
        header: The image's size and EXIF orientation.
        annotations: Receives the notes.

    Returns:
        The boxes in pixels of the EXIF-transposed image.
    """
    if not annotation.is_normalized:
        _validate_pixel_coordinates(annotation)
    (width, height), orientation = _resolve_coordinate_frame(annotation, header, annotations)
    unique_boxes = dict.fromkeys(annotation.boxes)
    if len(unique_boxes) < len(annotation.boxes):
        annotations.add_note(annotation.file, "repeats a box; counted once")
    boxes = []
    for box in unique_boxes:
        left, top = _transpose_point(box.x0 / width, box.y0 / height, orientation)
        right, bottom = _transpose_point(box.x1 / width, box.y1 / height, orientation)
        x0, x1 = _to_pixel_range(left, right, header.width)
        y0, y1 = _to_pixel_range(top, bottom, header.height)
        if not (x0 < x1 and y0 < y1):
            annotations.add_note(annotation.file, f"a box of {box.label} has no area inside the image; left out")
            continue
        overshoot = max(-min(left, top, right, bottom), max(left, top, right, bottom) - 1)
        if overshoot > _MAX_SILENT_OVERSHOOT:
            annotations.add_note(annotation.file, "a box extends well beyond the image; clipped to it")
        boxes.append(Box(box.label, x0, y0, x1, y1, box.ignored, box.crowd))
    return tuple(boxes)


def _validate_pixel_coordinates(annotation: RawImageAnnotation) -> None:
    if any(abs(coordinate) > _MAX_NORMALIZED_COORDINATE for box in annotation.boxes for coordinate in box[1:5]):
        return
    # Integers such as 0, 0, 1, 1 are a stray click in the corner.
    if any(coordinate % 1 for box in annotation.boxes for coordinate in box[1:5]):
        raise InputError(annotation.file, "expected coordinates in pixels, got normalized ones in [0, 1]")


def _resolve_coordinate_frame(
    annotation: RawImageAnnotation, header: ImageHeader, annotations: RawAnnotations
) -> tuple[tuple[float, float], int]:
    """Return the width and height that the coordinates refer to, and the EXIF orientation still to be applied."""
    image_size = header.width, header.height
    stated_size = annotation.size or image_size
    stated_width, stated_height = stated_size
    aspect_ratio = header.width / header.height
    size_mismatch = f"annotates a {stated_width:g}x{stated_height:g} image, but"

    if not _is_same_ratio(stated_width / stated_height, aspect_ratio):
        if not (header.is_transposed and _is_same_ratio(stated_height / stated_width, aspect_ratio)):
            image_name = annotation.image_path.name
            raise InputError(annotation.file, f"{size_mismatch} {image_name} is {header.width}x{header.height}")
        # The stated size is that of the stored image. Usually the boxes refer to it too.
        swapped_size = stated_height, stated_width
        fits_only_swapped = _contains_boxes(swapped_size, annotation) and not _contains_boxes(stated_size, annotation)
        if annotation.is_exif_transposed or fits_only_swapped:
            return swapped_size, 1
        return stated_size, header.orientation

    if stated_size != image_size:
        message = f"{size_mismatch} the image is {header.width}x{header.height}; the boxes are rescaled"
        annotations.add_note(annotation.file, message)
    size_shows_orientation = annotation.size and header.is_transposed and not _is_same_ratio(aspect_ratio, 1)
    if header.orientation != 1 and not (annotation.is_exif_transposed or size_shows_orientation):
        message = "is rotated by EXIF, and its annotations do not show whether they are; read as EXIF-transposed"
        annotations.add_note(annotation.image_path, message)
    return (1, 1) if annotation.is_normalized else stated_size, 1


def _is_same_ratio(first: float, second: float) -> bool:
    return isclose(first, second, rel_tol=_ASPECT_RATIO_TOLERANCE)


def _contains_boxes(size: tuple[float, float], annotation: RawImageAnnotation) -> bool:
    max_x, max_y = (length * (1 + _MAX_SILENT_OVERSHOOT) for length in size)
    return all(max(box.x0, box.x1) <= max_x and max(box.y0, box.y1) <= max_y for box in annotation.boxes)


def _to_pixel_range(first: float, second: float, length: int) -> tuple[float, float]:
    """Sort two normalized coordinates, clip them to [0, 1] and scale them by `length`."""
    low, high = (first, second) if first < second else (second, first)
    return round(min(max(low, 0.0), 1.0) * length, 3), round(min(max(high, 0.0), 1.0) * length, 3)


def _transpose_point(x: float, y: float, orientation: int) -> tuple[float, float]:
    """Map a normalized point of the stored image to the EXIF-transposed one. `orientation` is 1, or 5 to 8."""
    if orientation == 1:
        return x, y
    return {5: (y, x), 6: (1 - y, x), 7: (1 - y, 1 - x), 8: (y, 1 - x)}[orientation]
