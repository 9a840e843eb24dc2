"""Class colors."""

from collections.abc import Sequence
from itertools import cycle

from mmfruit.counting.class_roles import compile_words, infer_defect_classes, split_words

_RED = "#ff6060"
_ORANGE = "#ffa030"
_GREEN = "#a8ff60"
_MAGENTA = "#ff80ff"
# Light enough for black text, and visible against both leaves and fruit. Those that suggest no maturity come first.
CLASS_COLORS = ("#ffea00", "#ffffff", "#80a8ff", _MAGENTA, _ORANGE, "#c8a0ff", "#ffc8c8", _GREEN, _RED)
# The color of each maturity stage, with the names of that stage. The first match wins: `half ripe` is not ripe.
_MATURITY_PATTERNS = {
    _ORANGE: compile_words(r"half\w* semi\w* partial\w* turning breaker orange", "半 转色"),
    _GREEN: compile_words(r"un unripe\w* underripe immature not non raw young green", "未 不 青 绿"),
    _RED: compile_words("ripe ripened mature matured full red", "熟 红"),
}


def select_class_colors(classes: Sequence[str]) -> list[str]:
    """Choose colors that agree with the class names: red for ripe, green for unripe, and magenta for a defect.

    Args:
        classes: The class names.

    Returns:
        A "#rrggbb" color for each class. They are distinct for up to as many classes as `CLASS_COLORS` has.
    """
    defects = infer_defect_classes(classes)
    colors_by_class: dict[str, str] = {}
    for name in classes:
        words = split_words(name)
        maturity_color = next((color for color, pattern in _MATURITY_PATTERNS.items() if pattern.search(words)), None)
        color = _MAGENTA if name in defects else maturity_color
        if color and color not in colors_by_class.values():
            colors_by_class[name] = color
    unused_colors = cycle(color for color in CLASS_COLORS if color not in colors_by_class.values())
    return [colors_by_class.get(name) or next(unused_colors) for name in classes]
