"""One spelling for each class."""

import re
from collections import defaultdict
from pathlib import Path

from mmfruit.data.formats.base import RawAnnotations, normalize_class_name

# LabelMe's label for a region in which no detection counts. Converters keep it in other formats.
_IGNORE_LABEL = "__ignore__"


def resolve_class_names(annotations: RawAnnotations, root: Path) -> tuple[str, ...]:
    """Merge class names that look identical, and add a note for those that nearly do.

    Args:
        annotations: The annotations, whose boxes are relabeled in place.
        root: The dataset's directory, which the notes refer to.

    Returns:
        The declared class names in their order, then the other used ones sorted.
    """
    used_names = sorted({box.label for image in annotations.images for box in image.boxes})
    normalized_names = {name: normalize_class_name(name) for name in (*annotations.classes, *used_names)}
    if any(name != normalized_name for name, normalized_name in normalized_names.items()):
        for image in annotations.images:
            image.boxes = [box._replace(label=normalized_names[box.label]) for box in image.boxes]
    _note_similar_names(normalized_names, annotations, root)
    classes = tuple(name for name in dict.fromkeys(normalized_names.values()) if name not in {"", _IGNORE_LABEL})
    if _IGNORE_LABEL in normalized_names.values():
        _expand_ignore_regions(annotations)
    return classes


def _note_similar_names(normalized_names: dict[str, str], annotations: RawAnnotations, root: Path) -> None:
    spellings_by_key = defaultdict(list)
    for name, normalized_name in normalized_names.items():
        spellings_by_key[re.sub(r"[ _-]", "", normalized_name.casefold())].append(name)
    for spellings in spellings_by_key.values():
        if len(spellings) > 1:
            is_merged = len({normalized_names[name] for name in spellings}) == 1
            name_list = " and ".join(map(repr, spellings))
            result = "one class" if is_merged else "separate classes"
            annotations.add_note(root, f"the names {name_list} differ only in case or spaces; read as {result}")


def _expand_ignore_regions(annotations: RawAnnotations) -> None:
    """Replace each ignore region with a crowd box of every class in use, since boxes are matched class by class."""
    labels = sorted({box.label for image in annotations.images for box in image.boxes} - {_IGNORE_LABEL})
    for image in annotations.images:
        regions = [box for box in image.boxes if box.label == _IGNORE_LABEL]
        image.boxes = [box for box in image.boxes if box.label != _IGNORE_LABEL]
        image.boxes += [box._replace(label=label, ignored=True, crowd=True) for box in regions for label in labels]
