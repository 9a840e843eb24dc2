"""A generated belt of fruit with its ground truth. It speeds up, halts and reverses, and its fruit touch and roll."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from mmfruit.counting import Counter, Event
from mmfruit.structures.box_ops import compute_areas
from mmfruit.structures.detections import Detections

CLASSES = ("ripe", "unripe", "rotten")
ROTTEN_CLASS_ID = 2
# The BGR colors of ripe and unripe fruit.
_SKIN_COLORS = np.array([(45, 35, 205), (120, 205, 190)])
# The BGR color of rot.
_ROT_COLOR = (25, 40, 60)
# In fruit widths per frame.
_MAX_SPEED = 1.5
# In fruit widths per frame squared.
_ACCELERATION = 0.15
# The exposure time in frames.
_EXPOSURE = 0.2
# Fruit with a smaller fraction of its box in view is not annotated.
_MIN_VISIBLE_FRACTION = 0.4


class CountErrors(NamedTuple):
    """A counter's events compared with the ground truth."""

    event_count: int
    missed_count: int
    duplicate_count: int
    wrong_grade_count: int


class Belt:
    """A belt that runs to the right until all its fruit has left the view. Rotten fruit shows its rot half the time.

    Args:
        seed: The random seed.
        fruit_count: The number of fruit.
        size: The frame's width and height in pixels.
        fruit_width: The typical width of a fruit in pixels.
        visible_count: The mean number of fruit in view.
        opposite_lanes: Run the lower half of the belt to the left, and put the line in the middle.
        tilt_degrees: The camera's tilt toward the end of the belt, which gives perspective.
        shake: The standard deviation of the camera's offset in each frame, in fruit widths.
        slip: The amplitude with which each fruit rolls back and forth on the belt, in fruit widths.
        fruit_per_frame: Run at the constant speed at which this many fruit pass per frame.
    """

    def __init__(
        self,
        seed: int,
        fruit_count: int,
        size: tuple[int, int] = (1280, 960),
        fruit_width: float = 88,
        visible_count: int = 30,
        *,
        opposite_lanes: bool = False,
        tilt_degrees: float = 0,
        shake: float = 0,
        slip: float = 0,
        fruit_per_frame: float | None = None,
    ) -> None:
        rng = np.random.default_rng(seed)
        width, height = size
        self.size = size
        self.fruit_width = fruit_width
        line_x = width * (0.5 if opposite_lanes else 0.7)
        self.line = (line_x, 0, line_x, height)
        self._tilt = np.radians(tilt_degrees)
        self._slip = slip
        scales = rng.uniform(0.8, 1.15, (fruit_count, 1))
        self.radii = fruit_width / 2 * scales * rng.uniform(0.92, 1.08, (fruit_count, 2))

        lane_gap = fruit_width * opposite_lanes
        self._positions = _scatter_fruit(rng, self.radii, fruit_count * width / visible_count, height - lane_gap)
        self._is_mirrored = (self._positions[:, 1] > (height - lane_gap) / 2) & opposite_lanes
        self._positions[self._is_mirrored, 1] += lane_gap

        self._skin_class_ids = rng.integers(2, size=fruit_count)
        self._colors = (_SKIN_COLORS[self._skin_class_ids] * rng.uniform(0.75, 1.15, (fruit_count, 1))).clip(0, 255)
        self.gt_labels = np.where(rng.random(fruit_count) < 0.2, ROTTEN_CLASS_ID, self._skin_class_ids)
        self._initial_angles = rng.uniform(0, 2 * np.pi, fruit_count)
        # A tilted camera sees further along the belt.
        view_end = width * (1 + np.tan(self._tilt))
        final_offset = view_end + fruit_width - self._positions[:, 0].min()
        if fruit_per_frame:
            self.offsets = np.arange(0, final_offset, fruit_per_frame * width / visible_count)
        else:
            self.offsets = np.array(list(self._iter_offsets(rng, final_offset)))
        texture = rng.normal(110, 14, (height // 8, width // 8, 1)) + rng.normal(0, 3, 3)
        self._texture = cv2.resize(texture.astype(np.uint8), size)
        self._camera_offsets = rng.normal(0, shake * fruit_width, (len(self.offsets), 2))

    def get_gt_instances(self, frame: int) -> Detections:
        """Return the boxes of the fruit in view in `frame`, with the classes that they show."""
        centers, radii = self._project_fruit(frame)
        unclipped_boxes = np.hstack([centers - radii, centers + radii])
        boxes = unclipped_boxes.clip(0, self.size * 2)
        is_visible = compute_areas(boxes) > _MIN_VISIBLE_FRACTION * compute_areas(unclipped_boxes)
        class_ids = np.where(self._is_rot_visible(frame), ROTTEN_CLASS_ID, self._skin_class_ids)
        return Detections(boxes, np.ones(len(boxes)), class_ids, CLASSES, *self.size)[is_visible]

    def simulate_detections(
        self, frame: int, rng: np.random.Generator, miss_prob: float = 0.03, false_positive_count: int = 0
    ) -> Detections:
        """Return the ground truth of `frame` with 2 pixels of noise, 1% wrong classes, misses and false positives."""
        gt_instances = self.get_gt_instances(frame)
        detected = gt_instances[rng.random(len(gt_instances)) >= miss_prob]
        boxes = np.vstack([detected.boxes, self._sample_false_boxes(rng, false_positive_count)])
        boxes = (boxes + rng.normal(0, 2, boxes.shape)).clip(0, self.size * 2)
        class_ids = np.concatenate([detected.class_ids, rng.integers(len(CLASSES), size=false_positive_count)])
        class_shifts = rng.integers(1, len(CLASSES), len(boxes)) * (rng.random(len(boxes)) < 0.01)
        scores = rng.uniform(0.6, 0.95, len(boxes))
        return Detections(boxes, scores, (class_ids + class_shifts) % len(CLASSES), CLASSES, *self.size)

    def add_false_positive(self, detections: Detections, rng: np.random.Generator) -> Detections:
        """Return `detections` with one more box of a fruit's size, at a random position and with a high score."""
        boxes = np.vstack([detections.boxes, self._sample_false_boxes(rng, 1).clip(0, self.size * 2)])
        scores = np.append(detections.scores, rng.uniform(0.6, 0.95))
        class_ids = np.append(detections.class_ids, rng.integers(len(detections.classes)))
        return Detections(boxes, scores, class_ids, detections.classes, *self.size)[np.argsort(-scores)]

    def count_simulated_detections(self, counter: Counter, frame_step: int = 1, **errors: float) -> list[Event]:
        """Give `counter` every `frame_step`-th frame's `simulate_detections(**errors)`, and return its events."""
        rng = np.random.default_rng(0)
        events = []
        for frame in range(0, len(self.offsets), frame_step):
            events += counter.add(self.simulate_detections(frame, rng, **errors), frame)  # type: ignore[arg-type]
        return events

    def identify_fruit(self, event: Event) -> int:
        """Return the index of the fruit nearest to `event`."""
        centers, _ = self._project_fruit(event.frame)
        return int(np.linalg.norm(centers - event.position, axis=1).argmin())

    def evaluate_events(self, events: Sequence[Event]) -> CountErrors:
        """Compare `events`, from the whole run, with the ground truth."""
        indices = [self.identify_fruit(event) for event in events]
        distinct_count = len(set(indices))
        is_wrong = np.array(CLASSES)[self.gt_labels[indices]] != [event.grade for event in events]
        missed_count = len(self.gt_labels) - distinct_count
        return CountErrors(len(events), missed_count, len(events) - distinct_count, int(is_wrong.sum()))

    def compute_diameter_errors(self, events: Sequence[Event]) -> np.ndarray:
        """Return the absolute relative errors of the `events`' diameters, in pixels at the line's scale."""
        scale_at_line = 1 - (self.line[0] / self.size[0] - 0.5) * np.tan(self._tilt)
        gt_diameters = scale_at_line * self.radii.sum(1)
        return np.abs(
            [event.diameter / gt_diameters[self.identify_fruit(event)] - 1 for event in events if event.diameter]
        )

    def render_frame(self, frame: int) -> np.ndarray:
        """Return `frame` as a BGR image."""
        offset = self.offsets[frame]
        image = np.roll(self._texture, round(offset), axis=1)
        centers, radii = self._project_fruit(frame)
        is_rot_visible = self._is_rot_visible(frame)
        angles = self._compute_angles(frame)
        half_width = self.size[0] / 2
        for index in np.flatnonzero(np.abs(centers[:, 0] - half_width) < half_width + self.fruit_width):
            center = centers[index]
            axes = 2 * radii[index]
            color = self._colors[index]
            ellipses = [(center, axes, 0.7 * color), (center - 0.03 * axes, 0.85 * axes, color)]
            if is_rot_visible[index]:
                ellipses.append((center + axes * [0.28 * np.sin(angles[index]), 0], 0.3 * axes, _ROT_COLOR))
            for ellipse_center, ellipse_axes, ellipse_color in ellipses:
                rotated_rect = (ellipse_center.tolist(), ellipse_axes.tolist(), 0)
                cv2.ellipse(image, rotated_rect, np.array(ellipse_color).tolist(), cv2.FILLED)
        blur_length = _EXPOSURE * abs(offset - self.offsets[max(0, frame - 1)])
        return cv2.blur(image, (round(blur_length) | 1, 3))

    def render_frames(self) -> Iterator[np.ndarray]:
        """Return an iterator of all frames."""
        return map(self.render_frame, range(len(self.offsets)))

    def write_yolo_dataset(self, directory: Path, image_count: int) -> None:
        """Write `image_count` evenly spaced frames with their ground truth to `directory`."""
        directory.mkdir(parents=True)
        (directory / "classes.txt").write_text("\n".join(CLASSES))
        for frame in np.linspace(0, len(self.offsets) - 1, image_count, dtype=int):
            gt_instances = self.get_gt_instances(frame)
            corners = gt_instances.boxes.reshape(-1, 2, 2) / self.size
            rows = np.column_stack([gt_instances.class_ids, corners.mean(1), np.ptp(corners, axis=1)])
            np.savetxt(directory / f"{frame}.txt", rows, "%d %.5f %.5f %.5f %.5f")
            cv2.imwrite(str(directory / f"{frame}.jpg"), self.render_frame(frame))

    def _sample_false_boxes(self, rng: np.random.Generator, box_count: int) -> np.ndarray:
        centers = rng.uniform(0, self.size, (box_count, 2))
        radii = self.radii[rng.integers(len(self.radii), size=box_count)]
        return np.hstack([centers - radii, centers + radii])

    def _iter_offsets(self, rng: np.random.Generator, final_offset: float) -> Iterator[float]:
        offset = 0.0
        speed = 0.0
        while True:
            target_speed = rng.choice([-0.6, 0, rng.uniform(0.2, _MAX_SPEED), _MAX_SPEED], p=[0.1, 0.1, 0.55, 0.25])
            for _ in range(rng.integers(20, 50)):
                yield offset
                if offset > final_offset:
                    return
                speed += np.clip(target_speed - speed, -_ACCELERATION, _ACCELERATION)
                offset += speed * self.fruit_width

    def _project_fruit(self, frame: int) -> tuple[np.ndarray, np.ndarray]:
        """Return every fruit's (N, 2) center and (N, 2) radii in the image. The focal length is the frame's width."""
        centers = self._positions.copy()
        centers[:, 0] += self.offsets[frame] + self._slip * self.fruit_width * np.sin(self._compute_angles(frame) / 2)
        centers[self._is_mirrored, 0] = self.size[0] - centers[self._is_mirrored, 0]
        image_center = np.array(self.size) / 2
        centers -= image_center
        # Fruit behind the camera stays out of view.
        depths = np.maximum(0.1, 1 + centers[:, :1] * np.sin(self._tilt) / self.size[0])
        centers[:, 0] *= np.cos(self._tilt)
        return image_center + centers / depths + self._camera_offsets[frame], self.radii / depths

    def _compute_angles(self, frame: int) -> np.ndarray:
        return self._initial_angles + self.offsets[frame] / self.fruit_width

    def _is_rot_visible(self, frame: int) -> np.ndarray:
        return (self.gt_labels == ROTTEN_CLASS_ID) & (np.cos(self._compute_angles(frame)) > 0)


def _scatter_fruit(rng: np.random.Generator, radii: np.ndarray, length: float, height: float) -> np.ndarray:
    """Return (N, 2) centers left of x = 0, on a belt of `length` by `height` pixels."""
    centers = np.zeros_like(radii)
    max_radii = radii.max(1)
    for index, radius in enumerate(max_radii):
        contact_distances = max_radii[:index] + radius
        while True:
            center = rng.uniform([-length, radius], [0, height - radius])
            distances = np.linalg.norm(centers[:index] - center, axis=1) / contact_distances
            # A fruit that lands on another rolls off, and comes to rest against it.
            if index and distances.min() < 1:
                neighbor = centers[distances.argmin()]
                center = neighbor + (center - neighbor) * 0.9 / distances.min()
                distances = np.linalg.norm(centers[:index] - center, axis=1) / contact_distances
            if distances.min(initial=1) > 0.89 and radius <= center[1] <= height - radius:
                centers[index] = center
                break
    return centers


def write_video(path: Path, images: Iterable[np.ndarray], size: tuple[int, int]) -> Path:
    """Write BGR `images` of `size` to `path` at 30 frames per second, and return `path`."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 30, size)
    for image in images:
        writer.write(image)
    writer.release()
    return path
