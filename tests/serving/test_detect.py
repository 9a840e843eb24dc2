import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import cv2
import numpy as np
import pytest
from PIL import Image

from mmfruit.serving import uploads
from served_model import BOX, MARKUP, TIMEOUT, MarkupDetector, encode_image, run_server, wait_until

MULTIPART_HEADERS = {"Content-Type": "multipart/form-data; boundary=boundary"}
IMAGE = encode_image()


@pytest.fixture(scope="module")
def client():
    with run_server("--max-upload-mb", 1, "--max-megapixels", 0.1) as client:
        yield client


def encode_multipart(*parts):
    """Each of `parts` is the parameters of its Content-Disposition, and its content."""
    encoded_parts = [
        f"--boundary\r\nContent-Disposition: form-data; {parameters}\r\n\r\n".encode() + content + b"\r\n"
        for parameters, content in parts
    ]
    return b"".join(encoded_parts) + b"--boundary--\r\n"


def start_upload(connection, byte_count, content):
    connection.putrequest("POST", "/detect")
    connection.putheader("Content-Length", byte_count)
    connection.endheaders(content)


@pytest.mark.parametrize(
    ("path", "body", "headers", "expected_name"),
    [
        ("/detect", IMAGE, {}, "upload"),
        ("/detect?name=a%20b.png", IMAGE, {"Content-Type": "application/x-www-form-urlencoded"}, "a b.png"),
        ("/detect", (IMAGE[:50], IMAGE[50:]), {}, "upload"),
        ("/detect", encode_multipart(('name="x"; filename="枣.png"', IMAGE)), MULTIPART_HEADERS, "枣.png"),
    ],
    ids=["body", "curl", "chunked", "multipart"],
)
def test_detect_accepts_each_upload_form(client, path, body, headers, expected_name):
    status, result = client.send_request("POST", path, body, headers)
    assert (status, result["image"], result["width"], result["height"]) == (200, expected_name, 200, 100)
    assert [(detection["label"], detection["box"]) for detection in result["detections"]] == [(MARKUP, BOX)]


def test_detect_applies_score_to_one_request_only(client):
    assert client.send_request("POST", "/detect?score=0.95", IMAGE)[1]["detections"] == []
    assert len(client.send_request("POST", "/detect", IMAGE)[1]["detections"]) == 1


@pytest.mark.parametrize(
    ("path", "body", "expected_status", "expected_message"),
    [
        ("/detect", b"", 400, "is empty"),
        ("/detect", b"/etc/hostname", 400, "not an image"),
        ("/detect", encode_image(image_format="JPEG")[:-200], 400, "truncated"),
        ("/detect", encode_image(image_format="PCX"), 415, "format PCX"),
        ("/detect", encode_image((400, 300)), 413, "400x300 pixels exceed --max-megapixels 0.1"),
        ("/detect", cv2.imencode(".tif", np.zeros((300, 400, 3), np.uint16))[1].tobytes(), 413, "400x300"),
        ("/detect", b"P5 20000 20000 255 ", 413, "300 megapixels"),
        ("/detect", bytes(10**6 + 1), 413, "--max-upload-mb 1"),
        ("/detect", (bytes(10**5),) * 11, 413, "--max-upload-mb 1"),
        ("/detect?score=2", IMAGE, 400, "score"),
        ("/detect?score=nan", IMAGE, 400, "score"),
        ("/detect?threshold=0.2", IMAGE, 400, "threshold"),
        ("/preview", b"text", 400, "not an image"),
        ("/lines", b"[]", 404, "Not Found"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore:Image size")
def test_detect_rejects_bad_upload_with_its_cause(client, path, body, expected_status, expected_message):
    status, result = client.send_request("POST", path, body)
    assert status == expected_status
    assert expected_message in result["error"]
    assert client.get_json("/health") == {"status": "ok", "queue": 0, "source": None}


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        (IMAGE, "Invalid multipart"),
        (encode_multipart(('name="file"', IMAGE)), "no part with a filename"),
        (encode_multipart(*[('name="file"; filename="a"', IMAGE)] * 2), "Too many files"),
        (encode_multipart(('name="file"; filename="a"', IMAGE), ('name="score"', b"0.1")), "query string"),
    ],
    ids=["no parts", "no file", "two files", "score field"],
)
def test_detect_rejects_bad_multipart_form(client, body, expected_message):
    status, result = client.send_request("POST", "/detect", body, MULTIPART_HEADERS)
    assert status == 400
    assert expected_message in result["error"]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF"])
def test_detect_never_fails_on_corrupt_file(client, image_format):
    generator = random.Random(0)
    for _ in range(15):
        content = bytearray(encode_image((24, 16), image_format))
        for _ in range(3):
            content[generator.randrange(min(200, len(content)))] = generator.randrange(256)
        assert client.send_request("POST", "/detect", bytes(content))[0] in {200, 400, 413, 415}


def test_size_error_reaches_client_that_closes_after_sending(client):
    with pytest.raises(HTTPError, match="413") as error:
        build_opener(ProxyHandler({})).open(f"{client.url}/detect", bytes(20 * 10**6), TIMEOUT)
    error.value.close()


def test_size_error_precedes_body(client):
    with client.connect() as connection:
        start_upload(connection, 10**10, b"")
        assert "--max-upload-mb" in json.load(connection.getresponse())["error"]


def test_stalled_uploads_block_no_other_request(client):
    with ExitStack() as connections:
        for _ in range(40):
            start_upload(connections.enter_context(client.connect()), 1000, b"x")
        assert client.send_request("POST", "/detect", IMAGE)[0] == 200


def test_stalled_upload_times_out(client, monkeypatch):
    monkeypatch.setattr(uploads, "_UPLOAD_TIMEOUT", 0.05)
    with client.connect() as connection:
        start_upload(connection, 1000, b"x")
        assert connection.getresponse().status == 408


def test_uploads_in_progress_have_a_total_size_limit():
    with run_server("--max-queue", 1, "--max-upload-mb", 0.1) as client:
        with client.connect() as connection:
            start_upload(connection, 10**5, bytes(10**5 - 1))
            wait_until(lambda: client.send_request("POST", "/detect", IMAGE)[0] == 503)
        wait_until(lambda: client.send_request("POST", "/detect", IMAGE)[0] == 200)


def test_preview_has_exif_orientation_applied(client):
    exif = Image.Exif()
    exif[274] = 6
    _, result = client.send_request("POST", "/preview", encode_image(exif=exif))
    with build_opener().open(result["preview"]) as preview:
        assert Image.open(preview).size == (result["width"], result["height"]) == (100, 200)


def test_full_queue_answers_503_and_each_queued_image_gets_its_own_result():
    detector = MarkupDetector()
    release_event = threading.Event()

    def block_or_fail(images):
        release_event.wait(TIMEOUT)
        if any(image.width == 202 for image in images):
            raise MemoryError

    with run_server("--max-queue", 5, detector=detector) as client, ThreadPoolExecutor(5) as pool:
        detector.on_detect = block_or_fail
        futures = []
        for index, path in enumerate(["/detect"] * 4 + ["/detect?score=1"]):
            futures.append(pool.submit(client.send_request, "POST", path, encode_image((200 + index, 100))))
            wait_until(lambda: client.get_json("/health")["queue"] == len(futures))
        with client.connect() as connection:
            connection.request("POST", "/detect", IMAGE)
            response = connection.getresponse()
            assert (response.status, response.headers["Retry-After"]) == (503, "1")
        release_event.set()
        statuses, results = zip(*(future.result() for future in futures), strict=True)
        assert statuses == (200, 200, 500, 200, 200)
        assert [result.get("width") for result in results] == [200, 201, None, 203, 204]
        assert [len(result.get("detections", [])) for result in results] == [1, 1, 0, 1, 0]
        assert client.send_request("POST", "/detect", IMAGE)[0] == 200


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "localhost:8000", "Origin": "http://localhost:9000"}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Host": "other.example", "Origin": "http://other.example"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
    ],
)
def test_write_needs_loopback_host_and_same_origin(client, headers, expected_status):
    assert client.send_request("POST", "/detect", IMAGE, headers)[0] == expected_status


@pytest.mark.parametrize("path", ["/", "/health", "/info"])
def test_read_needs_loopback_host(client, path):
    assert client.send_request("GET", path, headers={"Host": "other.example"})[0] == 403
