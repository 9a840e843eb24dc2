import numpy as np
import pytest

from mmfruit.explain.windows import detect_with_windows
from mmfruit.runtime import tiled_detector
from patch_detector import PatchDetector


@pytest.mark.parametrize(
    ("object_size", "tile", "expected_tiling"),
    [(200, None, False), (20, None, True), (20, False, False), (200, 300, True)],
)
def test_windows_are_those_that_gave_detections(object_size, tile, expected_tiling, monkeypatch):
    merged_windows = [[[0, 0, 800, 600]]]
    merge_window_detections = tiled_detector.merge_window_detections

    def record_tiles(window_detections, windows, *args):
        merged_windows.append(windows[1:].tolist())
        return merge_window_detections(window_detections, windows, *args)

    monkeypatch.setattr(tiled_detector, "merge_window_detections", record_tiles)
    image = np.zeros((600, 800, 3), np.uint8)
    image[:object_size, :object_size] = 1
    detections, windows = detect_with_windows(PatchDetector(), image, 0.5, tile)
    assert (len(windows) > 1) == expected_tiling
    assert windows.tolist() == merged_windows[-1]
    assert len(detections) == (tile is not False)
