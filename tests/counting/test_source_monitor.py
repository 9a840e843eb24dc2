import numpy as np
import pytest

from mmfruit.counting.source_monitor import SourceMonitor
from mmfruit.media.video_io import Frame
from mmfruit.utils.logging import logger


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(logger, "warning", lambda message, *values: messages.append(message % values))
    return messages


def make_noise(seed, max_value=255):
    return np.random.default_rng(seed).integers(0, max_value, (32, 32, 3), np.uint8)


@pytest.mark.parametrize(("fault", "start_seconds"), [("black", 5), ("frozen", 6)])
def test_source_monitor_reports_fault_and_recovery_once(warnings, fault, start_seconds):
    monitor = SourceMonitor("camera")
    for number in range(20):
        faulty_image = make_noise(number, max_value=10) if fault == "black" else make_noise(5)
        monitor.check_frame(Frame(faulty_image if 5 <= number < 15 else make_noise(number), number, seconds=number))
    assert warnings == [
        f"camera: the image has been {fault} since {start_seconds}.0 s",
        f"camera: the image is no longer {fault} at 15.0 s",
    ]


def test_source_monitor_limits_rate_of_drop_warnings(warnings):
    monitor = SourceMonitor("camera")
    for number in range(0, 150, 2):
        monitor.check_frame(Frame(make_noise(number), number, seconds=number / 10))
    assert len(warnings) == 2
    assert "at 0.2 s (1 so far)" in warnings[0]
