"""Recognizing the format of each XML file."""

from mmfruit.data.formats.base import RawAnnotations
from mmfruit.data.formats.cvat import read_cvat
from mmfruit.data.formats.image_matcher import ImageMatcher
from mmfruit.data.formats.text_io import (
    MAX_DOCUMENT_BYTES,
    MAX_TEXT_BYTES,
    parse_xml,
    read_text,
    translate_structure_errors,
)
from mmfruit.data.formats.voc import read_voc
from mmfruit.errors import InputError


def read_xml_files(matcher: ImageMatcher, annotations: RawAnnotations) -> None:
    """Add the content of every XML file in `matcher.index` to `annotations`."""
    for file in matcher.index.get_files(".xml"):
        with annotations.collect_errors():
            is_sidecar = matcher.index.has_image(file.stem)
            root = parse_xml(read_text(file, MAX_TEXT_BYTES if is_sidecar else MAX_DOCUMENT_BYTES), file)
            if root.tag == "annotation":
                read_voc(root, file, matcher, annotations)
            elif root.tag == "annotations" and any(child.tag in {"image", "track"} for child in root):
                with translate_structure_errors("CVAT", file):
                    read_cvat(root, file, matcher, annotations)
            elif is_sidecar:
                raise InputError(file, f"expected Pascal VOC's <annotation> as the root element, got <{root.tag}>")
            else:
                annotations.add_note(file, "is XML in no supported annotation format; not read")
