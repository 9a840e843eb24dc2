import json
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pytest

import blob_belt
import mmfruit
from blob_belt import FRAME_SIZE, LINE, BlobDetector, make_mjpeg_response, render_frame
from loopback_servers import HOST, MOSQUITTO_PATH, ModbusPlc, MosquittoBroker, find_free_port, is_listening, wait_until
from mmfruit import InputError
from mmfruit.counting import Counter, pipeline
from mmfruit.counting.publishing import modbus, mqtt, publisher, sender
from mmfruit.counting.publishing.endpoint import parse_endpoints
from mmfruit.counting.source_monitor import SourceMonitor
from mmfruit.media.video_io import Frame
from simulated_camera import send_frames, write_h264_video
from synthetic_belt import write_video
from video_files import serve_http

needs_mosquitto = pytest.mark.skipif(not MOSQUITTO_PATH, reason="needs Mosquitto: apt-get install mosquitto")


@pytest.fixture(autouse=True)
def shorten_intervals(monkeypatch):
    monkeypatch.setattr(mmfruit, "load", lambda *_, **__: BlobDetector())
    monkeypatch.setattr(sender, "_RETRY_INTERVAL", 0.02)
    monkeypatch.setattr(sender, "_HEARTBEAT_INTERVAL", 0.05)
    # So that a loaded machine drops no event.
    monkeypatch.setattr(modbus.ModbusReceiver, "max_queue_time", 30)


@pytest.fixture
def exit_stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def broker(exit_stack, tmp_path):
    return exit_stack.enter_context(closing(MosquittoBroker(tmp_path)))


@pytest.fixture
def plc(exit_stack):
    return exit_stack.enter_context(closing(ModbusPlc()))


@pytest.fixture
def count_file(run_cli):
    """A function that counts a video of 4 fruit into events.jsonl, with more arguments."""
    video_path = write_video(Path("belt.mp4"), map(render_frame, range(60)), FRAME_SIZE)
    return lambda *argv: run_cli("count", "w", video_path, *LINE, "--out", "events.jsonl", *argv)


@pytest.fixture
def start_publisher(exit_stack):
    """A function that connects to a URL, and returns a function that publishes `event_count` events."""
    counter = Counter(BlobDetector(), (160, 0, 160, 96))
    (event,) = [event for number in range(22) for event in counter(render_frame(number))]

    def start(url):
        counting_pipeline = pipeline.CountingPipeline(counter, threading.Event())
        event_publisher = publisher.Publisher(parse_endpoints([url]), counting_pipeline)
        exit_stack.callback(event_publisher.close)

        def publish_events(event_count, **fields):
            for _ in range(event_count):
                event_publisher.publish_event(event._replace(**fields))

        return publish_events

    return start


@pytest.fixture
def start_count(exit_stack):
    """A function that starts `count` in a process, with more arguments, and returns the process."""

    def start(source, *argv):
        command = [sys.executable, blob_belt.__file__, "count", "w", source, *LINE, "--out", "events.jsonl", *argv]
        process = exit_stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        exit_stack.callback(process.kill)
        return process

    return start


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(sender.logger, "warning", lambda message, *args: messages.append(message % args))
    return messages


def read_events():
    return [json.loads(line) for line in Path("events.jsonl").read_text().splitlines()]


def get_sequences(broker):
    return [event["sequence"] for event in broker.events]


def get_state(broker):
    return broker.statuses[-1]["state"] if broker.statuses else None


@needs_mosquitto
def test_count_publishes_to_both_receivers(count_file, broker, plc):
    calibration = ["--pixels-per-mm", 2, "--size-bands", "10,20", "--ejector-distance-mm", 6004]
    status, _, stderr = count_file("--publish", broker.url, "--publish", plc.url, *calibration)
    assert (status, stderr) == (0, ["mmfruit: grades in the Modbus registers: 0 =ripe, 1 unripe"])
    wait_until(lambda: get_state(broker) == "stopped")
    assert get_sequences(broker) == list(plc.slots) == [1, 2, 3, 4]
    assert all(written.items() < sent.items() for written, sent in zip(read_events(), broker.events, strict=True))
    assert (broker.statuses[-1]["sequence"], broker.statuses[-1]["counts"]) == (4, {"=ripe": 4, "unripe": 0})
    assert plc.registers[1:4] == [0, 0, 4]
    *slot, age_ms = plc.slots[2]
    # 6,000 mm at 120 mm/s, less the event's age.
    assert slot == [0, 2, 0, 2, 0, pytest.approx(50_000 - age_ms, abs=1), 0, 0, 1, 160, 0, 1, 168, 48, 900]


def test_modbus_ring_wraps_at_configured_address(start_publisher, exit_stack):
    plc = exit_stack.enter_context(closing(ModbusPlc(address=1000)))
    start_publisher(f"{plc.url}?unit=7&address=1000")(100, id=70_000)
    wait_until(lambda: 100 in plc.slots)
    assert list(plc.slots) == list(range(1, 101))
    # The id's two words, an unknown ejector delay, and an unknown size band.
    assert (plc.slots[100][2:6], plc.slots[100][8]) == ([1, 4464, 0x8000, 0], 0xFFFF)
    heartbeat = plc.registers[0]
    wait_until(lambda: plc.registers[0] > heartbeat)


def test_modbus_reconnects_and_drops_stale_events(start_publisher, plc, warnings, monkeypatch):
    publish_events = start_publisher(plc.url)
    # A slow detector does not make an event stale.
    publish_events(2, captured_at=time.time() - 60)
    wait_until(lambda: 2 in plc.slots)
    plc.stop_server()
    wait_until(lambda: warnings)
    with monkeypatch.context() as patch:
        patch.setattr(publisher, "time", SimpleNamespace(monotonic=lambda: time.monotonic() - 60))
        publish_events(3)
    publish_events(1)
    plc.start_server()
    wait_until(lambda: "3 events were dropped" in warnings[-1])
    assert list(plc.slots) == [1, 2, 6]
    assert "connected at" in warnings[-2]


def test_count_names_registers_that_plc_lacks(count_file, exit_stack):
    plc = exit_stack.enter_context(closing(ModbusPlc(register_count=100)))
    status, _, stderr = count_file("--publish", plc.url)
    assert (status, len(read_events())) == (1, 4)
    assert "holding registers 0 to 271" in stderr[1]


@pytest.mark.parametrize("template", ["mqtt://user:secret@{}/fruit", "modbus://{}"])
def test_count_finishes_without_receiver(count_file, template):
    status, _, stderr = count_file("--publish", template.format(f"{HOST}:{find_free_port()}"))
    assert (status, len(read_events())) == (1, 4)
    assert "4 of 4 events were not acknowledged" in stderr[-1]
    assert "secret" not in "".join(stderr)


@needs_mosquitto
def test_mqtt_delivers_backlog_once_after_broker_is_killed(start_publisher, broker, warnings):
    broker.save_subscription()
    publish_events = start_publisher(broker.url)
    publish_events(5)
    wait_until(lambda: broker.statuses and broker.statuses[-1]["sequence"] == 5)
    broker.kill_process()
    publish_events(50)
    wait_until(lambda: warnings)
    broker.start_process()
    publish_events(5)
    wait_until(lambda: 60 in get_sequences(broker))
    assert get_sequences(broker) == list(range(1, 61))


@needs_mosquitto
def test_mqtt_frozen_broker_blocks_nothing_and_gets_no_repeat(start_publisher, broker, warnings, monkeypatch):
    monkeypatch.setattr(sender, "_QUEUE_LENGTH", 30)
    monkeypatch.setattr(sender, "_HEARTBEAT_INTERVAL", 60)
    publish_events = start_publisher(broker.url)
    wait_until(lambda: broker.statuses)
    monkeypatch.setattr(mqtt, "RESPONSE_TIMEOUT", 0.5)
    broker.process.send_signal(signal.SIGSTOP)
    publish_events(1)
    wait_until(lambda: warnings)
    publish_events(99)
    broker.process.send_signal(signal.SIGCONT)
    wait_until(lambda: 100 in get_sequences(broker))
    # Event 1 was never acknowledged, so the broker may or may not have it. The queue kept the latest 30.
    assert sorted(get_sequences(broker)) in ([1, *range(71, 101)], list(range(71, 101)))
    assert "no response" in warnings[0]
    wait_until(lambda: any("69 events were dropped" in warning for warning in warnings))


@needs_mosquitto
@pytest.mark.parametrize(("password", "expected_status"), [("se%2Fcret%40", 0), ("cret", 1)])
def test_count_authenticates_without_printing_password(count_file, exit_stack, tmp_path, password, expected_status):
    password_path = tmp_path / "passwords"
    subprocess.run(["mosquitto_passwd", "-b", "-c", password_path, "line", "se/cret@"], check=True)
    port = find_free_port()
    listener = f"listener {port} {HOST}\npassword_file {password_path}"
    exit_stack.enter_context(closing(MosquittoBroker(tmp_path, listener)))
    status, stdout, stderr = count_file("--publish", f"mqtt://line:{password}@{HOST}:{port}/fruit")
    assert (status, any("Not authorized" in line for line in stderr)) == (expected_status, bool(expected_status))
    assert "cret" not in stdout + "".join(stderr)


@needs_mosquitto
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_count_verifies_certificate_of_mqtts_broker(count_file, exit_stack, tmp_path, monkeypatch):
    options = f"-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=broker -addext subjectAltName=IP:{HOST}"
    subprocess.run(f"openssl req -x509 {options} -keyout key.pem -out cert.pem".split(), check=True)
    port = find_free_port()
    listener = f"listener {port} {HOST}\nallow_anonymous true\ncertfile {tmp_path}/cert.pem\nkeyfile {tmp_path}/key.pem"
    exit_stack.enter_context(closing(MosquittoBroker(tmp_path, listener)))
    url = f"mqtts://{HOST}:{port}/fruit"
    status, _, stderr = count_file("--publish", url)
    assert (status, "certificate verify failed" in stderr[0]) == (1, True)
    monkeypatch.setenv("SSL_CERT_FILE", "cert.pem")
    assert count_file("--publish", url)[0] == 0


@needs_mosquitto
def test_count_loses_and_repeats_no_event_when_camera_and_count_are_killed(start_count, broker, plc):
    def iter_halting_numbers():
        """Two fruit pass, and the belt halts until the client is gone."""
        yield from range(40)
        while True:
            time.sleep(0.02)
            yield 40

    responses = map(make_mjpeg_response, [range(40), iter_halting_numbers(), iter_halting_numbers()])
    with serve_http(*responses) as (url, _):
        argv = [url, "--publish", broker.url, "--publish", plc.url]
        process = start_count(*argv)
        wait_until(lambda: len(broker.events) == 4)
        process.kill()
        wait_until(lambda: get_state(broker) == "disconnected")
        process = start_count(*argv)
        wait_until(lambda: len(broker.events) == 6)
        process.terminate()
        assert process.wait() == 0
    ids = [event["id"] for event in read_events()]
    assert len(set(ids)) == 6
    assert [(event["sequence"], event["id"]) for event in broker.events] == list(enumerate(ids, 1))
    assert plc.slots[6][3] == ids[-1]


@pytest.mark.skipif(not shutil.which("mediamtx"), reason="needs the RTSP server MediaMTX")
def test_count_reads_rtsp_server_and_survives_its_kill(start_count, exit_stack, plc):
    port = find_free_port()
    url = f"rtsp://{HOST}:{port}/belt"
    video_path = write_h264_video(Path("belt.mp4"), map(render_frame, range(60)), FRAME_SIZE)
    config = {"rtspAddress": f"{HOST}:{port}", "rtspTransports": ["tcp"], "paths": {"belt": {}}}
    Path("mediamtx.yml").write_text(json.dumps(config | dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False)))
    process = start_count(url, "--publish", plc.url)
    for expected_event_count in (3, 6):
        server = exit_stack.enter_context(subprocess.Popen(["mediamtx", "mediamtx.yml"]))
        exit_stack.callback(server.kill)
        wait_until(lambda: is_listening(port))
        with closing(send_frames(video_path, url, "rtsp", 900, is_paced=True)) as frames:
            assert any(len(plc.slots) >= expected_event_count for _ in frames)
            server.kill()
            server.wait()
    process.terminate()
    assert "lost at" in process.communicate()[1]
    ids = [event["id"] for event in read_events()]
    assert [slot[3] for slot in plc.slots.values()] == ids
    assert len(set(ids)) == len(ids)


def test_pipeline_state_reports_missing_frames_and_black_image(monkeypatch):
    detector = BlobDetector()
    monitor = SourceMonitor("camera")
    counting_pipeline = pipeline.CountingPipeline(Counter(detector, (160, 0, 160, 96)), threading.Event(), monitor)
    monkeypatch.setattr(pipeline, "_FRAME_TIMEOUT", 60)
    states = [counting_pipeline.get_state()]
    for number, brightness in enumerate([1, 0, 0, 1]):
        frame = Frame(render_frame(number) * brightness, number, seconds=3 * number)
        monitor.check_frame(frame)
        counting_pipeline.count_frames([(frame, detector(frame.image))])
        states.append(counting_pipeline.get_state())
    assert states == ["no_frames", "counting", "counting", "black", "counting"]


@pytest.mark.parametrize(
    "url",
    [
        "mqtt://user:secret@127.0.0.1",
        "mqtt://user:secret/fruit",
        "mqtt://user:12/secret@127.0.0.1/fruit",
        "mqtt://user:#secret@127.0.0.1/fruit",
        "mqtt://user:[secret]@127.0.0.1/fruit/+",
        "mqtt://127.0.0.1/fruit/+",
        "mqtt://127.0.0.1/fruit?password=secret",
        "mqtt://127.0.0.1:70000/fruit",
        "user:secret@127.0.0.1/fruit",
        "modbus://user:secret@127.0.0.1",
        "modbus://127.0.0.1?unit=256",
        "modbus://127.0.0.1?address=65500",
        "modbus://127.0.0.1?slave=1",
    ],
)
def test_parse_endpoints_rejects_invalid_url_without_repeating_it(url):
    with pytest.raises(InputError, match=r"^publish URL 2: expected") as error_info:
        parse_endpoints(["modbus://127.0.0.1", url])
    assert "secret" not in str(error_info.value)


def test_parse_endpoints_applies_defaults_and_hides_credentials():
    broker, plc = parse_endpoints(["mqtt://user:se%2Fcret@[::1]/车间/line 1", "modbus://127.0.0.1"])
    assert (broker.host, broker.port, broker.topic, broker.password) == ("::1", 1883, "车间/line 1", "se/cret")
    assert (plc.port, plc.unit, plc.address) == (502, 1, 0)
    assert "cret" not in repr(broker)


@pytest.mark.parametrize(("module", "library"), [(mqtt, "paho.mqtt.client"), (modbus, "pymodbus.client")])
def test_count_says_how_to_install_missing_library(count_file, monkeypatch, module, library):
    monkeypatch.delitem(sys.modules, module.__name__)
    monkeypatch.setitem(sys.modules, library, None)
    extra = module.__name__.rpartition(".")[2]
    status, _, stderr = count_file("--publish", f"{extra}://{HOST}:{find_free_port()}/{'fruit' * (module is mqtt)}")
    assert (status, Path("events.jsonl").exists()) == (2, False)
    assert f'pip install ".[{extra}]"' in stderr[-1]
