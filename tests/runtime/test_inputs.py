import json
from pathlib import Path

import av
import numpy as np
import pytest

from helpers import write_image


def write_video(path, container_format, codec, num_frames=3):
    with av.open(str(path), "w", container_format) as container:
        stream = container.add_stream(codec, 25, width=64, height=48)
        # Noise, since FFmpeg cannot identify a transport stream of only a few packets.
        for image in np.random.default_rng(0).integers(0, 256, (num_frames, 48, 64, 3), np.uint8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "bgr24")))
        container.mux(stream.encode())


@pytest.mark.parametrize(
    ("name", "container_format", "codec"),
    [
        ("belt.ts", "mpegts", "h264"),
        ("belt.FLV", "flv", "flv"),
        ("belt.h264", "h264", "h264"),
        ("belt.nut", "nut", "mpeg4"),
        ("recording", "mp4", "mpeg4"),
    ],
)
def test_predict_reads_video_with_any_suffix(run_cli, name, container_format, codec):
    write_video(name, container_format, codec)
    status, stdout, _ = run_cli("predict", "strawberry", name)
    assert status == 0
    assert [json.loads(line)["frame"] for line in stdout.splitlines()] == [0, 1, 2]


def test_predict_reads_neither_text_nor_unlisted_image_format_as_video(run_cli):
    Path("labels.txt").write_text("0 0.5 0.5 0.1 0.1\n" * 500)
    Path("random.bin").write_bytes(bytes(100))
    write_image(Path("a.gif"))
    status, stdout, messages = run_cli("predict", "strawberry", "labels.txt", "random.bin", "a.gif", "--draw", "drawn")
    assert status == 1
    assert "frame" not in json.loads(stdout)
    assert "labels.txt" in messages[0]
    assert "random.bin" in messages[1]


def test_predict_names_skipped_media_in_one_line(run_cli):
    write_image(Path("images/a.jpg"))
    skipped_names = [*(f"{index:02}.DNG" for index in range(70)), "scan.gif", "z.mp4"]
    for name in [*skipped_names, "a.xml", "a.txt", "a.jpg.drawn.jpg"]:
        Path("images", name).touch()
    status, stdout, (note, _) = run_cli("predict", "strawberry", "images")
    assert (status, len(stdout.splitlines())) == (0, 1)
    assert all(text in note for text in ("72 files", "00.DNG", "scan.gif", "z.mp4", "62 more"))
