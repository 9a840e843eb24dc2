"""Counting each fruit once, as it crosses a line."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import dist, inf
from typing import NamedTuple

import numpy as np

from mmfruit.counting.defaults import DEFECT_FRAMES
from mmfruit.counting.gate import JITTER, Gate
from mmfruit.counting.grading import ClassVotes, GradingRule
from mmfruit.counting.line import Line, LineSpec, create_lines
from mmfruit.counting.measurement import Calibration, DiameterEstimator, Observation, Trajectory
from mmfruit.counting.tracker import UNMATCHED, BeltTracker, is_unclipped
from mmfruit.errors import InputError
from mmfruit.runtime.base_detector import Detector
from mmfruit.runtime.inputs import Source
from mmfruit.structures.box_ops import compute_areas
from mmfruit.structures.detections import Detections
from mmfruit.structures.nms import run_nms

# The fraction of the detector's score threshold down to which a detection continues a track.
_LOW_SCORE_FRACTION = 0.5
# Two boxes with this IoU are one fruit, to which NMS per class has given two classes.
_SAME_FRUIT_IOU = 0.7


class Event(NamedTuple):
    """A fruit's crossing of a line. Pixels are those of the counter's first frame.

    Args:
        time: The frame's time in seconds, if it was given.
        frame: The frame's number.
        id: The fruit's id, which is the same at each line.
        grade: The fruit's class.
        confidence: The grade's mean score in the frames that showed it.
        position: The fruit's center in pixels.
        direction: "left", "right", "up" or "down".
        line: The line's name.
        votes: For each class, the number of frames that showed it.
        box: The fruit's latest box: x0, y0, x1, y1 in pixels.
        unit: The unit of `diameter` and `velocity`: "mm" or "px".
        diameter: The mean of the box's width and height at the line, or None if the fruit was always clipped.
        velocity: x and y in `unit` per second, or None if the frames' times were not given.
        size_band: The index of the diameter's size band, if there are bands.
        ejector_delay: Seconds from this frame until the fruit reaches the ejector, if its distance was given.
        captured_at: The frame's Unix time, if it was given.
    """

    time: float | None
    frame: int
    id: int
    grade: str
    confidence: float
    position: tuple[float, float]
    direction: str
    line: str
    votes: dict[str, int]
    box: tuple[float, ...]
    unit: str
    diameter: float | None
    velocity: tuple[float, float] | None
    size_band: int | None
    ejector_delay: float | None
    captured_at: float | None


@dataclass(slots=True)
class TrackedFruit:
    """What is known about one track's fruit.

    Args:
        votes: Its detections by class.
        vote_center: Its center at its latest vote.
        last_frame: The number of the latest frame in which it was detected.
        box: Its box in that frame.
        id: Its id in events, or 0 until its track is confirmed.
        is_counted: Whether it has given an event.
        trajectory: Its latest detections.
    """

    votes: ClassVotes
    vote_center: Sequence[float] = (inf, inf)
    last_frame: int = -1
    box: Sequence[float] = ()
    id: int = 0
    is_counted: bool = False
    trajectory: Trajectory = field(default_factory=Trajectory)


class Counter:
    """Counts and grades fruit. `counter(image)` returns the frame's events, and `counts` has the totals by grade.

    Args:
        detector: What `mmfruit.load` returns.
        line: x0, y0, x1, y1 in pixels of the first frame. For several lines, a list of those, or a dict by name.
        defects: The classes that overrule a fruit's vote. By default they are inferred from the class names.
        defect_frames: The number of frames in which a defect must be detected.
        direction: Count only crossings to the "left" or "right", or "up" or "down".
        pixels_per_mm: The image's scale at the line, for diameters and velocities in mm.
        size_bands: The ascending diameters in mm at which each next size band starts.
        ejector_distance_mm: The distance from the line to the ejector.
    """

    def __init__(
        self,
        detector: Detector,
        line: LineSpec,
        defects: Sequence[str] | None = None,
        defect_frames: int = DEFECT_FRAMES,
        *,
        direction: str | None = None,
        pixels_per_mm: float | None = None,
        size_bands: Sequence[float] = (),
        ejector_distance_mm: float | None = None,
    ) -> None:
        # Tiling would make the time per frame unpredictable. A caller of `add` may pass only `classes` and `score`.
        self.detector = detector.without_auto_tiling() if isinstance(detector, Detector) else detector
        self.lines = create_lines(line)
        self.direction = direction
        self.rule = GradingRule(detector.classes, defects, defect_frames)
        self.calibration = Calibration(pixels_per_mm, size_bands, ejector_distance_mm)
        self._diameter_estimators = {
            counting_line.name: DiameterEstimator(counting_line) for counting_line in self.lines
        }
        self.counts = dict.fromkeys(detector.classes, 0)
        self.counts_by_line = {counting_line.name: dict(self.counts) for counting_line in self.lines}
        # The threshold at which the detections for `add` are made.
        self.score = detector.score * _LOW_SCORE_FRACTION
        self.frame = -1
        self.next_id = 1
        self.frame_size: tuple[int, int] | None = None
        self.restart()

    def restart(self) -> None:
        """End all tracks, after a gap in which the belt has moved unobserved. The totals stay."""
        self._tracker = BeltTracker(self.lines[0].tangent, self.detector.score)
        self._gates = [Gate(line, self.direction) for line in self.lines]
        self._tracks: dict[int, TrackedFruit] = {}

    @property
    def visible_fruit(self) -> list[TrackedFruit]:
        """The confirmed fruit that was detected in the latest frame, without that whose score is too low to count."""
        detected_fruit = (fruit for fruit in self._tracks.values() if fruit.id and fruit.last_frame == self.frame)
        return [fruit for fruit in detected_fruit if fruit.is_counted or self._has_sufficient_score(fruit)]

    def __call__(
        self, image: Source, frame: int | None = None, time: float | None = None, captured_at: float | None = None
    ) -> list[Event]:
        """Detect the fruit in `image`, a path, a BGR array or a PIL image, and pass the detections to `add`."""
        return self.add(self.detector(image, self.score), frame, time, captured_at)

    def add(
        self,
        detections: Detections,
        frame: int | None = None,
        time: float | None = None,
        captured_at: float | None = None,
    ) -> list[Event]:
        """Advance by one frame.

        Args:
            detections: The frame's detections, down to the threshold `score`.
            frame: The frame's number, if frames are skipped. By default the next.
            time: The frame's time in seconds, for the events' `time` and `velocity`.
            captured_at: The frame's Unix time, which is passed on to the events.

        Returns:
            One event for each fruit that has just crossed a line.
        """
        frame = self.frame + 1 if frame is None else frame
        if frame <= self.frame:
            raise InputError(f"frame {frame}", f"expected a number above the previous frame's, {self.frame}")
        detections = self._prepare_detections(detections)
        elapsed_frames = frame - self.frame
        self.frame = frame
        self._tracker.update_tracks(detections, elapsed_frames)
        self._update_fruit(detections, time)

        tracks = self._tracker.tracks[self._tracker.tracks["is_confirmed"]]
        # Fruit that leaves the frame is not detected again, so its predicted position stands in.
        located_tracks = tracks[(tracks["lost_count"] == 0) | self._tracker.is_leaving_frame(tracks)]
        located_fruit = [self._tracks[key] for key in located_tracks["key"].tolist()]
        may_count = list(map(self._has_sufficient_score, located_fruit))
        events = []
        for gate in self._gates:
            gate.history.advance_odometers(tracks[tracks["lost_count"] == 0], elapsed_frames)
            for index, side in gate.find_crossings(located_tracks, may_count, frame):
                event = self._create_event(located_fruit[index], located_tracks[index], gate.line, side)
                events.append(event._replace(time=time, captured_at=captured_at))
                located_fruit[index].is_counted = True
                self.counts[event.grade] += 1
                self.counts_by_line[event.line][event.grade] += 1
            gate.remove_ended_tracks(self._tracks.keys())
        return events

    def _has_sufficient_score(self, fruit: TrackedFruit) -> bool:
        return fruit.votes.mean_score >= self.detector.score

    def _prepare_detections(self, detections: Detections) -> Detections:
        """Return one box per fruit, in pixels of the first frame: a stream may reconnect at another resolution."""
        size = (detections.width, detections.height)
        if self.frame_size is None:
            for line in self.lines:
                line.validate_inside_frame(*size)
            self.frame_size = size
        if size != self.frame_size:
            scale_factors = np.tile(np.divide(self.frame_size, size), 2)
            width, height = self.frame_size
            detections = replace(detections, boxes=detections.boxes * scale_factors, width=width, height=height)
        kept_indices = run_nms(detections.boxes, detections.scores, _SAME_FRUIT_IOU)
        return detections[kept_indices[compute_areas(detections.boxes[kept_indices]) > 0]]

    def _update_fruit(self, detections: Detections, time: float | None) -> None:
        """Add each track's detection to its fruit, and forget the fruit whose track has ended."""
        boxes = detections.boxes.tolist()
        scores = detections.scores.tolist()
        class_ids = detections.class_ids.tolist()
        unclipped_flags = is_unclipped(detections.boxes, (detections.width, detections.height)).tolist()
        tracks = self._tracker.tracks
        columns = [tracks[name].tolist() for name in ("key", "detection_index", "center", "width", "is_confirmed")]
        fruit_by_key = {}
        for key, index, center, width, is_confirmed in zip(*columns, strict=True):
            fruit = fruit_by_key[key] = self._tracks.get(key) or TrackedFruit(ClassVotes(len(self.counts)))
            if is_confirmed and not fruit.id:
                fruit.id = self.next_id
                self.next_id += 1
            if index == UNMATCHED:
                continue
            fruit.box = boxes[index]
            fruit.last_frame = self.frame
            x0, y0, x1, y1 = fruit.box
            diameter = (x1 - x0 + y1 - y0) / 2 if unclipped_flags[index] else None
            fruit.trajectory.observations.append(Observation(center, diameter, time))
            # A stationary fruit votes once, or the side that it shows during a halt would outvote all others.
            if dist(center, fruit.vote_center) > JITTER * width:
                fruit.votes.add_vote(class_ids[index], scores[index], scores[index] >= self.detector.score)
                fruit.vote_center = center
        self._tracks = fruit_by_key

    def _create_event(self, fruit: TrackedFruit, track: np.void, line: Line, side: int) -> Event:
        calibration = self.calibration
        grade, confidence = self.rule.select_grade(fruit.votes)
        diameter = self._diameter_estimators[line.name].measure_diameter(fruit.trajectory, track["width"])
        if diameter is not None:
            diameter = calibration.convert_length(diameter)
        velocity = fruit.trajectory.measure_velocity(track["width"])
        if velocity is not None:
            velocity = (calibration.convert_length(velocity[0]), calibration.convert_length(velocity[1]))
        distance = calibration.convert_length(abs(float(line.compute_distances(track["center"]))))
        x, y = track["center"].tolist()
        return Event(
            time=None,
            frame=self.frame,
            id=fruit.id,
            grade=grade,
            confidence=confidence,
            position=(x, y),
            direction=line.directions[side],
            line=line.name,
            votes=dict(zip(self.counts, fruit.votes.vote_counts.tolist(), strict=True)),
            box=tuple(fruit.box),
            unit=calibration.unit,
            diameter=diameter,
            velocity=velocity,
            size_band=calibration.get_size_band(diameter),
            ejector_delay=calibration.compute_ejector_delay(velocity, distance),
            captured_at=None,
        )
