"""One-way hashes that let a checkpoint recognize its images without revealing them.

| Hash | Unchanged by |
|---|---|
| Content | Renaming |
| Pixel | Also metadata edits, lossless re-saving, flips and 90-degree rotations |
| Perceptual | Also re-encoding and resizing |

They are stored in users' files, so their definitions must not change.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from hashlib import sha256
from itertools import product
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from mmfruit.data.duplicates import THUMBNAIL_SIZE, compute_descriptors, compute_spectra, find_nearest_neighbors
from mmfruit.media.image_io import create_decoder_pool, read_image
from mmfruit.structures.annotations import ImageRecord

PIXEL_HASH_PREFIX = "pixels:"
_PERCEPTUAL_HASH_PREFIX = "perceptual:"
# The bin width of each descriptor component. A descriptor's norm is between 1 and 2.
_QUANTIZATION_STEP = 0.1
# Re-encoding moves a component by less than this, so one that is this near a bin's edge is tried in both bins.
_MAX_COMPONENT_NOISE = 0.012
# At most this many components are tried in both bins, which takes 2**N hashes.
_MAX_AMBIGUOUS_COMPONENTS = 10
# An image's nearest neighbor of this rank is unlikely to be a copy of it.
_DISTINCTIVENESS_RANK = 8
# An image is distinctive if its descriptor is at least this far from that neighbor's.
_MIN_NEIGHBOR_DISTANCE = 0.3


class PixelFingerprint(NamedTuple):
    """What identifies a decoded image.

    Args:
        pixel_hash: The hash of its exact pixel values.
        descriptor: The magnitudes of its lowest frequencies. It is never stored.
    """

    pixel_hash: str
    descriptor: np.ndarray

    @property
    def perceptual_hash(self) -> str:
        """The hash of the quantized descriptor."""
        return next(self.iter_perceptual_hashes())

    def iter_perceptual_hashes(self) -> Iterator[str]:
        """Yield the perceptual hashes that the original of this image may have, its own first (multi-probe hashing)."""
        scaled = self.descriptor / _QUANTIZATION_STEP
        bins = scaled.round().astype(int)
        offsets = scaled - bins
        edge_distances = (0.5 - np.abs(offsets)) * _QUANTIZATION_STEP
        choices = [[bin_index] for bin_index in bins.tolist()]
        for component in np.argsort(edge_distances)[:_MAX_AMBIGUOUS_COMPONENTS]:
            if edge_distances[component] < _MAX_COMPONENT_NOISE:
                choices[component].append(int(bins[component] + np.sign(offsets[component])))
        for probe in product(*choices):
            yield _PERCEPTUAL_HASH_PREFIX + hash_bytes(bytes(probe))


def hash_bytes(content: bytes) -> str:
    """Return 16 hexadecimal digits. For the `content` of an image file, they are its content hash."""
    return sha256(content).hexdigest()[:16]


def compute_content_hash(record: ImageRecord) -> str:
    """Hash an image file's bytes.

    Args:
        record: The image.

    Returns:
        16 hexadecimal digits.
    """
    return hash_bytes(record.path.read_bytes())


def compute_fingerprints(records: Sequence[ImageRecord], content_hashes: Sequence[str]) -> list[PixelFingerprint]:
    """Decode images at full size, in parallel, and once per process.

    Args:
        records: The images.
        content_hashes: Their content hashes, which detect a file that changed since it was cached.

    Returns:
        Each image's fingerprint.
    """
    with create_decoder_pool() as pool:
        return list(pool.map(_compute_fingerprint, [record.path for record in records], content_hashes))


@cache
def _compute_fingerprint(image_path: Path, _content_hash: str) -> PixelFingerprint:
    image = read_image(image_path).image
    # A flip reverses the row sums or the column sums, and a rotation swaps them, so each is put in a canonical order.
    projections = []
    for axis in (0, 1):
        sums = cv2.reduce(image, axis, cv2.REDUCE_SUM, dtype=cv2.CV_32S).reshape(-1, 3).astype("<i4")
        projections.append(min(sums.tobytes(), sums[::-1].tobytes()))
    pixel_hash = PIXEL_HASH_PREFIX + hash_bytes(b"".join(sorted(projections)))
    # Luma, because JPEG preserves it much better than chroma.
    luma = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    thumbnail = cv2.resize(luma, (THUMBNAIL_SIZE, THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA)
    spectra = compute_spectra(cv2.cvtColor(thumbnail, cv2.COLOR_GRAY2BGR)[None])
    return PixelFingerprint(pixel_hash, compute_descriptors(spectra)[0])


def find_distinctive_images(fingerprints: Sequence[PixelFingerprint]) -> np.ndarray:
    """Find the images whose perceptual hash is unlikely to match a different image from the same source.

    Frames of one conveyor belt with small objects are not distinctive: the background determines their hash.

    Args:
        fingerprints: All images of a dataset.

    Returns:
        (N,) bool.
    """
    if not fingerprints:
        return np.zeros(0, bool)
    all_descriptors = np.array([fingerprint.descriptor for fingerprint in fingerprints])
    descriptors, descriptor_ids = np.unique(all_descriptors.round(4), axis=0, return_inverse=True)
    _, distances = find_nearest_neighbors(descriptors, min(_DISTINCTIVENESS_RANK + 1, len(descriptors)))
    distinctive_mask = distances[descriptor_ids, -1] >= _MIN_NEIGHBOR_DISTANCE
    # Where most images resemble each other, the few that do not are only rare so far.
    return distinctive_mask & (distinctive_mask.mean() > 0.5)
