"""Describing unlabelled images and video frames with a detector, for `select_candidates`."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from mmfruit.data.duplicates import THUMBNAIL_SIZE
from mmfruit.data.image_hashes import hash_bytes
from mmfruit.data.selection import Candidate
from mmfruit.errors import InputError
from mmfruit.media.image_io import create_decoder_pool
from mmfruit.media.resize import resize_image
from mmfruit.media.video_io import read_frames
from mmfruit.runtime.base_detector import Detector
from mmfruit.runtime.inputs import InputItem, iter_input_items
from mmfruit.structures.box_ops import compute_areas, compute_centers
from mmfruit.structures.detections import Detections

# An object is a detection that reaches this fraction of the detector's score threshold.
_MIN_SCORE_FRACTION = 0.5
# The width and height of the image from which objects' colors are read, in pixels.
_PREVIEW_SIZE = 128
# The points at which an object's color is read, as offsets from its center in fractions of its size.
_SAMPLE_OFFSETS = np.array([(x, y) for x in (-0.2, 0, 0.2) for y in (-0.2, 0, 0.2)], np.float32)
# The weights of L, a and b in an object's features. Lightness depends more on the shade than on the fruit.
_COLOR_WEIGHTS = np.array([0.3, 1, 1], np.float32)
# The weight of a doubling of an object's size.
_SIZE_WEIGHT = 8
# The JPEG quality of extracted frames.
_FRAME_QUALITY = 95
# The images that are decoded ahead of the detector.
_PREFETCH_COUNT = 8


class _Preview(NamedTuple):
    """What is kept of a decoded image while the detector runs."""

    path: Path
    frame: int | None
    thumbnail: np.ndarray
    lab_image: np.ndarray
    is_labeled: bool


def iter_candidates(
    detector: Detector, paths: Sequence[Path], use_uncertainty: bool
) -> Iterator[Candidate | InputError]:
    """Decode each image once, and run `detector` on it without tiles.

    Args:
        detector: The detector.
        paths: Image and video files.
        use_uncertainty: Whether `detector` was trained on images like these. An object then weighs by the detector's
            uncertainty, and the images of its dataset count as labeled. Otherwise an object weighs by its score.

    Yields:
        A candidate for each image and frame, and the error of each file that cannot be read.
    """
    detector = detector.without_auto_tiling()
    labeled_hashes = detector.image_splits if use_uncertainty else {}
    previews: deque[_Preview] = deque()
    errors: list[InputError] = []

    def decode_item(item: InputItem) -> tuple[np.ndarray, _Preview] | InputError:
        if isinstance(item.content, InputError):
            return item.content
        assert item.path is not None
        try:
            image = detector.read(item.content).image
        except InputError as error:
            return error
        is_labeled = False
        if labeled_hashes:
            content = item.path.read_bytes() if item.frame is None else _encode_frame(image)
            is_labeled = hash_bytes(content) in labeled_hashes
        return image, _Preview(item.path, item.frame, *_reduce_image(image), is_labeled)

    def iter_images() -> Iterator[np.ndarray]:
        with create_decoder_pool() as pool:
            for result in pool.map(decode_item, iter_input_items(paths), buffersize=_PREFETCH_COUNT):
                if isinstance(result, InputError):
                    errors.append(result)
                else:
                    previews.append(result[1])
                    yield result[0]

    for detections in detector.stream(iter_images(), _MIN_SCORE_FRACTION * detector.score):
        if isinstance(detections, InputError):
            raise detections
        path, frame, thumbnail, lab_image, is_labeled = previews.popleft()
        weights = _compute_uncertainties(detections, detector.score) if use_uncertainty else detections.scores
        yield Candidate(path, frame, thumbnail, _describe_objects(detections, lab_image), weights, is_labeled)
    yield from errors


def _reduce_image(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the thumbnail of a BGR `image`, and its preview in CIELAB."""
    preview = resize_image(image, _PREVIEW_SIZE, _PREVIEW_SIZE)
    # The filter of `read_thumbnail`, for which the thresholds of near-duplicates hold.
    thumbnail = Image.fromarray(preview).resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR)
    return np.asarray(thumbnail), cv2.cvtColor(preview, cv2.COLOR_BGR2LAB)


def _describe_objects(detections: Detections, lab_image: np.ndarray) -> np.ndarray:
    """Return (N, 4): the color of each detection's center, and the logarithm of its size relative to the image."""
    boxes = detections.boxes / np.array([detections.width, detections.height] * 2)
    sizes = boxes[:, 2:] - boxes[:, :2]
    points = compute_centers(boxes)[:, None] + _SAMPLE_OFFSETS * sizes[:, None]
    pixels = (points * _PREVIEW_SIZE).astype(int).clip(0, _PREVIEW_SIZE - 1)
    colors = lab_image[pixels[..., 1], pixels[..., 0]].mean(1)
    log_sizes = np.log2(compute_areas(boxes).clip(1e-6)) / 2
    return np.column_stack([colors * _COLOR_WEIGHTS, log_sizes * _SIZE_WEIGHT]).astype(np.float32)


def _compute_uncertainties(detections: Detections, score_threshold: float) -> np.ndarray:
    """Return (N,), which is 1 for a score at `score_threshold` or for two classes with the same score."""
    scores = detections.scores
    min_score = _MIN_SCORE_FRACTION * score_threshold
    uncertainties = np.interp(scores, [min_score, score_threshold, 1], [0, 1, 0]) ** 2
    if len(detections.classes) > 1:
        second_scores = np.sort(detections.class_scores, axis=1)[:, -2]
        is_detected = scores >= score_threshold
        uncertainties = np.maximum(uncertainties, is_detected * second_scores / scores.clip(1e-6))
    return uncertainties


def _encode_frame(image: np.ndarray) -> bytes:
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, _FRAME_QUALITY])[1].tobytes()


def extract_images(candidates: Sequence[Candidate], frame_directory: Path) -> list[Path]:
    """Save the video frames among `candidates` as JPEG files, named after their video and their index.

    Args:
        candidates: Distinct images and frames.
        frame_directory: An existing directory for the frames.

    Returns:
        The image file of each candidate.
    """
    image_paths = [candidate.path for candidate in candidates]
    indices_by_video: dict[Path, dict[int, int]] = defaultdict(dict)
    for index, candidate in enumerate(candidates):
        if candidate.frame is not None:
            indices_by_video[candidate.path][candidate.frame] = index
    for video_index, (video_path, indices_by_frame) in enumerate(indices_by_video.items()):
        video_directory = frame_directory / str(video_index)
        video_directory.mkdir()
        with closing(read_frames(video_path)) as frames:
            for frame in frames:
                if frame.number in indices_by_frame:
                    image_path = video_directory / f"{video_path.stem}-{frame.number:06}.jpg"
                    image_path.write_bytes(_encode_frame(frame.image))
                    image_paths[indices_by_frame.pop(frame.number)] = image_path
                # Reading a truncated video to its end would raise its error again.
                if not indices_by_frame:
                    break
    return image_paths
