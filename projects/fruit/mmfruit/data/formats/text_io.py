"""Annotation files as text, JSON and XML."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

from charset_normalizer import from_bytes
from charset_normalizer.utils import any_specified_encoding
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import fromstring

from mmfruit.errors import InputError

# One JSON or XML file can annotate a whole dataset.
MAX_DOCUMENT_BYTES = 2_000_000_000
# Any other file annotates one image, or lists names.
MAX_TEXT_BYTES = 50_000_000
# Accented Latin letters (maçã) and Cyrillic words in a Windows code page are valid GB2312 too, as rare characters.
_ALPHABETIC_CODE_PAGE_PATTERN = re.compile(rb"[a-z][\xe0-\xff]{2}|[\xe0-\xff]{7}")


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Return the text of a file of at most `max_bytes`."""
    return decode_file(path, max_bytes)[0]


def decode_file(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> tuple[str, str]:
    """Return the text of a file of at most `max_bytes`, and its encoding: UTF-8, UTF-16, a declared one, or GB2312."""
    try:
        if (byte_count := path.stat().st_size) > max_bytes:
            message = f"is {byte_count / 1e6:,.0f} MB; the limit for such a file is {max_bytes / 1e6:,.0f} MB"
            raise InputError(path, message)
        content = path.read_bytes()
    except OSError as error:
        raise InputError(path, str(error.strerror)) from None
    if content.isascii():  # Nearly every file, and the same in every candidate encoding.
        return content.decode(), "ascii"
    encodings = ["utf_8", "utf_16", any_specified_encoding(content) or "utf_8", "gb2312"]
    # Class names are too short for the library's statistics, so the first encoding that is valid wins.
    matches = from_bytes(content, cp_isolation=encodings, threshold=inf)
    match = min(matches, key=lambda match: encodings.index(match.encoding), default=None)
    if match is None or (match.encoding == "gb2312" and _ALPHABETIC_CODE_PAGE_PATTERN.search(content)):
        raise InputError(path, "expected text in UTF-8, UTF-16 or GB2312; save it as UTF-8")
    return str(match), match.encoding


def parse_json(text: str, file: Path) -> Any:
    """Parse `text`, the content of `file`, without the masks and polygons of COCO entries that have a box."""
    try:
        return json.loads(text, object_hook=_clear_segmentation)
    except (ValueError, RecursionError) as error:
        raise InputError(file, f"not valid JSON, or truncated: {error}") from None


def _clear_segmentation(entry: dict[str, Any]) -> dict[str, Any]:
    # Segmentations are most of a large file. The empty container still tells a mask (dict) from polygons (list).
    if entry.get("bbox") and isinstance(entry.get("segmentation"), list | dict):
        entry["segmentation"].clear()
    return entry


def parse_xml(text: str, file: Path) -> Element:
    """Parse `text`, the content of `file`, into elements whose tags are lowercase and have no namespace."""
    try:
        root = fromstring(text.strip())
    except ParseError as error:
        raise InputError(file, f"not valid XML, or truncated: {error}") from None
    except DefusedXmlException:
        raise InputError(file, "defines XML entities, which an annotation file never needs") from None
    # A namespace or uppercase tags would hide every object, and the image would be read as background.
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


@contextmanager
def translate_structure_errors(format_name: str, file: Path) -> Iterator[None]:
    """Raise `InputError` for `file` when the block fails on a document that is not structured as `format_name`."""
    try:
        yield
    except KeyError as error:
        raise InputError(file, f"an entry lacks {format_name}'s {error} field") from None
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        raise InputError(file, f"not structured as {format_name}: {error}") from None
