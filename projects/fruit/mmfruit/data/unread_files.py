"""Files that look like images, videos or annotations, but have a suffix that no reader takes."""

import mimetypes

from mmfruit.data.formats.base import RawAnnotations
from mmfruit.data.formats.file_index import FileIndex
from mmfruit.media.image_io import IMAGE_SUFFIXES

# How a note describes a video file.
VIDEO_DESCRIPTION = "a video"
_READ_SUFFIXES = IMAGE_SUFFIXES | {".txt", ".xml", ".json", ".yaml", ".yml"}
# Those that `mimetypes` does not know on every system.
_IMAGE_SUFFIXES = {".arw", ".cr2", ".cr3", ".dng", ".exr", ".jxl", ".mpo", ".nef", ".orf", ".raf", ".raw", ".rw2"}
_VIDEO_SUFFIXES = {".flv", ".h264", ".h265", ".m2ts", ".mts", ".ts"}
_ANNOTATION_SUFFIXES = {".csv", ".tsv", ".xls", ".xlsx", ".jsonl", ".ndjson", ".geojson", ".manifest", ".tfrecord"}


def note_unread_files(index: FileIndex, annotations: RawAnnotations) -> None:
    """Add a note to `annotations` for each such file in `index`."""
    for suffix in sorted(index.suffixes - _READ_SUFFIXES):
        if description := _describe_suffix(suffix):
            for file in index.get_files(suffix):
                annotations.add_note(file, f"looks like {description}, but {suffix} files are not read in a dataset")


def _describe_suffix(suffix: str) -> str | None:
    media_type = mimetypes.guess_file_type(f"file{suffix}")[0] or ""
    if suffix in _VIDEO_SUFFIXES or media_type.startswith("video/"):
        return VIDEO_DESCRIPTION
    if suffix in _IMAGE_SUFFIXES or media_type.startswith("image/"):
        return "an image"
    return "annotations" if suffix in _ANNOTATION_SUFFIXES else None
