"""The orders in which images may have been recorded: by the numbers in their names, by capture time, by similarity."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path

import numpy as np
from PIL import ExifTags

from mmfruit.data.duplicates import compute_spectra, find_nearest_neighbors
from mmfruit.data.groups import ROBOFLOW_SEPARATOR
from mmfruit.errors import InputError
from mmfruit.media.image_io import open_image
from mmfruit.structures.annotations import ImageRecord

_LABEL_STUDIO_PREFIX = re.compile(r"^[0-9a-f]{8}-(?=.*[^0-9a-f-])")
_NUMBER = re.compile(r"[0-9]+")
# Capture times are read from every image only if one of this many samples has one.
_NUM_EXIF_SAMPLES = 8
# An image's predecessor and successor are sought among this many nearest neighbors.
_NUM_NEIGHBORS = 3


def order_by_name(records: Sequence[ImageRecord], indices: Sequence[int]) -> list[list[int]]:
    """Sort the images of each directory whose names differ only in numbers.

    Args:
        records: The dataset's images.
        indices: The ones to order.

    Returns:
        Lists of at least two indices.
    """
    indices_by_pattern: dict[Hashable, dict[tuple[int, ...], int]] = defaultdict(dict)
    for index in indices:
        path = records[index].path
        name = _LABEL_STUDIO_PREFIX.sub("", path.stem.partition(ROBOFLOW_SEPARATOR)[0])
        numbers = tuple(map(int, _NUMBER.findall(name)))
        indices_by_pattern[path.parts[:-1], _NUMBER.sub("0", name)].setdefault(numbers, index)
    return [
        [index for _, index in sorted(indices_by_numbers.items())]
        for indices_by_numbers in indices_by_pattern.values()
        if len(indices_by_numbers) > 1
    ]


def order_by_capture_time(records: Sequence[ImageRecord], indices: Sequence[int]) -> list[list[int]]:
    """Sort the images of each camera model by their EXIF capture time.

    Args:
        records: The dataset's images.
        indices: The ones to order. Those without a capture time are omitted.

    Returns:
        Lists of at least two indices.
    """
    sample_indices = indices[:: max(1, len(indices) // _NUM_EXIF_SAMPLES)]
    if not any(_read_camera_and_time(records[index].path) for index in sample_indices):
        return []
    entries_by_camera = defaultdict(list)
    for index in indices:
        if camera_and_time := _read_camera_and_time(records[index].path):
            camera, capture_time = camera_and_time
            entries_by_camera[camera].append((capture_time, records[index].path, index))
    return [[index for *_, index in sorted(entries)] for entries in entries_by_camera.values() if len(entries) > 1]


def _read_camera_and_time(image_path: Path) -> tuple[str, str] | None:
    """Return the camera model, and the capture time as text that sorts chronologically."""
    try:
        with open_image(image_path) as image:
            exif = image.getexif()
            tags = dict(exif) | exif.get_ifd(ExifTags.IFD.Exif)
    except InputError, TypeError:  # The pixels are usable without EXIF data.
        return None
    capture_time = tags.get(ExifTags.Base.DateTimeOriginal) or tags.get(ExifTags.Base.DateTime)
    if not capture_time:
        return None
    return str(tags.get(ExifTags.Base.Model)), f"{capture_time}.{tags.get(ExifTags.Base.SubsecTimeOriginal, '')}"


def order_by_similarity(thumbnails: np.ndarray, indices: Sequence[int]) -> list[list[int]]:
    """Chain images into paths, joining the most similar pairs first (the greedy edge heuristic).

    Args:
        thumbnails: The dataset's thumbnails.
        indices: The images to order.

    Returns:
        Lists of at least two indices.
    """
    if len(indices) < 2:
        return []
    spectra = compute_spectra(thumbnails[indices]).reshape(len(indices), -1)
    points, first_rows = np.unique(spectra.round(4), axis=0, return_index=True)
    neighbors, distances = find_nearest_neighbors(points, min(_NUM_NEIGHBORS + 1, len(points)))
    edge_order = np.argsort(distances, axis=None, kind="stable")
    edges = zip((edge_order // neighbors.shape[1]).tolist(), neighbors.ravel()[edge_order].tolist(), strict=True)

    # Each path is stored under both of its ends.
    paths_by_end = {node: [node] for node in range(len(points))}
    for first, second in edges:
        first_path = paths_by_end.get(first)
        second_path = paths_by_end.get(second)
        if first_path is None or second_path is None or first_path is second_path:
            continue
        del paths_by_end[first], paths_by_end[second]
        head = first_path if first_path[-1] == first else first_path[::-1]
        tail = second_path if second_path[0] == second else second_path[::-1]
        path = head + tail
        paths_by_end[path[0]] = paths_by_end[path[-1]] = path
    paths = [path for end, path in paths_by_end.items() if path[0] == end and len(path) > 1]
    return [[indices[first_rows[node]] for node in path] for path in paths]
