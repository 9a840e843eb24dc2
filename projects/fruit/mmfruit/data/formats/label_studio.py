"""Label Studio's JSON and JSON-MIN exports: a list of tasks, with coordinates in percent of the image size."""

from pathlib import Path
from typing import Any

from mmfruit.data.formats.base import RawAnnotations, parse_label, parse_number, parse_size
from mmfruit.data.formats.file_index import parse_stated_path
from mmfruit.data.formats.image_list import ListedImage, add_listed_images
from mmfruit.data.formats.image_matcher import ImageMatcher
from mmfruit.data.formats.shapes import enclose_ellipse, enclose_points, parse_points, rotate_box
from mmfruit.errors import InputError
from mmfruit.structures.annotations import Box

# The key of a region's class depends on the control that it was drawn with.
_LABEL_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "labels")
# The keys that make a result a region with an area, as opposed to a key point or a choice.
_AREA_KEYS = {"height", "points", "radiusX", "rle"}


def read_label_studio(document: Any, file: Path, matcher: ImageMatcher, annotations: RawAnnotations) -> None:
    """Add `document`, the content of `file`, to `annotations`, with the images that `matcher` finds."""
    listed_images = []
    for task in document if isinstance(document, list) else [document]:
        location = f"task {task.get('id')}"
        results = _select_results(task, file, annotations) if "data" in task else _collect_minimal_results(task)
        if results is not None:
            stated_path = _find_image_path(task.get("data", task), file, location)
            listed_images.append(_parse_results(results, stated_path, file, location, annotations))
    add_listed_images(listed_images, file, matcher, annotations)


def _find_image_path(data: dict[str, Any], file: Path, location: str) -> str:
    for url in data.values():
        # Local storage is served as /data/local-files/?d=PATH, and a signed URL ends in a query.
        path = str(url).rpartition("?d=")[2].partition("?")[0]
        stated = parse_stated_path(path)
        if stated.stem != stated.name:
            return path
    raise InputError(file, f"{location}: expected an image's path among the keys {list(data)}")


def _select_results(task: dict[str, Any], file: Path, annotations: RawAnnotations) -> list[dict[str, Any]] | None:
    """Return the results of the task's ground truth or latest annotation, or None if it is not annotated."""
    versions = [entry for entry in task.get("annotations") or [] if not entry.get("was_cancelled")]
    if not versions:
        return None
    if len(versions) > 1:
        annotations.add_note(file, "a task has several annotations; the ground truth, or else the latest, is read")
    selected = max(reversed(versions), key=lambda entry: (bool(entry.get("ground_truth")), entry.get("updated_at", "")))
    # With a separate <Labels> control a region has two results with one id, and only one of them has the class.
    results_by_id: dict[object, dict[str, Any]] = {}
    for index, result in enumerate(selected["result"]):
        results_by_id.setdefault(result.get("id", index), {}).update(result, **result.get("value", {}))
    return list(results_by_id.values())


def _collect_minimal_results(task: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Return the regions of a JSON-MIN task, which are lists under the names of the user's controls."""
    if not task.get("annotation_id"):
        return None
    lists = (value for value in task.values() if isinstance(value, list))
    return [result for results in lists for result in results if isinstance(result, dict)]


def _parse_results(
    results: list[dict[str, Any]], stated_path: str, file: Path, location: str, annotations: RawAnnotations
) -> ListedImage:
    regions = [result for result in results if result.keys() & _AREA_KEYS]
    if any("keypointlabels" in result for result in results):
        annotations.add_skipped_shape(file, "key point")
    size = parse_size(regions[0].get("original_width"), regions[0].get("original_height"), file) if regions else None
    boxes = [_parse_region(region, size or (1, 1), file, location) for region in regions]
    return ListedImage(stated_path, boxes, size, is_normalized=size is None, is_exif_transposed=True)


def _parse_region(region: dict[str, Any], size: tuple[float, float], file: Path, location: str) -> Box:
    def parse_percentages(x_key: str, y_key: str) -> tuple[float, float]:
        x, y = (parse_number(region[key], file, f"{location}, {key}") for key in (x_key, y_key))
        return x * size[0] / 100, y * size[1] / 100

    if "rle" in region:
        raise InputError(file, f"{location} has a brush mask, expected rectangles, polygons or ellipses")
    labels: list[Any] = next(filter(None, map(region.get, _LABEL_KEYS)), [])
    label = parse_label(labels[0] if len(labels) == 1 else labels, file, location)
    if "points" in region:
        points = parse_points(region["points"], file, location)
        return enclose_points(label, [(x * size[0] / 100, y * size[1] / 100) for x, y in points])
    x, y = parse_percentages("x", "y")
    angle = parse_number(region.get("rotation") or 0, file, f"{location}, rotation")
    if "radiusX" in region:
        return enclose_ellipse(label, (x, y), *parse_percentages("radiusX", "radiusY"), angle)
    width, height = parse_percentages("width", "height")
    return rotate_box(Box(label, x, y, x + width, y + height), angle, pivot=(x, y))
