from pathlib import Path

import pytest
from PIL import Image

from helpers import make_detections, write_image
from mmfruit.visualization.boxes import draw_detections, get_annotated_image_names, is_annotated_image


def test_annotated_image_names_do_not_collide():
    names = get_annotated_image_names([Path("in/x/a.jpg"), Path("in/y/a.jpg"), Path("in/x/../y/a.png")]).values()
    assert [name.as_posix() for name in names] == ["x/a.jpg.drawn.jpg", "y/a.jpg.drawn.jpg", "y/a.png.drawn.jpg"]


@pytest.mark.parametrize("image_size", [(96, 64), (20, 1700)])
def test_is_annotated_image_accepts_own_output_until_it_is_edited(image_size):
    output_path = Path("a.drawn.jpg")
    draw_detections(write_image(Path("a.png"), image_size), make_detections([("ripe", 0.9, 1, 1, 9, 9)]), output_path)
    assert is_annotated_image(output_path)
    # As release 0.6.0 encoded it.
    Image.open(output_path).save(output_path, quality=90)
    assert is_annotated_image(output_path)
    Image.open(output_path).rotate(180).save(output_path)
    assert not is_annotated_image(output_path)
    assert not is_annotated_image(Path("a.png"))
