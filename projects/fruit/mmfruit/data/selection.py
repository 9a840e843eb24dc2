"""Selecting the images that are most worth labelling, from what a detector saw in them.

Objects are clustered by color and size, and scenes by color and layout. A selection's value is the sum, over those
clusters and over the directories, of the square root of how much of each it contains. That function is submodular, so
greedy selection is near its optimum: each image adds most of what the earlier ones lack.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from mmfruit.data.duplicates import compute_spectra, has_duplicate
from mmfruit.data.groups import find_components, find_links
from mmfruit.structures.annotations import ImageRecord

# The clusters of objects.
_NUM_OBJECT_CLUSTERS = 32
# There is one cluster of scenes for each image to select, up to this many.
_MAX_SCENE_CLUSTERS = 256
_KMEANS_CRITERIA = (cv2.TERM_CRITERIA_COUNT, 15, 0)
# OpenCV takes a seed as a 32-bit integer.
_NUM_SEEDS = 2**31
# An image's objects weigh at most this many times the mean image's, since each of them has to be labelled.
_MAX_RELATIVE_WEIGHT = 3
# The weight of the scenes, and of the directories, relative to that of the objects.
_PARTITION_WEIGHT = 0.5
# The bins of a scene's color histogram, for each channel.
_NUM_COLOR_BINS = 4
# The norm of a scene's layout features. That of its color features is 1.
_LAYOUT_NORM = 0.3
# A larger group of near-duplicates may be a chain, such as a pan, whose ends show different scenes.
_MAX_COPY_GROUP_SIZE = 12
# Selected frames are at least this fraction of an even spacing apart, since adjacent ones show the same objects.
_MIN_FRAME_SPACING = 1 / 3


@dataclass(frozen=True, slots=True, eq=False)
class Candidate:
    """An image or video frame that may be selected.

    Args:
        path: The image or video file.
        frame: The frame's index in the video, or None for an image.
        thumbnail: (THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3) uint8.
        object_features: (N, D) float32, the appearance of each detected object.
        object_weights: (N,), the value of a label for each.
        is_labeled: Whether the detector's dataset already has the image.
    """

    path: Path
    frame: int | None
    thumbnail: np.ndarray
    object_features: np.ndarray
    object_weights: np.ndarray
    is_labeled: bool = False


def select_candidates(candidates: Sequence[Candidate], count: int, seed: int = 0) -> list[Candidate]:
    """Select varied images, none of which is labeled or is a near-duplicate of a labeled or another selected one.

    Args:
        candidates: At least one image.
        count: The number to select.
        seed: The seed of the clustering.

    Returns:
        At most `count` of `candidates`, the most valuable first.
    """
    thumbnails = np.stack([candidate.thumbnail for candidate in candidates])
    available_mask = np.array([not candidate.is_labeled for candidate in candidates])
    labeled_indices = np.flatnonzero(~available_mask).tolist()
    coverage = _Coverage(candidates, thumbnails, count, seed)
    duplicate_filter = _DuplicateFilter(candidates, thumbnails, count)
    for index in labeled_indices:
        coverage.add_image(index)
        duplicate_filter.add_image(index)

    selected_candidates: list[Candidate] = []
    while len(selected_candidates) < count and available_mask.any():
        ranking = np.argsort(-coverage.compute_gains(), kind="stable")
        for index in ranking[available_mask[ranking]].tolist():
            available_mask[index] = False
            if not duplicate_filter.is_duplicate(index):
                selected_candidates.append(candidates[index])
                coverage.add_image(index)
                duplicate_filter.add_image(index)
                break
    return selected_candidates


class _Coverage:
    """How much of each object cluster, scene cluster and directory the added images contain.

    Before its weight, each of the three terms is `sqrt(N)` for N evenly spread, average images.
    """

    def __init__(self, candidates: Sequence[Candidate], thumbnails: np.ndarray, count: int, seed: int) -> None:
        self._object_weights = _compute_object_cluster_weights(candidates, seed)
        self._object_totals = np.zeros(_NUM_OBJECT_CLUSTERS, np.float32)
        scene_ids = _assign_clusters(_compute_scene_features(thumbnails), min(count, _MAX_SCENE_CLUSTERS), seed)
        directories = [str(item.path.parent if item.frame is None else item.path) for item in candidates]
        _, directory_ids = np.unique(directories, return_inverse=True)
        # For each partition of the images, every image's part and the number of added images in each part.
        self._partitions = [(part_ids, np.zeros(part_ids.max() + 1)) for part_ids in (scene_ids, directory_ids)]

    def add_image(self, index: int) -> None:
        self._object_totals += self._object_weights[index]
        for part_ids, image_counts in self._partitions:
            image_counts[part_ids[index]] += 1

    def compute_gains(self) -> np.ndarray:
        """Return (N,), the value that each candidate would add."""
        gains = _compute_root_gains(self._object_totals, self._object_weights).sum(1)
        for part_ids, image_counts in self._partitions:
            gains += _PARTITION_WEIGHT * _compute_root_gains(image_counts, 1)[part_ids]
        return gains


def _compute_root_gains(totals: np.ndarray, increments: np.ndarray | float) -> np.ndarray:
    return (np.sqrt(totals + increments) - np.sqrt(totals)) / len(totals) ** 0.5


def _compute_object_cluster_weights(candidates: Sequence[Candidate], seed: int) -> np.ndarray:
    """Return (N, _NUM_OBJECT_CLUSTERS), the weight of each image's objects in each cluster."""
    features = np.concatenate([candidate.object_features for candidate in candidates])
    object_weights = np.concatenate([candidate.object_weights for candidate in candidates])
    image_indices = np.repeat(np.arange(len(candidates)), [len(candidate.object_weights) for candidate in candidates])
    weights = np.zeros((len(candidates), _NUM_OBJECT_CLUSTERS), np.float32)
    if not object_weights.any():
        return weights
    np.add.at(weights, (image_indices, _assign_clusters(features, _NUM_OBJECT_CLUSTERS, seed)), object_weights)
    image_weights = weights.sum(1, keepdims=True)
    # Images without objects, as of an empty belt, would make every other image look crowded.
    mean_weight = image_weights[image_weights > 0].mean()
    return weights / np.maximum(mean_weight, image_weights / _MAX_RELATIVE_WEIGHT)


def _compute_scene_features(thumbnails: np.ndarray) -> np.ndarray:
    """Return (N, D): the square root of each color histogram, for the Hellinger distance, and each spectrum."""
    histograms = np.array(
        [cv2.calcHist([thumbnail], [0, 1, 2], None, [_NUM_COLOR_BINS] * 3, [0, 256] * 3) for thumbnail in thumbnails]
    ).reshape(len(thumbnails), -1)
    color_features = np.sqrt(histograms / histograms.sum(1, keepdims=True))
    layout_features = _LAYOUT_NORM * compute_spectra(thumbnails).reshape(len(thumbnails), -1)
    return np.hstack([color_features, layout_features])


def _assign_clusters(features: np.ndarray, num_clusters: int, seed: int) -> np.ndarray:
    """Return (N,), the k-means cluster of each row of `features`."""
    if len(features) <= num_clusters:
        return np.arange(len(features))
    cv2.setRNGSeed(seed % _NUM_SEEDS)
    cluster_ids = np.zeros((len(features), 1), np.int32)
    points = np.ascontiguousarray(features, np.float32)
    return cv2.kmeans(points, num_clusters, cluster_ids, _KMEANS_CRITERIA, 1, cv2.KMEANS_PP_CENTERS)[1].ravel()


class _DuplicateFilter:
    """Recognizes the near-duplicates of the added images, and the video frames next to them."""

    def __init__(self, candidates: Sequence[Candidate], thumbnails: np.ndarray, count: int) -> None:
        self._candidates = candidates
        self._thumbnails = thumbnails
        records = [ImageRecord(candidate.path, 0, 0, ()) for candidate in candidates]
        self._group_ids = find_components(len(candidates), find_links(records, thumbnails))
        self._group_sizes = Counter(self._group_ids)
        frames = [candidate for candidate in candidates if candidate.frame is not None]
        max_frame_count = count + sum(candidate.is_labeled for candidate in frames)
        self._frame_spacings = {
            path: _MIN_FRAME_SPACING * frame_count / max_frame_count
            for path, frame_count in Counter(candidate.path for candidate in frames).items()
        }
        self._indices_by_group: dict[int, list[int]] = defaultdict(list)
        self._frames_by_video: dict[Path, list[int]] = defaultdict(list)

    def add_image(self, index: int) -> None:
        candidate = self._candidates[index]
        self._indices_by_group[self._group_ids[index]].append(index)
        if candidate.frame is not None:
            self._frames_by_video[candidate.path].append(candidate.frame)

    def is_duplicate(self, index: int) -> bool:
        candidate = self._candidates[index]
        if candidate.frame is not None:
            frame_distances = np.abs(np.subtract(self._frames_by_video[candidate.path], candidate.frame))
            if (frame_distances < self._frame_spacings[candidate.path]).any():
                return True
        group_id = self._group_ids[index]
        if not (added_indices := self._indices_by_group[group_id]):
            return False
        is_copy_group = self._group_sizes[group_id] <= _MAX_COPY_GROUP_SIZE
        return is_copy_group or has_duplicate(candidate.thumbnail, self._thumbnails[added_indices])
