"""A detector without a network, for tests of tiling."""

import cv2
import numpy as np

from helpers import CLASSES, make_detections
from mmfruit.runtime.base_detector import Detector


class PatchDetector(Detector):
    """Detects each nonzero value of an image as one object, unless it is under 8 px at the input size.

    An object under 12 px gets a score below the threshold. `num_passes` counts the images that it has processed.
    """

    classes = CLASSES
    keep_ratio = True
    score = 0.5

    def __init__(self, input_size=200, train_image_size=(200, 150), min_confident_size=12):
        self.input_size = input_size
        self.train_image_size = train_image_size
        self.min_confident_size = min_confident_size
        self.image_splits = {}
        self.num_passes = 0

    def detect(self, images, score_threshold, on_stage_end=None):
        self.num_passes += len(images)
        return [self._detect_patches(image.image[..., 0]).filter_by_score(score_threshold) for image in images]

    def _detect_patches(self, values):
        scale_factor = self.input_size / max(values.shape)
        rows = []
        for value in np.unique(values[values > 0]):
            x, y, width, height = cv2.boundingRect((values == value).astype(np.uint8))
            size = min(width, height) * scale_factor
            if size >= 8:
                score = 0.9 - x / 1e5 if size >= self.min_confident_size else 0.3
                rows.append(("ripe", score, x, y, x + width, y + height))
        return make_detections(rows, values.shape[::-1])

    def describe(self):
        return {}
