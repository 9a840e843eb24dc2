from io import BytesIO
from pathlib import Path

import cv2
import numpy as np
import pytest

from mmfruit.errors import InputError
from mmfruit.media.live_video import read_live_images
from mmfruit.media.video_io import read_frames
from mmfruit.media.video_writer import open_video_writer
from video_files import encode_video, serve_http

IMAGES = np.random.default_rng(0).integers(0, 255, (40, 48, 64, 3), np.uint8)
FRAGMENTED = {"movflags": "frag_keyframe+empty_moov"}
FORMATS = {
    "a.mp4": {"container_options": {"movflags": "faststart"}},
    "fragmented.mp4": {"container_options": FRAGMENTED},
    "a.mkv": {},
    "a.avi": {"codec": "mpeg4"},
    "a.flv": {},
    "a.ts": {},
}


@pytest.mark.parametrize("name", [*FORMATS, "a.h264"])
def test_read_frames_gives_every_frame_with_its_time(name):
    frames = list(read_frames(encode_video(Path(name), IMAGES, fps=10, **FORMATS.get(name, {}))))
    assert [frame.number for frame in frames] == list(range(40))
    assert [frame.seconds for frame in frames] == pytest.approx(np.arange(40) / 10)


@pytest.mark.parametrize("name", FORMATS)
def test_read_frames_accepts_variable_frame_rate(name):
    timestamps = [*range(20), *range(20, 120, 5)]
    frames = list(read_frames(encode_video(Path(name), IMAGES, timestamps=timestamps, **FORMATS[name])))
    assert [frame.seconds for frame in frames] == pytest.approx(np.array(timestamps) / 25)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.flv"])
def test_read_frames_accepts_audio_longer_than_video(name):
    assert len(list(read_frames(encode_video(Path(name), IMAGES, audio_seconds=4)))) == 40


def test_read_frames_accepts_video_trimmed_by_edit_list():
    path = encode_video(Path("a.mp4"), IMAGES[:12], timestamps=range(-7, 5))
    assert len(list(read_frames(path))) == 5


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("kept_fraction", [0.4, 0.93])
def test_read_frames_reports_truncation_after_last_frame(name, kept_fraction):
    path = encode_video(Path(name), IMAGES, **FORMATS[name])
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    frames = []
    with pytest.raises(InputError, match=f"{name}: is truncated"):
        frames.extend(read_frames(path))
    assert 5 < len(frames) < 40


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_read_frames_applies_rotation_metadata(degrees):
    unrotated, *_ = read_frames(encode_video(Path("a.mp4"), IMAGES[:2]))
    rotated, *_ = read_frames(encode_video(Path("b.mp4"), IMAGES[:2], rotation=degrees))
    assert np.array_equal(rotated.image, np.rot90(unrotated.image, degrees // 90))
    assert rotated.image.shape == cv2.VideoCapture("b.mp4").read()[1].shape


@pytest.mark.parametrize("name", ["a.mp4", "a.m3u8"])
@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile other.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nother.ts\n#EXT-X-ENDLIST\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{url}.ts\n#EXT-X-ENDLIST\n",
    ],
)
def test_read_frames_opens_nothing_that_playlist_names(name, playlist):
    content = encode_video(Path("other.ts"), IMAGES[:3]).read_bytes()
    with serve_http(({}, [content])) as (url, remaining_responses), pytest.raises(InputError, match="not a video"):
        Path(name).write_text(playlist.format(url=url.partition("?")[0]))
        next(read_frames(Path(name)))
    assert len(remaining_responses) == 1


@pytest.mark.parametrize("content", [b"", b"text", bytes(5000)], ids=["empty", "text", "zeros"])
@pytest.mark.parametrize("name", ["a.mp4", "a.ts", "a.h264"])
def test_read_frames_rejects_file_without_video(name, content):
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match="not a video"):
        next(read_frames(Path(name)))


@pytest.mark.parametrize("name", FORMATS)
def test_read_frames_gives_frames_or_input_error_for_mutated_file(name):
    rng = np.random.default_rng(0)
    path = encode_video(Path(name), IMAGES[:4, :16, :16], **FORMATS[name])
    content = np.frombuffer(path.read_bytes(), np.uint8)
    for _ in range(25):
        mutated = content.copy()
        mutated[rng.integers(len(content), size=12)] = rng.integers(256, size=12)
        path.write_bytes(mutated.tobytes())
        try:
            assert all(frame.image.shape[2] == 3 for frame in read_frames(path))
        except InputError as error:
            assert error.source == name


@pytest.mark.parametrize(
    ("container_format", "options"),
    [
        ("mp4", FRAGMENTED),
        ("mp4", {"movflags": "frag_keyframe"}),
        ("mpegts", {}),
        ("flv", {"flvflags": "no_duration_filesize"}),
    ],
)
def test_read_live_images_decodes_stream_with_timestamps(container_format, options):
    content = encode_video(BytesIO(), IMAGES, fps=10, format=container_format, container_options=options).getvalue()
    with serve_http(({}, [content])) as (url, _):
        timestamps = [timestamp for _, timestamp in read_live_images(url)]
    assert timestamps == pytest.approx(np.arange(40) / 10)


@pytest.mark.parametrize(("name", "has_length"), [("a.mp4", True), ("a.mp4", False), ("a.ts", True)])
def test_read_live_images_rejects_recording(name, has_length):
    content = encode_video(Path(name), IMAGES, **FORMATS[name]).read_bytes()
    headers = {"Content-Length": len(content)} if has_length else {}
    with serve_http((headers, [content])) as (url, _), pytest.raises(InputError, match="is a recording") as error:
        next(read_live_images(url))
    assert "secret" not in str(error.value)


def test_read_live_images_opens_camera_by_number(monkeypatch):
    path = encode_video(Path("a.mp4"), IMAGES[:3])
    captures = {2: cv2.VideoCapture(str(path))}
    monkeypatch.setattr(cv2, "VideoCapture", captures.get)
    assert [image.shape for image, _ in read_live_images("2")] == [(48, 64, 3)] * 3
    assert not captures[2].isOpened()


def test_video_writer_keeps_frame_times_and_odd_size():
    times = [5, 5.1, 5.2, 5.5, 5.6]
    with open_video_writer(Path("a.mp4"), (63, 47), "comment") as write_image:
        for seconds in times:
            write_image(IMAGES[0, :47, :63], seconds)
    frames = list(read_frames(Path("a.mp4")))
    assert [frame.seconds + 5 for frame in frames] == pytest.approx(times)
    assert frames[0].image.shape == (47, 63, 3)
