import pytest

from mmfruit.visualization.palette import CLASS_COLORS, select_class_colors

RED, ORANGE, GREEN, MAGENTA, YELLOW = "#ff6060", "#ffa030", "#a8ff60", "#ff80ff", "#ffea00"


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (["ripe", "unripe", "rotten"], [RED, GREEN, MAGENTA]),
        (["b_green", "b_half_ripened", "b_fully_ripened"], [GREEN, ORANGE, RED]),
        (["未成熟", "成熟", "半熟"], [GREEN, RED, ORANGE]),
        (["not ripe", "Ripe"], [GREEN, RED]),
        (["fruit"], [YELLOW]),
    ],
)
def test_select_class_colors_follows_class_names(classes, expected):
    assert select_class_colors(classes) == expected


def test_select_class_colors_uses_every_color_before_repeating():
    colors = select_class_colors([f"ripe {number}" for number in range(20)])
    assert sorted(colors[: len(CLASS_COLORS)]) == sorted(CLASS_COLORS)
