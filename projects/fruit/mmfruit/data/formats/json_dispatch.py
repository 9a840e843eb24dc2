"""Recognizing the format of each JSON file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmfruit.data.formats.base import RawAnnotations
from mmfruit.data.formats.coco import read_coco
from mmfruit.data.formats.createml import read_createml
from mmfruit.data.formats.image_matcher import ImageMatcher
from mmfruit.data.formats.label_studio import read_label_studio
from mmfruit.data.formats.labelme import read_labelme
from mmfruit.data.formats.supervisely import read_supervisely, read_supervisely_classes
from mmfruit.data.formats.text_io import MAX_DOCUMENT_BYTES, parse_json, read_text, translate_structure_errors
from mmfruit.data.formats.via import read_via

type Reader = Callable[[Any, Path, ImageMatcher, RawAnnotations], None]

# A file without any of these is no annotation file, so its syntax errors are not the dataset's.
_ANNOTATION_KEYS = (
    '"images"',
    '"categories"',
    '"annotations"',
    '"annotation"',
    '"shapes"',
    '"regions"',
    '"classes"',
    '"classTitle"',
    '"original_width"',
)
_UNKNOWN_FORMAT_NOTE = "is JSON in no supported annotation format; not read"


def read_json_files(matcher: ImageMatcher, annotations: RawAnnotations) -> None:
    """Add the content of every JSON file in `matcher.index` to `annotations`."""
    for file in matcher.index.get_files(".json"):
        with annotations.collect_errors():
            text = read_text(file, MAX_DOCUMENT_BYTES)
            if not matcher.has_namesake(file) and not any(key in text for key in _ANNOTATION_KEYS):
                annotations.add_note(file, _UNKNOWN_FORMAT_NOTE if text.strip() else "is empty")
                continue
            document = parse_json(text, file)
            if detected_format := _detect_format(document):
                format_name, read_document = detected_format
                with translate_structure_errors(format_name, file):
                    read_document(document, file, matcher, annotations)
            elif file.name != "notes.json":  # Label Studio's copy of classes.txt.
                annotations.add_note(file, _UNKNOWN_FORMAT_NOTE)


def _detect_format(document: Any) -> tuple[str, Reader] | None:
    match document:
        case {"shapes": _}:
            return "LabelMe", read_labelme
        case {"images": list(), "categories": _} | {"images": list(), "annotations": _}:
            return "COCO", read_coco
        case {"size": dict(), "objects": list()}:
            return "Supervisely", read_supervisely
        case {"classes": [{"title": _}, *_]}:
            return "Supervisely", read_supervisely_classes
        case [{"data": dict()}, *_] | [{"annotation_id": _}, *_] | {"data": dict(), "annotations": list()}:
            return "Label Studio", read_label_studio
        case [{"annotations": list()}, *_] | [{"annotation": list()}, *_]:
            return "CreateML", read_createml
        case {"_via_img_metadata": _} | [{"regions": _}, *_]:
            return "VIA", read_via
        case dict() if any(isinstance(entry, dict) and "regions" in entry for entry in document.values()):
            return "VIA", read_via
    return None
