import json
import tomllib
from pathlib import Path

import pytest

import mmfruit
from served_model import MARKUP, MarkupDetector, render_belt, run_server, write_belt_video

CAMERA_URL = "rtsp://admin:secret@camera.invalid/1?token=secret"


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    return write_belt_video(tmp_path_factory.mktemp("video") / "belt.mkv", fps=500)


@pytest.fixture(scope="module")
def client(video_path):
    config_path = video_path.with_name("line.toml")
    config_path.write_text('direction = "right"\n')
    with run_server(video_path, "--config", config_path) as client:
        client.wait_for_state(lambda state: "frame" in state)
        yield client


def get_lines(state):
    return {line["name"]: line["endpoints"] for line in state["lines"]}


def test_saved_lines_give_count_the_totals_of_the_page(video_path, run_cli, monkeypatch):
    config_path = Path("line.toml")
    config_path.write_text("# The east belt.\npixels_per_mm = 2\n[lines]\nold = [100, 0, 100, 240]\n")
    lines = {"2": [160, 0, 160, 240], f'{MARKUP}"\\': [150, 0, 150, 80]}
    with run_server(video_path, "--config", config_path) as client:
        assert client.wait_for_state(lambda state: "frame" in state)["is_saved"]
        assert not client.set_lines(lines)[1]["is_saved"]
        state = client.wait_for_state(lambda state: "file_totals" in state)
        assert client.send_request("POST", "/config")[0] == 200
        assert client.get_json("/live")["is_saved"]
    assert [totals["counts"] for totals in state["file_totals"]] == [[3, 0], [1, 0]]
    assert "# The east belt." in config_path.read_text()
    assert tomllib.loads(config_path.read_text()) == {"pixels_per_mm": 2, "lines": lines}

    monkeypatch.setattr(mmfruit, "load", lambda *_, **__: MarkupDetector())
    _, stdout, _ = run_cli("count", "model.onnx", video_path, "--config", config_path, "--json")
    count_totals = [
        {"line": name, "counts": list(counts.values())} for name, counts in json.loads(stdout)["lines"].items()
    ]
    assert count_totals == state["file_totals"]


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        ([], "expected 1 to 32"),
        ([{"name": "a", "endpoints": [9, 9, 9, 9]}], "length 0"),
        ([{"name": "a", "endpoints": [900, 0, 900, 240]}], "not inside the 320x240 frame"),
        ([{"name": "a", "endpoints": [0, 100, 320, 100]}], "direction"),
        ([{"name": "a", "endpoints": [1, 2, 3]}], "four numbers"),
        ([{"name": "a\nb", "endpoints": [99, 0, 99, 240]}], "printable"),
        ([{"name": "a", "endpoints": [99, 0, 99, 240]}] * 2, "different name"),
        (b"\xff{", "lines"),
    ],
)
def test_invalid_lines_are_rejected_and_change_nothing(client, body, expected_message):
    status, result = client.send_request("PUT", "/lines", body)
    assert status == 400
    assert expected_message in result["error"]
    assert get_lines(client.get_json("/live")) == {"1": [160, 0, 160, 240]}


@pytest.mark.parametrize(("method", "path"), [("PUT", "/lines"), ("POST", "/config")])
def test_cross_site_write_changes_nothing(client, video_path, method, path):
    body = [{"name": "a", "endpoints": [99, 0, 99, 240]}]
    assert client.send_request(method, path, body, {"Origin": "http://other.example"})[0] == 403
    assert get_lines(client.get_json("/live")) == {"1": [160, 0, 160, 240]}
    assert video_path.with_name("line.toml").read_text() == 'direction = "right"\n'


def test_save_keeps_file_that_is_no_longer_a_config(video_path):
    with run_server(video_path, "--config", "line.toml") as client:
        client.wait_for_state(lambda state: "frame" in state)
        Path("line.toml").write_text("[project]\n")
        status, result = client.send_request("POST", "/config")
    assert status == 400
    assert "unknown key 'project'" in result["error"]
    assert Path("line.toml").read_text() == "[project]\n"


def test_line_outside_frame_is_replaced_with_notice(video_path):
    Path("line.toml").write_text('direction = "down"\nlines = {far = [0, 900, 320, 900]}\n')
    with run_server(video_path, "--config", "line.toml") as client:
        state = client.wait_for_state(lambda state: "frame" in state)
    assert (get_lines(state), state["is_saved"]) == ({"1": [0, 120, 320, 120]}, False)
    assert "'far'" in state["notice"]


def test_camera_is_awaited_and_lines_follow_its_size(camera_images):
    with run_server(CAMERA_URL) as client:
        assert client.get_json("/health")["source"] == "connecting"
        assert client.send_request("POST", "/config")[0] == 400
        camera_images.put(render_belt(0))
        state = client.wait_for_state(lambda state: "frame" in state)
        assert get_lines(state) == {"1": [160, 0, 160, 240]}
        assert "frame" not in client.get_json(f"/live?after={state['frame']['sequence']}")
        camera_images.put(render_belt(1, (640, 480)))
        client.wait_for_state(lambda state: state["frame"]["size"] == [640, 480])
        assert get_lines(client.get_json("/live")) == {"1": [320, 0, 320, 480]}


def test_passwords_reach_neither_client_nor_log(camera_images, capsys):
    Path("line.toml").write_text('publish = ["mqtt://user:secret@broker.invalid/fruit"]\n')
    with run_server(CAMERA_URL, "--config", "line.toml") as client:
        camera_images.put(render_belt(0))
        client.wait_for_state(lambda state: "frame" in state)
        camera_images.put(RuntimeError(CAMERA_URL))
        state = client.wait_for_state(lambda state: state["error"])
        responses = [state, client.get_json("/info"), client.send_request("POST", "/config")]
    assert state["error"] == "RTSP stream: failed with RuntimeError"
    assert "secret" not in str(responses) + capsys.readouterr().err
    assert "secret" in Path("line.toml").read_text()
