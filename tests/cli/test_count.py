import csv
import json
import os
import signal
import sys
import threading
import time
from io import BytesIO
from pathlib import Path

import cv2
import pytest

import mmfruit
from blob_belt import FRAME_SIZE, LINE, BlobDetector, make_mjpeg_response, render_frame
from helpers import truncate_file
from mmfruit.counting import video_sources
from mmfruit.media import live_video
from mmfruit.media.video_io import read_frames
from mmfruit.visualization import fonts
from synthetic_belt import write_video
from video_files import encode_video, serve_http

# Seconds after which a test stops waiting for another thread.
TIMEOUT = 30


@pytest.fixture(autouse=True)
def detector(monkeypatch):
    blob_detector = BlobDetector()

    def load(*_, tile, **__):
        assert tile is False
        return blob_detector

    monkeypatch.setattr(mmfruit, "load", load)
    monkeypatch.setattr(video_sources, "_RETRY_INTERVAL", 0.02)
    return blob_detector


@pytest.fixture
def lossless_queue(monkeypatch):
    """Keep a live source from dropping frames, which would make counts depend on the machine's load."""
    monkeypatch.setattr(video_sources, "_QUEUE_LENGTH", 1000)


@pytest.fixture
def video_path():
    return write_video(Path("belt.mp4"), map(render_frame, range(60)), FRAME_SIZE)


def read_events(path):
    lines = Path(path).read_text("utf-8-sig").splitlines()
    return list(csv.DictReader(lines)) if path.endswith(".csv") else list(map(json.loads, lines))


def test_count_prints_events_and_totals(run_cli, video_path):
    status, stdout, stderr = run_cli("count", "w", video_path, *LINE)
    events = [json.loads(line) for line in stdout.splitlines()]
    assert (status, [event["frame"] for event in events], stderr[-1].split()) == (0, [21, 33, 45, 57], ["all", "4"])
    expected = {"time": 0.7, "id": 1, "grade": "=ripe", "confidence": 0.9, "position": [168, 48], "direction": "right"}
    expected |= {"votes": {"=ripe": 22, "unripe": 0}, "box": [152, 32, 184, 64], "diameter": 32, "velocity": [240, 0]}
    assert {key: events[0][key] for key in expected} == expected


def test_count_writes_csv_and_annotated_video(run_cli, video_path):
    calibration = ["--pixels-per-mm", 2, "--size-bands", "10,20", "--ejector-distance-mm", 64]
    outputs = ["--json", "--out", "a/b.csv", "--draw", "drawn.mp4"]
    _, stdout, _ = run_cli("count", "w", video_path, *LINE, *calibration, *outputs)
    assert json.loads(stdout) == {"counts": {"=ripe": 4, "unripe": 0}, "frames": 60, "dropped_frames": 0, "gaps": 0}
    columns = ("grade", "x", "diameter", "velocity_x", "size_band", "ejector_delay", "votes_unripe")
    rows = [[event[column] for column in columns] for event in read_events("a/b.csv")]
    assert rows == [["'=ripe", "168.0", "16.0", "120.0", "1", "0.5", "0"]] * 4
    assert sum(frame.image[80, 160].min() > 128 for frame in read_frames(Path("drawn.mp4"))) == 60


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        ([], ('入口 "A"', 16)),
        (["--pixels-per-mm", 4], ('入口 "A"', 8)),
        (["--line", "exit=280,0,280,96"], ("exit", 16)),
        (["--defects", "unripe"], ('入口 "A"', 16)),
    ],
)
def test_count_flags_override_config_file(run_cli, video_path, argv, expected):
    text = 'pixels_per_mm = 2\nrule = "vote"\n[lines]\n\'入口 "A"\' = [160, 0, 160, 96]\n'
    Path("line.toml").write_text(text, "utf-8")
    status, stdout, _ = run_cli("count", "w", video_path, "--config", "line.toml", *argv)
    events = map(json.loads, stdout.splitlines())
    assert (status, {(event["line"], event["diameter"]) for event in events}) == (0, {expected})


def test_count_uses_every_line(run_cli, video_path):
    _, stdout, _ = run_cli("count", "w", video_path, *LINE, "--line", "exit=280,0,280,96", "--json")
    assert {name: counts["=ripe"] for name, counts in json.loads(stdout)["lines"].items()} == {"1": 4, "exit": 2}


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file system that takes any bytes as a name")
def test_count_accepts_file_names_in_another_encoding(run_cli, video_path):
    source, annotated = (os.fsdecode(name.encode("gbk")) for name in ("传送带.mp4", "画.mp4"))
    status, stdout, _ = run_cli("count", "w", video_path.rename(source), *LINE, "--json", "--draw", annotated)
    assert (status, json.loads(stdout)["frames"]) == (0, 60)
    assert Path(annotated).exists()


def test_count_reports_missing_font_for_grades(run_cli, video_path, detector, monkeypatch):
    monkeypatch.setattr(fonts, "_list_installed_fonts", list)
    detector.classes = (*detector.classes, "熟果")
    status, _, stderr = run_cli("count", "w", video_path, *LINE, "--draw", "drawn.mp4")
    assert status == 0
    assert "熟果" in stderr[0]


@pytest.mark.parametrize(
    ("argv", "is_reported"), [([], True), (["--rule", "defect"], True), (["--rule", "vote"], False)]
)
def test_count_reports_inferred_defects(run_cli, video_path, detector, argv, is_reported):
    detector.classes = (*detector.classes, "rotten")
    status, _, stderr = run_cli("count", "w", video_path, *LINE, "--json", *argv)
    assert (status, any("overrule the vote: rotten" in line for line in stderr)) == (0, is_reported)


def test_count_keeps_totals_of_truncated_file(run_cli):
    truncate_file(write_video(Path("belt.avi"), map(render_frame, range(100)), FRAME_SIZE))
    status, stdout, stderr = run_cli("count", "w", "belt.avi", *LINE, "--json")
    summary = json.loads(stdout)
    assert status == 1
    assert f"ends after {summary['frames']} frames" in stderr[0]
    assert summary["counts"]["=ripe"] > 0


def test_count_stops_between_frames_on_sigint(run_cli, video_path, detector):
    # The detector raises the signal, so that it cannot arrive after `count` has restored pytest's handler.
    detector.on_detect = lambda call_count: call_count == 4 and signal.raise_signal(signal.SIGINT)
    status, stdout, _ = run_cli("count", "w", video_path, *LINE, "--json", "--out", "events.jsonl")
    assert status == 130
    assert json.loads(stdout)["counts"]["=ripe"] == len(read_events("events.jsonl")) < 4


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["belt.mp4", "--line", "400,0,400,96"], "nothing can cross"),
        (["missing.mp4", *LINE], "no such file"),
        (["belt.mp4"], "expected a line"),
        (["belt.mp4", "--config", "missing.toml"], "missing.toml: No such file"),
        (["belt.mp4", *LINE, "--publish", "http://127.0.0.1/fruit"], "expected mqtt"),
        (["belt.mp4", *LINE, "--draw", "belt.mp4"], "is the video itself"),
        (["belt.mp4", *LINE, "--rule", "defect"], "needs --defects"),
        (["belt.mp4", *LINE, "--direction", "up"], "expected left or right"),
        (["belt.mp4", "--line", "a=9,0,9,96", "--line", "a=99,0,99,96"], "a different name"),
    ],
)
def test_count_rejects_invalid_input_before_writing(run_cli, video_path, argv, message):
    Path("old.csv").write_text("kept")
    status, _, (line,) = run_cli("count", "w", *argv, "--out", "old.csv", "--overwrite")
    assert (status, Path("old.csv").read_text()) == (2, "kept")
    assert message in line


@pytest.mark.parametrize(("flag", "name"), [("--draw", "other.mp4"), ("--out", "other.csv"), ("--out", "other.jsonl")])
def test_count_replaces_only_its_own_output(run_cli, video_path, flag, name):
    path = Path(name)
    content = {".mp4": video_path.read_bytes(), ".csv": b"time,id\n1,2\n", ".jsonl": b'{"id": 1}\n'}[path.suffix]
    path.write_bytes(content)
    argv = ["count", "w", video_path, *LINE, flag, name]
    status, _, (line,) = run_cli(*argv)
    assert (status, path.read_bytes()) == (2, content)
    assert name in line
    assert run_cli(*argv, "--overwrite")[0] == 0
    own_content = path.read_bytes()
    assert (run_cli(*argv)[0], path.read_bytes()) == (0, own_content)
    path.chmod(0o444)
    assert run_cli(*argv)[0] == 2


def test_count_survives_stalled_and_resized_stream(run_cli, lossless_queue):
    def iter_stalling_numbers():
        yield from range(45)
        # Just as a fruit reaches the line.
        time.sleep(0.3)
        yield from range(45, 59)

    responses = [make_mjpeg_response(iter_stalling_numbers()), make_mjpeg_response(range(59, 100), scale=0.5)]
    with serve_http(*responses) as (url, _):
        outputs = ["--json", "--out", "events.jsonl", "--draw", "drawn.mp4"]
        status, stdout, stderr = run_cli("count", "w", url, *LINE, *outputs, "--wait", 0.1)
    ids = [event["id"] for event in read_events("events.jsonl")]
    assert (status, len(ids), len(set(ids))) == (1, 7, 7)
    assert (json.loads(stdout)["counts"]["=ripe"], json.loads(stdout)["gaps"]) == (7, 1)
    assert any("did not come back" in line for line in stderr)
    assert "secret" not in "".join(stderr)
    assert len(list(read_frames(Path("drawn.mp4")))) == 100


def test_count_reconnects_after_read_timeout(run_cli, lossless_queue, monkeypatch):
    def iter_hanging_numbers():
        yield from range(30)
        time.sleep(1)

    monkeypatch.setattr(live_video, "_READ_TIMEOUT", 0.2)
    with serve_http(make_mjpeg_response(iter_hanging_numbers())) as (url, _):
        _, stdout, stderr = run_cli("count", "w", url, *LINE, "--json", "--wait", 0.1)
    assert json.loads(stdout)["counts"]["=ripe"] == 1
    assert "lost at" in stderr[0]


def test_count_waits_for_source_that_is_down_at_start(run_cli, lossless_queue, detector):
    detector.on_detect = lambda call_count: call_count == 29 and signal.raise_signal(signal.SIGTERM)
    with serve_http(None, None, make_mjpeg_response(range(40))) as (url, _):
        status, stdout, stderr = run_cli("count", "w", url, *LINE)
    assert status == 0
    assert "retrying" in stderr[0]
    assert json.loads(stdout)["captured_at"] == pytest.approx(time.time(), abs=TIMEOUT)


def test_count_rejects_source_that_stays_down(run_cli):
    with serve_http() as (url, _):
        status, _, stderr = run_cli("count", "w", url, *LINE, "--wait", 0.1, "--out", "events.csv")
    assert (status, Path("events.csv").exists()) == (2, False)
    assert "cannot be opened" in stderr[-1]


@pytest.mark.parametrize("name", ["events.jsonl", "events.csv"])
def test_count_appends_live_events_with_new_ids(run_cli, lossless_queue, name):
    for _ in range(2):
        with serve_http(make_mjpeg_response(range(40))) as (url, _):
            run_cli("count", "w", url, *LINE, "--out", name, "--wait", 0.01)
        # As after a power cut.
        Path(name).write_bytes(Path(name).read_bytes().rstrip())
    assert [int(event["id"]) for event in read_events(name)] == [1, 2, 3, 4]


def test_count_keeps_annotated_video_of_live_source(run_cli, video_path):
    run_cli("count", "w", video_path, *LINE, "--draw", "drawn.mp4")
    with serve_http() as (url, _):
        status, _, (line,) = run_cli("count", "w", url, *LINE, "--draw", "drawn.mp4")
    assert status == 2
    assert "cannot be recorded again" in line


def test_count_keeps_every_frame_and_frame_rate_of_fragmented_stream(run_cli):
    options = {"format": "mp4", "container_options": {"movflags": "frag_keyframe+empty_moov"}}
    content = encode_video(BytesIO(), map(render_frame, range(60)), fps=2, **options).getvalue()
    with serve_http(({}, [content])) as (url, _):
        _, stdout, _ = run_cli("count", "w", url, *LINE, "--json", "--draw", "drawn.mp4", "--wait", 0.01)
    assert json.loads(stdout) == {"counts": {"=ripe": 4, "unripe": 0}, "frames": 60, "dropped_frames": 0, "gaps": 0}
    assert cv2.VideoCapture("drawn.mp4").get(cv2.CAP_PROP_FPS) == pytest.approx(2)


def test_count_drops_frames_for_slow_detector_and_keeps_totals_on_sigint(run_cli, detector, monkeypatch):
    # Each detection lasts while three frames arrive. A barrier paces them, so the machine's load does not matter.
    barrier = threading.Barrier(2, timeout=TIMEOUT)

    def read_paced_images(_):
        yield render_frame(0), None
        for first_number in range(1, 106, 3):
            barrier.wait()
            yield from ((render_frame(number), None) for number in range(first_number, first_number + 3))
            barrier.wait()

    def on_detect(call_count):
        barrier.wait()
        barrier.wait()
        if call_count == 34:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(video_sources, "read_live_images", read_paced_images)
    detector.on_detect = on_detect
    status, stdout, stderr = run_cli("count", "w", "0", *LINE, "--json")
    summary = json.loads(stdout)
    assert (status, summary["counts"]["=ripe"]) == (0, 7)
    assert summary["dropped_frames"] > 20
    assert "dropping frames" in stderr[0]
    assert "were dropped" in stderr[-1]
