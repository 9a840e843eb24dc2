import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import mmfruit
from mmfruit.cli import serve
from served_model import TIMEOUT, Client, MarkupDetector, encode_image, run_server, write_belt_video

REPOSITORY = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def remove_token_variable(monkeypatch):
    monkeypatch.delenv("MMFRUIT_TOKEN", raising=False)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_serve_answers_as_predict_and_stops_cleanly_during_an_upload(run_cli):
    image_path = REPOSITORY / "docs/demo.jpg"
    video_path = write_belt_video(Path("belt.mkv"), fps=30)
    _, expected_line, _ = run_cli("predict", "strawberry", image_path, "--score", 0.05)
    command = [sys.executable, "-m", "mmfruit", "serve", "strawberry", video_path, "--port", "0", "--score", "0.05"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            client = Client(int(re.search(r"http://127.0.0.1:(\d+)/ ", process.stderr.readline())[1]))
            with client.connect() as connection:
                connection.request("POST", "/detect?name=image", image_path.read_bytes())
                line = connection.getresponse().read().decode()
                connection.request("POST", "/detect", b"x", {"Content-Length": "1000"})
                client.wait_for_state(lambda state: "frame" in state)
                process.send_signal(signal.SIGINT)
                assert (process.wait(TIMEOUT), process.stderr.read()) == (0, "")
        finally:
            process.kill()
    assert line.partition('"width"')[2] == expected_line.partition('"width"')[2]
    assert '"label"' in line


def test_serve_on_other_address_needs_the_printed_token(capsys):
    with run_server("--host", "0.0.0.0") as client:
        assert client.send_request("GET", "/health")[0] == 401
        token = re.search(r"#token=(\S{32})", capsys.readouterr().err)[1]
        for authorization, expected_status in [(token, 401), ("Bearer é", 401), (f"Bearer {token}", 200)]:
            headers = {"Authorization": authorization, "Host": "robot.example"}
            assert client.send_request("POST", "/detect", encode_image(), headers)[0] == expected_status


def test_serve_takes_token_from_environment_and_does_not_print_it(monkeypatch, capsys):
    monkeypatch.setenv("MMFRUIT_TOKEN", "secret")
    with run_server(write_belt_video(Path("belt.mkv"), fps=30)) as client:
        for route in ["GET /info", "GET /live", "POST /preview", "PUT /lines", "POST /config"]:
            assert client.send_request(*route.split())[0] == 401
        assert client.send_request("GET", "/live", headers={"Authorization": "Bearer secret"})[0] == 200
    assert "secret" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("argv", "expected_message"),
    [
        (["missing.mp4"], "missing.mp4: no such file"),
        (["--config", "missing.toml"], "missing.toml: No such file"),
        (["0", "--config", "line.toml"], "bruised"),
        (["--token", ""], "--token: expected printable ASCII"),
        (["--port", "70000"], "cannot listen"),
    ],
)
def test_serve_rejects_unusable_input_in_one_line(run_cli, monkeypatch, argv, expected_message):
    monkeypatch.setattr(mmfruit, "load", lambda *_, **__: MarkupDetector())
    Path("line.toml").write_text('defects = ["bruised"]\n')
    status, _, [message] = run_cli("serve", "model.onnx", *argv, *([] if "--port" in argv else ["--port", 0]))
    assert status == 2
    assert expected_message in message


def test_serve_reports_port_in_use(run_cli):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        status, _, [message] = run_cli("serve", "model.onnx", "--port", port)
    assert status == 2
    assert f"--port {port}: cannot listen" in message


def test_serve_names_its_extra_when_a_library_is_missing(run_cli, monkeypatch):
    monkeypatch.setattr(serve, "find_spec", lambda name: name != "uvicorn")
    status, _, [message] = run_cli("serve", "model.onnx")
    assert status == 2
    assert message.endswith("""needs uvicorn: in the project's directory, run pip install ".[serve]\"""")
