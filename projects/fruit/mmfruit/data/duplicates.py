"""Near-duplicate detection: resized, flipped, rotated, blurred, noisy or brightened copies, and frames of a pan.

Each image is reduced to a thumbnail. A descriptor that is invariant to flips and 90-degree rotations gives its
nearest neighbors in O(N log N). A pair is a duplicate if one thumbnail predicts the other at *every* pixel, given a
tone curve and a small camera motion. A mean error would merge frames of one conveyor belt, which differ only at the
objects. A larger camera motion rules out a belt, so there the correlation decides. Brightening clips highlights,
which no tone curve reproduces, so a larger error is accepted if the pair has fine detail that other images lack.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

THUMBNAIL_SIZE = 32
# F, the DCT frequencies per axis in a spectrum.
_NUM_FREQUENCIES = 6
# Nearest neighbors of each image that are verified.
_NUM_NEIGHBORS = 8
# The most similar images that `has_duplicate` verifies.
_NUM_DIRECT_COMPARISONS = 2
# Thumbnails per batch of the DCT, which bounds memory.
_SPECTRUM_BATCH_SIZE = 1024
# Pairs per batch of the least-squares fit.
_PAIR_BATCH_SIZE = 32
# FLANN's only deterministic index.
_FLANN_INDEX_KDTREE_SINGLE = 4
# A neighbor that the approximate search misses is at most this many times nearer than those it returns.
_MAX_APPROXIMATION_FACTOR = 5.0
# A spectrum with a smaller norm is noise, and is not scaled up to unit length.
_MIN_SPECTRUM_NORM = 100
# A residual is relative to the thumbnail's range of levels, or to this if the range is smaller.
_MIN_LEVEL_RANGE = 40
# The ratio test compares a pair's distance with the distance to the neighbor of this rank.
_RATIO_TEST_RANK = 30
# A pair passes the ratio test up to this ratio.
_MAX_DISTANCE_RATIO = 0.35
# Two images differ in exposure if their mean levels differ by this factor.
_MIN_EXPOSURE_RATIO = 1.08
# The gradients of a brightened copy and its source have at least this correlation.
_MIN_GRADIENT_CORRELATION = 0.75
# A higher gradient correlation with the ratio test's reference image means a fixed camera.
_MAX_REFERENCE_GRADIENT_CORRELATION = 0.5
# Frames of a panning camera have at least this correlation before alignment.
_MIN_PAN_CORRELATION = 0.6
# They have at least this correlation after alignment.
_MIN_ALIGNED_CORRELATION = 0.95
# A smaller shift, in thumbnail pixels, means a fixed camera.
_MIN_PAN_SHIFT = 0.5
# The largest shift that is searched, in thumbnail pixels.
_MAX_PAN_SHIFT = 5
_ALIGNMENT_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 15, 1e-3)


class _Thresholds(NamedTuple):
    """The limits for a duplicate. One direction of the fit may be worse, since blur and clipping are irreversible."""

    min_correlation: float
    max_residual: float
    max_inverse_residual: float


# For a pair that differs in exposure and has distinctive detail in common.
_EXPOSURE_THRESHOLDS = _Thresholds(min_correlation=0.85, max_residual=0.3, max_inverse_residual=0.6)
# For a pair that passes the ratio test.
_LENIENT_THRESHOLDS = _Thresholds(min_correlation=0.85, max_residual=0.22, max_inverse_residual=0.33)
# For any other pair. Where many images are similar, as on a belt, lenient thresholds would chain them into one group.
_STRICT_THRESHOLDS = _Thresholds(min_correlation=0.99, max_residual=0.07, max_inverse_residual=0.105)

_PIXEL_CENTERS = np.arange(THUMBNAIL_SIZE) + 0.5
_DCT_BASIS = np.cos(np.pi * np.outer(np.arange(_NUM_FREQUENCIES), _PIXEL_CENTERS) / THUMBNAIL_SIZE).astype(np.float32)
_AXIS_COORDINATES = np.linspace(-1, 1, THUMBNAIL_SIZE, dtype=np.float32)
# Each value's coordinates, from -1 to 1, in the shape of a thumbnail.
_Y, _X = _AXIS_COORDINATES[np.indices((THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3))[:2]]
_PIXEL_INDICES = np.arange(THUMBNAIL_SIZE**2).reshape(THUMBNAIL_SIZE, THUMBNAIL_SIZE)
# The eight dihedral transforms, as permutations of a thumbnail's pixels. The first is the identity.
_DIHEDRAL_PERMUTATIONS = np.array(
    [np.rot90(grid, k).ravel() for grid in (_PIXEL_INDICES, _PIXEL_INDICES.T) for k in range(4)]
)


def find_duplicate_pairs(thumbnails: np.ndarray) -> np.ndarray:
    """Find the pairs of near-duplicates.

    Args:
        thumbnails: (N, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3) uint8.

    Returns:
        (M, 2) indices into `thumbnails`.
    """
    if len(thumbnails) < 2:
        return np.zeros((0, 2), int)
    spectra = compute_spectra(thumbnails)
    pairs, passes_ratio_test, reference_indices = _find_candidate_pairs(spectra)
    transform_ids, correlations = _find_best_transforms(spectra[pairs])

    is_duplicate = np.zeros(len(pairs), bool)

    def verify_pairs(mask: np.ndarray, thresholds: _Thresholds) -> None:
        for batch in _iter_batches(mask & ~is_duplicate & (correlations >= thresholds.min_correlation)):
            first, second = _align_thumbnails(thumbnails, pairs[batch], transform_ids[batch])
            is_duplicate[batch] = _is_within_residuals(first, second, thresholds)

    verify_pairs(passes_ratio_test, _LENIENT_THRESHOLDS)
    verify_pairs(~passes_ratio_test, _STRICT_THRESHOLDS)

    pair_levels = thumbnails.reshape(len(thumbnails), -1).sum(1, np.uint32)[pairs]
    exposure_mask = pair_levels.max(1) > _MIN_EXPOSURE_RATIO * pair_levels.min(1)
    exposure_mask &= ~is_duplicate & (correlations >= _EXPOSURE_THRESHOLDS.min_correlation)
    for batch in _iter_batches(exposure_mask):
        exposure_mask[batch] = _correlate_gradients(thumbnails, spectra, pairs[batch]) >= _MIN_GRADIENT_CORRELATION
    for batch in _iter_batches(exposure_mask):
        reference_pairs = np.column_stack([pairs[batch, 0], reference_indices[pairs[batch, 0]]])
        reference_correlations = _correlate_gradients(thumbnails, spectra, reference_pairs)
        exposure_mask[batch] = reference_correlations <= _MAX_REFERENCE_GRADIENT_CORRELATION
    verify_pairs(exposure_mask, _EXPOSURE_THRESHOLDS)

    pan_mask = ~is_duplicate & passes_ratio_test & (transform_ids == 0) & (correlations >= _MIN_PAN_CORRELATION)
    for index in np.flatnonzero(pan_mask):
        gray_thumbnails = thumbnails[pairs[index]].mean(3, dtype=np.float32)
        is_duplicate[index] = _is_camera_pan(*gray_thumbnails)
    return pairs[is_duplicate]


def has_duplicate(thumbnail: np.ndarray, others: np.ndarray) -> bool:
    """Compare one image with the most similar of several, in time that barely grows with their number.

    Args:
        thumbnail: (THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3) uint8.
        others: At least one thumbnail of that shape.

    Returns:
        Whether `thumbnail` is a near-duplicate of one of `others`.
    """
    thumbnails = np.concatenate([thumbnail[None], others])
    spectra = compute_spectra(thumbnails)
    pairs = np.column_stack([np.zeros(len(others), int), np.arange(1, len(thumbnails))])
    _, correlations = _find_best_transforms(spectra[pairs])
    nearest_pairs = pairs[np.argsort(-correlations)[:_NUM_DIRECT_COMPARISONS]]
    return any(len(find_duplicate_pairs(thumbnails[pair])) for pair in nearest_pairs)


def compute_spectra(thumbnails: np.ndarray) -> np.ndarray:
    """Compute the lowest DCT coefficients of the gray levels, normalized for brightness and contrast.

    Args:
        thumbnails: (N, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3) uint8.

    Returns:
        (N, F, F) float32, each with a zero DC term and a norm of at most 1.
    """
    spectra = np.empty((len(thumbnails), _NUM_FREQUENCIES, _NUM_FREQUENCIES), np.float32)
    for start in range(0, len(thumbnails), _SPECTRUM_BATCH_SIZE):
        batch = slice(start, start + _SPECTRUM_BATCH_SIZE)
        channel_sums = thumbnails[batch] @ np.ones(3, np.float32)
        spectra[batch] = _DCT_BASIS @ channel_sums @ _DCT_BASIS.T
    spectra[:, 0, 0] = 0
    return spectra / np.linalg.norm(spectra, axis=(1, 2), keepdims=True).clip(_MIN_SPECTRUM_NORM)


def _iter_dihedral_spectra(spectra: np.ndarray) -> Iterator[np.ndarray]:
    """Yield `spectra` after each dihedral transform, in the order of `_DIHEDRAL_PERMUTATIONS`."""
    flip_signs = (-1) ** np.arange(spectra.shape[1], dtype=np.float32)
    for transformed in (spectra, spectra.swapaxes(1, 2)):
        for _ in range(4):
            yield transformed
            # Equivalent to `np.rot90` of the thumbnail.
            transformed = transformed.swapaxes(1, 2) * flip_signs[:, None]


def compute_descriptors(spectra: np.ndarray) -> np.ndarray:
    """Make spectra invariant to flips, which change only signs, and to 90-degree rotations, which also transpose.

    Args:
        spectra: (N, F, F), from `compute_spectra`.

    Returns:
        (N, F * F) float32.
    """
    rows, columns = np.triu_indices(_NUM_FREQUENCIES)
    upper = np.abs(spectra[:, rows, columns])
    lower = np.abs(spectra[:, columns, rows])
    return np.hstack([upper + lower, np.abs(upper - lower)[:, rows != columns]])


def _find_candidate_pairs(spectra: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pair each image with its nearest neighbors.

    Returns:
        The pairs (M, 2), whether each passes the ratio test (M,), and each image's reference in that test (N,).
    """
    # Equal descriptors would make the search quadratic, so only the first image with each one is indexed.
    descriptors, first_indices, descriptor_ids = np.unique(
        compute_descriptors(spectra).round(4), axis=0, return_index=True, return_inverse=True
    )
    neighbor_ids, distances = find_nearest_neighbors(descriptors, min(_RATIO_TEST_RANK, len(descriptors)))
    reference_distances = distances[:, -1:] if len(descriptors) >= _RATIO_TEST_RANK else np.inf
    reference_indices = first_indices[neighbor_ids[descriptor_ids, -1]]
    neighbor_ids = neighbor_ids[:, : _NUM_NEIGHBORS + 1]
    neighbor_passes = distances[:, : _NUM_NEIGHBORS + 1] <= _MAX_DISTANCE_RATIO * reference_distances

    neighbor_pairs = np.column_stack([first_indices.repeat(neighbor_ids.shape[1]), first_indices[neighbor_ids].ravel()])
    equal_pairs = np.column_stack([np.arange(len(spectra)), first_indices[descriptor_ids]])
    directed_pairs = np.concatenate([neighbor_pairs, equal_pairs])
    directed_passes = np.concatenate([neighbor_passes.ravel(), np.ones(len(equal_pairs), bool)])
    distinct_mask = directed_pairs[:, 0] != directed_pairs[:, 1]
    pairs, pair_ids = np.unique(np.sort(directed_pairs[distinct_mask]), axis=0, return_inverse=True)
    # A pair passes if it does in either direction.
    return pairs, np.bincount(pair_ids, directed_passes[distinct_mask]) > 0, reference_indices


def find_nearest_neighbors(points: np.ndarray, num_neighbors: int) -> tuple[np.ndarray, np.ndarray]:
    """Search a k-d tree for each point's approximate nearest neighbors, the point itself first.

    Args:
        points: (N, D). Many equal points make the search quadratic.
        num_neighbors: K, at most N.

    Returns:
        The indices (N, K) and the Euclidean distances (N, K).
    """
    points = np.ascontiguousarray(points, np.float32)
    tree = cv2.flann.Index(points, {"algorithm": _FLANN_INDEX_KDTREE_SINGLE})
    indices, squared_distances = tree.knnSearch(points, num_neighbors, params={"eps": _MAX_APPROXIMATION_FACTOR**2 - 1})
    return indices, np.sqrt(squared_distances)


def _find_best_transforms(pair_spectra: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From (M, 2, F, F), return the dihedral transform that best aligns each pair, and the correlation after it."""
    first, second = pair_spectra.swapaxes(0, 1)
    correlations = [np.einsum("nuv,nuv->n", first, transformed) for transformed in _iter_dihedral_spectra(second)]
    return np.argmax(correlations, 0), np.max(correlations, 0)


def _iter_batches(mask: np.ndarray) -> Iterator[np.ndarray]:
    indices = np.flatnonzero(mask)
    for start in range(0, len(indices), _PAIR_BATCH_SIZE):
        yield indices[start : start + _PAIR_BATCH_SIZE]


def _align_thumbnails(
    thumbnails: np.ndarray, pairs: np.ndarray, transform_ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair's first thumbnail, and its second after the dihedral transform."""
    first = thumbnails[pairs[:, 0]]
    flat_thumbnails = thumbnails.reshape(len(thumbnails), -1, 3)
    second = flat_thumbnails[pairs[:, 1, None], _DIHEDRAL_PERMUTATIONS[transform_ids]]
    return first, second.reshape(first.shape)


def _correlate_gradients(thumbnails: np.ndarray, spectra: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return (M,), the cosine similarity of each pair's gray-level gradients after its best dihedral transform."""
    transform_ids, _ = _find_best_transforms(spectra[pairs])
    channel_sums = np.stack(_align_thumbnails(thumbnails, pairs, transform_ids)) @ np.ones(3, np.float32)
    differences = [np.diff(channel_sums, axis=axis).reshape(2, len(pairs), -1) for axis in (2, 3)]
    gradients = np.concatenate(differences, 2)
    return np.vecdot(*gradients) / np.sqrt(np.vecdot(gradients, gradients).prod(0)).clip(1)


def _is_within_residuals(first: np.ndarray, second: np.ndarray, thresholds: _Thresholds) -> np.ndarray:
    """Return whether each pair of aligned thumbnails predict each other within `thresholds`."""
    residuals = np.full((2, len(first)), np.inf)
    residuals[0] = _compute_max_residuals(first, second)
    viable_mask = residuals[0] <= thresholds.max_inverse_residual
    if viable_mask.any():
        residuals[1, viable_mask] = _compute_max_residuals(second[viable_mask], first[viable_mask])
    return (residuals.min(0) <= thresholds.max_residual) & (residuals.max(0) <= thresholds.max_inverse_residual)


def _compute_max_residuals(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Fit a tone curve, shift, scale and rotation of each source to its target. Return the largest relative error."""
    levels = sources.astype(np.float32) / 128 - 1
    gradient_y, gradient_x = np.gradient(levels, axis=(1, 2))
    tone_terms = (np.ones_like(levels), levels, levels * levels)
    # To first order: two shifts, two scales and a rotation.
    motion_terms = (gradient_y, gradient_x, gradient_y * _Y, gradient_x * _X, gradient_y * _X - gradient_x * _Y)
    terms = np.stack([*tone_terms, *motion_terms], 1).reshape(len(sources), -1, sources[0].size)
    # A copy, because NumPy's special case for A @ A.T is slow on thin matrices.
    design_matrices = np.ascontiguousarray(terms.swapaxes(1, 2))
    target_levels = targets.reshape(len(targets), -1, 1).astype(np.float32)
    ridge = 1e-3 * np.eye(terms.shape[1], dtype=np.float32)
    coefficients = np.linalg.solve(terms @ design_matrices + ridge, terms @ target_levels)
    predicted_levels = (design_matrices @ coefficients).clip(0, 255)
    level_ranges = np.ptp(target_levels, axis=(1, 2)).clip(_MIN_LEVEL_RANGE)
    return np.abs(predicted_levels - target_levels).max((1, 2)) / level_ranges


def _is_camera_pan(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two gray thumbnails show one scene, shifted as a whole."""
    # On a textureless background, any object aligns with any other.
    if np.median(np.abs(np.gradient(first)).min(0)) < 1:
        return False
    # Only the center is aligned, because the margin may be outside the other frame.
    margin = _MAX_PAN_SHIFT
    template = first[margin:-margin, margin:-margin].copy()
    initial_warp = np.array([[1, 0, margin], [0, 1, margin]], np.float32)
    try:
        correlation, warp = cv2.findTransformECC(
            template, second, initial_warp.copy(), cv2.MOTION_AFFINE, _ALIGNMENT_CRITERIA
        )
    except cv2.error:  # The alignment did not converge.
        return False
    template_center = [len(template) / 2, len(template) / 2, 1]
    shift = np.abs((warp - initial_warp) @ template_center).max()
    return correlation >= _MIN_ALIGNED_CORRELATION and _MIN_PAN_SHIFT <= shift <= _MAX_PAN_SHIFT
