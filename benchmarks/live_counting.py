"""The benchmarks of counting.py that run `mmfruit count` on a stream, with an event file and both receivers."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from loopback_servers import MOSQUITTO_PATH, ModbusPlc, MosquittoBroker
from simulated_camera import FPS, serve_camera, write_h264_video
from synthetic_belt import Belt

_FRUIT_PER_SECOND = 55
# The longest video in seconds. A longer run repeats it.
_MAX_VIDEO_SECONDS = 30
# Seconds of empty belt before the fruit, in which `count` probes the stream and compiles its model.
_LEAD_IN_SECONDS = 2
# The number of rows of `measure_memory`.
_MEMORY_SAMPLE_COUNT = 6

type Table = list[list[str]]


class _LiveRun(NamedTuple):
    process: subprocess.Popen[str]
    broker: MosquittoBroker
    plc: ModbusPlc
    send_times: list[float]


def measure_latency(weights: str, work_dir: Path, seed: int, seconds: float) -> Table:
    """Measure the milliseconds from a frame to its events' delivery, over `seconds` of a stream in real time."""
    with _start_live_run(weights, work_dir, seed, seconds, is_paced=True) as run:
        summary = json.loads(run.process.communicate()[0])
    events = [json.loads(line) for line in (work_dir / "events.jsonl").read_text().splitlines()]
    receive_times = {
        "MQTT": {event["sequence"]: event["received_at"] for event in run.broker.events},
        "Modbus": run.plc.receive_times,
    }
    start_times = {
        "the decoded frame": [event["captured_at"] for event in events],
        "the camera's sending": [run.send_times[event["frame"]] for event in events],
    }
    title = f"{len(events)} events in {summary['frames']} frames, {summary['dropped_frames']} dropped"
    rows = [[title, "delivered", "median ms", "p99 ms", "max ms"]]
    for origin, times in start_times.items():
        for protocol, times_by_sequence in receive_times.items():
            delays = [end_time - times[sequence - 1] for sequence, end_time in times_by_sequence.items()]
            percentiles = [f"{1000 * delay:.1f}" for delay in np.percentile(delays, [50, 99, 100])]
            rows.append([f"{protocol}, from {origin}", str(len(delays)), *percentiles])
    return rows


def measure_memory(weights: str, work_dir: Path, seed: int, seconds: float) -> Table:
    """Measure resident memory over `seconds` of footage, which is streamed as fast as it is counted."""
    rows = [["minutes of footage", "events", "MB"]]
    with _start_live_run(weights, work_dir, seed, seconds, is_paced=False) as run:
        process = psutil.Process(run.process.pid)
        while run.process.poll() is None:
            status = run.broker.statuses[-1] if run.broker.statuses else {}
            frame_count = status.get("frames", 0) + status.get("dropped_frames", 0)
            # The last sample is due just before the end, while the process is still counting.
            is_due = frame_count >= 0.98 * seconds * FPS * len(rows) / _MEMORY_SAMPLE_COUNT
            if is_due and len(rows) <= _MEMORY_SAMPLE_COUNT and status["state"] == "counting":
                megabytes = process.memory_info().rss / 1e6
                rows.append([f"{frame_count / FPS / 60:.1f}", str(status["sequence"]), f"{megabytes:.0f}"])
            time.sleep(0.5)
    return rows


@contextmanager
def _start_live_run(weights: str, work_dir: Path, seed: int, seconds: float, is_paced: bool) -> Iterator[_LiveRun]:
    if not MOSQUITTO_PATH:
        sys.exit("this benchmark needs Mosquitto: apt-get install mosquitto")
    video_seconds = min(seconds, _MAX_VIDEO_SECONDS)
    belt = Belt(seed, round(_FRUIT_PER_SECOND * video_seconds), fruit_per_frame=_FRUIT_PER_SECOND / FPS)
    video_path = work_dir / f"stream-{seed}-{video_seconds:g}.mp4"
    if not video_path.exists():
        lead_in = [belt.render_frame(0)] * (_LEAD_IN_SECONDS * FPS)
        write_h264_video(video_path, chain(lead_in, belt.render_frames()), belt.size)
    with (
        closing(MosquittoBroker(work_dir)) as broker,
        closing(ModbusPlc()) as plc,
        serve_camera(video_path, round((_LEAD_IN_SECONDS + seconds) * FPS), is_paced) as (url, send_times),
    ):
        command = [sys.executable, "-m", "mmfruit", "count", weights, url, "--line", ",".join(map(str, belt.line))]
        command += ["--publish", broker.url, "--publish", plc.url, "--wait", "1"]
        command += ["--json", "--out", str(work_dir / "events.jsonl"), "--overwrite"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            yield _LiveRun(process, broker, plc, send_times)
