from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from helpers import make_detections
from mmfruit import InputError
from mmfruit.counting import Counter
from mmfruit.counting.class_roles import infer_defect_classes
from synthetic_belt import CLASSES, Belt

LINE = (320, 0, 320, 480)


def make_counter(line=LINE, **options):
    return Counter(SimpleNamespace(classes=CLASSES, score=0.5), line, **options)


def make_frame(*fruit):
    """Return 40-pixel boxes, clipped to the frame, from each center's x, or from (x, y, label)."""
    rows = []
    for item in fruit:
        x, y, label = item if isinstance(item, tuple) else (item, 100, "ripe")
        # A detector needs more than half of a fruit in view.
        if 4 <= x <= 636:
            rows.append((label, 0.9, max(0, x - 20), y - 20, min(640, x + 20), y + 20))
    return make_detections(rows, classes=CLASSES)


def collect_events(counter, frames):
    return [event for detections in frames for event in counter.add(detections)]


def test_counter_gives_event_in_crossing_frame():
    counter = make_counter((0, 240, 640, 240))
    events = [counter.add(make_frame((50, y, "unripe")), time=(310 - y) / 100) for y in (310, 280, 250, 220, 190)]
    assert list(map(len, events)) == [0, 0, 0, 1, 0]
    assert events[3][0]._asdict() == {
        "time": 0.9,
        "frame": 3,
        "id": 1,
        "grade": "unripe",
        "confidence": pytest.approx(0.9),
        "position": (50, 220),
        "direction": "up",
        "line": "1",
        "votes": {"ripe": 0, "unripe": 4, "rotten": 0},
        "box": (30, 200, 70, 240),
        "unit": "px",
        "diameter": 40,
        "velocity": pytest.approx((0, -100)),
        "size_band": None,
        "ejector_delay": None,
        "captured_at": None,
    }
    assert counter.counts == {"ripe": 0, "unripe": 1, "rotten": 0}


@pytest.mark.parametrize(
    ("path", "expected_count"),
    [
        pytest.param([260, 280, 300, *[314, 326] * 20, 340, 360], 1, id="jitters on the line"),
        pytest.param([318, 322] * 20, 0, id="lies on the line"),
        pytest.param([*[312] * 9, 326, *[312] * 9, 326, 312], 0, id="hops over the line for one frame"),
        pytest.param([*[312] * 9, 326, 326], 1, id="is pushed over the line"),
        pytest.param([220, 250, 280, None, None, None, 400, 430], 1, id="undetected as it crosses"),
        pytest.param([280, 340, 400], 1, id="crosses as its track begins"),
        pytest.param(range(30, 640, 60), 1, id="1.5 widths a frame"),
        pytest.param(range(30, 640, 110), 1, id="2.75 widths a frame"),
        pytest.param([280, 300, 340, 360, 340, 300, 280, 300, 340], 1, id="goes back and forth"),
        pytest.param([260, 280, 300, 280, 260], 0, id="turns back before it"),
        pytest.param([300, None, 340, None, 300, None, 340], 0, id="never confirmed"),
    ],
)
def test_counter_counts_single_fruit_at_most_once(path, expected_count):
    frames = [make_frame() if x is None else make_frame(x) for x in path]
    assert len(collect_events(make_counter(), frames)) == expected_count


def test_counter_ignores_fruit_beyond_line_ends():
    frames = [make_frame((x, 100, "ripe"), (x, 300, "unripe")) for x in range(200, 440, 30)]
    assert [event.grade for event in collect_events(make_counter((320, 200, 320, 400)), frames)] == ["unripe"]


@pytest.mark.parametrize("line_x", [10, 630])
@pytest.mark.parametrize("speed", [3, 12, -12, 45])
def test_counter_counts_at_line_near_frame_edge(line_x, speed):
    start_positions = 320 - np.sign(speed) * (400 + 130 * np.arange(5))
    frames = [make_frame(*(start_positions + speed * step)) for step in range(1400 // abs(speed))]
    events = collect_events(make_counter((line_x, 0, line_x, 480)), frames)
    assert [event.direction for event in events] == ["right" if speed > 0 else "left"] * 5


@pytest.mark.parametrize(("later_score", "expected_count"), [(0.3, 0), (0.6, 1)])
def test_counter_requires_mean_score_to_reach_threshold(later_score, expected_count):
    frames = [replace(make_frame(x), scores=np.array([0.6 if x < 240 else later_score])) for x in range(200, 440, 30)]
    counter = make_counter()
    assert len(collect_events(counter, frames)) == len(counter.visible_fruit) == expected_count


@pytest.mark.parametrize(("high_score_x", "expected_count"), [(340, 1), (370, 0)])
def test_counter_defers_low_score_crossing_for_one_fruit_width(high_score_x, expected_count):
    positions = range(280, 480, 10)
    frames = [replace(make_frame(x), scores=np.array([0.49 if 290 < x < high_score_x else 0.5])) for x in positions]
    frames[positions.index(high_score_x)].scores[0] = 0.9
    assert len(collect_events(make_counter(), frames)) == expected_count


def test_counter_merges_two_boxes_on_one_fruit():
    frames = [make_frame((x, 100, "ripe"), (x + 1, 101, "unripe")) for x in range(200, 440, 30)]
    assert len(collect_events(make_counter(), frames)) == 1


@pytest.mark.parametrize("fruit_count", [0, 9])
def test_counter_ignores_one_frame_false_positives(fruit_count):
    rng = np.random.default_rng(0)
    frames = []
    for step in range(400):
        false_positives = [(*rng.uniform(20, [620, 460]), "unripe") for _ in range(rng.poisson(1.5))]
        frames.append(make_frame(*(12 * step - 450 * np.arange(fruit_count)), *false_positives))
    assert [event.grade for event in collect_events(make_counter(), frames)] == ["ripe"] * fruit_count


def test_counter_scales_line_when_frame_size_changes():
    frames = [make_frame(x) for x in range(200, 440, 30)]
    halved_frames = [replace(frame, boxes=frame.boxes / 2, width=320, height=240) for frame in frames]
    counter = make_counter()
    events = collect_events(counter, frames)
    counter.restart()
    events += collect_events(counter, halved_frames)
    assert [(event.id, event.position) for event in events] == [(1, (350, 100)), (2, (350, 100))]


@pytest.mark.parametrize(
    ("direction", "expected_directions"), [(None, {"left", "right"}), ("left", {"left"}), ("right", {"right"})]
)
def test_counter_follows_opposite_lanes_and_filters_direction(direction, expected_directions):
    frames = []
    for step in range(50):
        positions = 30 * step - 90 * np.arange(10)
        frames.append(make_frame(*positions, *((640 - x, 150, "ripe") for x in positions)))
    directions = [event.direction for event in collect_events(make_counter(direction=direction), frames)]
    assert sorted(directions) == sorted([*expected_directions] * 10)


def test_counter_counts_each_of_several_lines():
    counter = make_counter({"entry": (250, 0, 250, 480), "exit": (400, 0, 400, 200)})
    events = collect_events(counter, [make_frame(x, (x, 300, "unripe")) for x in range(100, 500, 30)])
    assert [(event.line, event.id) for event in events] == [("entry", 1), ("entry", 2), ("exit", 1)]
    assert counter.counts_by_line["exit"] == {"ripe": 1, "unripe": 0, "rotten": 0}
    assert counter.counts == {"ripe": 2, "unripe": 1, "rotten": 0}


def test_counter_follows_evenly_spaced_fruit_faster_than_its_spacing():
    offsets = np.cumsum(np.minimum(np.arange(60) * 6, 60))
    positions = -50 * np.arange(40)
    frames = [make_frame(*(x for x in positions + offset if 20 < x < 620)) for offset in offsets]
    assert len(collect_events(make_counter(), frames)) == 40


@pytest.mark.parametrize(
    ("belt_options", "detector_options"),
    [
        pytest.param({}, {}, id="plain"),
        pytest.param({}, {"frame_step": 2, "miss_prob": 0}, id="every second frame"),
        pytest.param({}, {"false_positive_count": 1}, id="false positives"),
        pytest.param({"opposite_lanes": True}, {}, id="opposite lanes"),
        pytest.param({"tilt_degrees": 30}, {}, id="perspective"),
        pytest.param({"shake": 0.1, "slip": 0.15}, {}, id="shake and slip"),
    ],
)
def test_counter_counts_synthetic_belt(belt_options, detector_options):
    belt = Belt(seed=1, fruit_count=250, **belt_options)
    counter = make_counter(belt.line)
    errors = belt.evaluate_events(belt.count_simulated_detections(counter, **detector_options))
    assert (np.diff(belt.offsets) < 0).any()
    assert errors.duplicate_count == 0
    assert errors.missed_count <= 1
    assert errors.wrong_grade_count <= 3 or "frame_step" in detector_options
    assert len(counter._tracks) < 150


def test_counter_measures_diameter_in_mm():
    belt = Belt(seed=2, fruit_count=100)
    events = belt.count_simulated_detections(make_counter(belt.line, pixels_per_mm=2))
    expected = [belt.radii[belt.identify_fruit(event)].mean() for event in events]
    relative_errors = [event.diameter / mm - 1 for event, mm in zip(events, expected, strict=True) if event.diameter]
    assert len(relative_errors) >= 95
    assert np.percentile(np.abs(relative_errors), 90) < 0.03


def test_counter_measures_diameter_at_line_under_perspective():
    belt = Belt(seed=2, fruit_count=100, tilt_degrees=30)
    errors = belt.compute_diameter_errors(belt.count_simulated_detections(make_counter(belt.line)))
    assert np.median(errors) < 0.015


def test_counter_gives_size_band_and_ejector_delay():
    counter = make_counter(pixels_per_mm=2, size_bands=[10, 18, 25], ejector_distance_mm=115)
    (event,) = [event for x in range(200, 440, 30) for event in counter.add(make_frame(x), time=x / 400)]
    assert (event.unit, event.diameter, event.size_band) == ("mm", 20, 2)
    # At 200 mm/s, and 15 mm past the line.
    assert (event.velocity, event.ejector_delay) == (pytest.approx((200, 0)), pytest.approx(0.5))


@pytest.mark.parametrize(
    ("shown_labels", "defects", "expected_grade"),
    [
        (".......xxx", [], "ripe"),
        (".......xxx", ["rotten"], "rotten"),
        ("........xx", ["rotten"], "ripe"),
        (".......xxx", None, "rotten"),
        ("........xx", None, "ripe"),
        ("...xx", None, "rotten"),
        ("..x", None, "ripe"),
        (".x..x...x.", None, "rotten"),
        ("..xxx" + "." * 25, None, "rotten"),
        (".........x" * 3, None, "ripe"),
        (".........x" * 3, ["rotten"], "rotten"),
    ],
)
def test_defect_overrules_vote_only_when_detected_often(shown_labels, defects, expected_grade):
    positions = range(330 - 10 * len(shown_labels) + 10, 331, 10)
    labels = ["rotten" if symbol == "x" else "ripe" for symbol in shown_labels]
    frames = [make_frame((x, 100, label)) for x, label in zip(positions, labels, strict=True)]
    (event,) = collect_events(make_counter(defects=defects), frames)
    assert (event.id, event.grade, event.votes["rotten"]) == (1, expected_grade, shown_labels.count("x"))


def test_halted_fruit_votes_once():
    moving_frames = [make_frame((x, 100, "unripe")) for x in range(100, 300, 20)]
    frames = [*moving_frames, *[make_frame(300)] * 50, make_frame(320), make_frame(340)]
    (event,) = collect_events(make_counter(), frames)
    assert event.grade == "unripe"


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (["ripe", "unripe", "rotten"], ["rotten"]),
        (["green", "half", "full"], []),
        (["carrot", "apple"], []),
        (["normal", "dry", "starch_head", "abnormal"], ["dry", "starch_head", "abnormal"]),
        (["FreshApple", "RottenApple", "unripe"], ["RottenApple"]),
        (["no_defect", "scratch", "not-good"], ["scratch", "not-good"]),
        (["正常", "浆头", "不良", "未成熟"], ["浆头", "不良"]),
        (["Gray Mold", "Anthracnose Fruit Rot"], []),
    ],
)
def test_infer_defect_classes_reads_class_names(classes, expected):
    assert infer_defect_classes(classes) == expected


@pytest.mark.parametrize("line", [(5, 5, 5, 5), (700, 0, 700, 480), (0, 0, 0, 480), (0, 479, 640, 479), (1, 2, 3), ()])
def test_counter_rejects_line_that_nothing_can_cross(line):
    with pytest.raises(InputError, match=r"nothing can cross|expected X0"):
        make_counter(line).add(make_frame())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"defects": ["bruised"]}, "no class 'bruised'"),
        ({"direction": "up"}, "expected left or right"),
        ({"size_bands": [20, 30]}, "needs pixels_per_mm"),
        ({"size_bands": [30, 20], "pixels_per_mm": 2}, "expected ascending"),
        ({"pixels_per_mm": 0}, "expected a positive number"),
    ],
)
def test_counter_rejects_invalid_option(options, message):
    with pytest.raises(InputError, match=message):
        make_counter(**options)
