from itertools import combinations

import numpy as np

from mmfruit.visualization.captions import CaptionPainter
from mmfruit.visualization.fonts import load_font


def test_captions_stay_inside_image_and_do_not_overlap():
    painter = CaptionPainter(np.zeros((240, 320, 3), np.uint8), load_font(None, 14))
    corners = np.random.default_rng(0).uniform(-10, [310, 230], (100, 2))
    corners[:4] = 100
    results = [painter.draw_caption([x, y, x + 40, y + 40], "unripe 0.90", "white") for x, y in corners]
    rectangles = list(filter(None, results))
    assert None not in results[:4]
    assert None in results
    assert all(x0 >= 0 and y0 >= 0 and x1 <= 320 and y1 <= 240 for x0, y0, x1, y1 in rectangles)
    for first, second in combinations(rectangles, 2):
        assert (np.minimum(first[2:], second[2:]) <= np.maximum(first[:2], second[:2])).any()


def test_legend_wraps_and_displaces_captions():
    image = np.zeros((200, 100, 3), np.uint8)
    painter = CaptionPainter(image, load_font(None, 14))
    painter.draw_legend([("unripe 1000", "white"), ("ripe 1000", "red")])
    assert image[20, 0].tolist() == [0, 0, 255]
    assert painter.draw_caption([0, 20, 50, 90], "1 ripe", "white")[1] == 90


def test_captions_are_clipped_to_a_smaller_image():
    image = np.zeros((8, 10, 3), np.uint8)
    painter = CaptionPainter(image, load_font(None, 14))
    assert painter.draw_caption([2, 2, 6, 6], "unripe 0.90", "blue")[:2] == (0, 0)
    painter.draw_legend([("unripe 1000", "red"), ("ripe 1000", "white")])
    assert image[0, 0].tolist() == [0, 0, 255]
