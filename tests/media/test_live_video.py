import pytest

from mmfruit.media.live_video import redact_url


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("/dev/video0", "/dev/video0"),
        ("rtsp://admin:se@cret@camera:554/stream", "rtsp://camera:554"),
        ("rtsp://camera/user=admin_password=secret", "rtsp://camera"),
        ("http://camera?token=secret", "http://camera"),
        ("http://camera/video?password=se@cret", "http://..."),
        ("rtsp://admin:se/cret@camera/stream", "rtsp://..."),
    ],
)
def test_redact_url_keeps_no_part_that_can_hold_password(source, expected):
    assert redact_url(source) == expected
