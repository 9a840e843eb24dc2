"""Expanding the sources of a command or a detector into images and video frames."""

import mimetypes
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mmfruit.errors import InputError
from mmfruit.media.image_io import DRAWN_SUFFIX, IMAGE_SUFFIXES, ImageSource, get_decoder_count, is_image, read_header
from mmfruit.media.memory_file import MemoryFile
from mmfruit.media.video_io import read_frames
from mmfruit.structures.detections import Detections
from mmfruit.utils.file_listing import list_files
from mmfruit.utils.logging import logger

type Source = ImageSource

# A file with any other suffix is a video too if FFmpeg decodes it.
_VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm", ".wmv", ".asf", ".flv", ".ogv", ".mxf", ".dav"}
    | {".mpg", ".mpeg", ".m1v", ".m2v", ".vob", ".ts", ".mts", ".m2ts"}
    | {".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg", ".y4m"}
)
# Camera and scientific image formats that `mimetypes` may not know.
_OTHER_IMAGE_SUFFIXES = frozenset(
    {".dng", ".raw", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".pef", ".srw"}
    | {".jxl", ".j2k", ".mpo", ".exr", ".tga", ".psd"}
)
# A file without a NUL byte among its first this many is text.
_TEXT_PROBE_BYTES = 8192
# The note about skipped files names this many, or one of each suffix if that is more.
_MAX_NAMED_FILES = 10


class InputItem(NamedTuple):
    """One image or video frame to process.

    Attributes:
        content: The image, or the error that reading its source raised.
        path: The file that it comes from, if any.
        frame: Its frame number from 0, if it comes from a video.
        is_lazy: Whether it comes from an iterator, such as a camera's, whose next item may not exist yet.
    """

    content: Source | InputError
    path: Path | None = None
    frame: int | None = None
    is_lazy: bool = False

    def attach_source(self, detections: Detections) -> Detections:
        """Return `detections` with this item's `path` and `frame`."""
        return replace(detections, path=self.path, frame=self.frame)


def is_video(path: Path) -> bool:
    """Return whether `path` is read as a video: by its suffix if that is a known one, or else by its content."""
    suffix = path.suffix.lower()
    if suffix in _VIDEO_SUFFIXES:
        return True
    if suffix in IMAGE_SUFFIXES or not path.is_file():
        return False
    with suppress(InputError):
        read_header(path)
        return False
    try:
        with path.open("rb") as file:
            # FFmpeg would render a text file, such as a YOLO label, as a video.
            is_binary = b"\0" in file.read(_TEXT_PROBE_BYTES)
        return is_binary and next(read_frames(path), None) is not None
    except OSError, InputError:
        return False


def is_small_input(sources: Iterable[Source]) -> bool:
    """Return whether `sources` is known to hold fewer images than there are decoder threads."""
    if not isinstance(sources, Sequence) or len(sources) >= get_decoder_count():
        return False
    paths = [Path(source) for source in sources if isinstance(source, str | os.PathLike)]
    return not any(is_video(path) or path.is_dir() for path in paths)


def iter_input_items(sources: Iterable[Source]) -> Iterator[InputItem]:
    """Yield an item for each of `sources`; for a directory, one per image; and for a video, one per frame."""
    is_lazy = not isinstance(sources, Collection)
    for source in sources:
        for item in _iter_source_items(source):
            yield item._replace(is_lazy=is_lazy)


def _iter_source_items(source: Source) -> Iterator[InputItem]:
    if isinstance(source, bytearray | memoryview):
        # A copy, since a receiver may reuse its buffer before the item is decoded.
        yield InputItem(bytes(source))
    elif not isinstance(source, str | os.PathLike):
        yield InputItem(source)
    elif (path := Path(source)).is_dir():
        image_paths, errors = find_images([path])
        yield from map(InputItem, errors)
        yield from (InputItem(image_path, image_path) for image_path in image_paths)
    else:
        yield from _iter_file_items(path)


def _iter_file_items(path: Path) -> Iterator[InputItem]:
    try:
        if is_video(path):
            yield from (InputItem(frame.image, path, frame.number) for frame in read_frames(path))
        else:
            yield InputItem(buffer_pipe(path), path)
    except InputError as error:
        yield InputItem(error)


def is_live_source(source: str) -> bool:
    """Return whether `source` names a camera or a network stream, and no file or directory."""
    if Path(source).is_file() or Path(source).is_dir():
        return False
    # Imported here, so that images do not load FFmpeg.
    from mmfruit.media.live_video import is_live

    return is_live(source)


def iter_live_items(source: str) -> Iterator[InputItem]:
    """Yield an item for each frame of one connection to `source`, or one error if it sends no frame."""
    from mmfruit.media.live_video import read_live_images, redact_url

    has_frames = False
    try:
        with closing(read_live_images(source)) as images:
            for image, _ in images:
                has_frames = True
                yield InputItem(image)
        if not has_frames:
            raise InputError(redact_url(source), "cannot be opened, or sent no frames")
    except InputError as error:
        yield InputItem(error)


def buffer_pipe(source: Source) -> Source:
    """Return `source`, or its content if it is the path of a pipe, which tiling could not read again."""
    if isinstance(source, str | os.PathLike) and Path(source).is_fifo():
        return MemoryFile(Path(source).read_bytes(), os.fspath(source))
    return source


def find_images(sources: Iterable[Path]) -> tuple[list[Path], list[InputError]]:
    """List the files to process.

    Args:
        sources: Files, which are kept as they are, and directories, which are searched recursively for images.

    Returns:
        The paths, sorted within each directory, and an error for each source that is missing or has no images.
    """
    paths = []
    errors = []
    for source in sources:
        if not source.exists():
            errors.append(InputError(source, "no such file or directory"))
        elif not source.is_dir():
            paths.append(source)
        elif image_paths := _list_images(source):
            paths += image_paths
        else:
            errors.append(InputError(source, "contains no images"))
    return paths, errors


def _list_images(directory: Path) -> list[Path]:
    """Return the images below `directory`, and log the other files that a user might expect to be processed."""
    paths = list_files(directory)
    skipped_names = [path.relative_to(directory).as_posix() for path in paths if _is_skipped_media(path)]
    if skipped_names:
        logger.warning(
            "%s: skipped %d %s; pass videos by name, and convert other image formats: %s",
            directory,
            len(skipped_names),
            "file" if len(skipped_names) == 1 else "files",
            ", ".join(_abbreviate_names(skipped_names)),
        )
    return [path for path in paths if is_image(path)]


def _is_skipped_media(path: Path) -> bool:
    if is_image(path) or path.name.endswith(DRAWN_SUFFIX):
        return False
    suffix = path.suffix.lower()
    if suffix in _VIDEO_SUFFIXES or suffix in _OTHER_IMAGE_SUFFIXES:
        return True
    media_type, _ = mimetypes.guess_file_type(path, strict=False)
    return media_type is not None and media_type.startswith(("image/", "video/"))


def _abbreviate_names(names: Sequence[str]) -> list[str]:
    """Return the first name with each suffix, further names up to `_MAX_NAMED_FILES`, and a count of the rest."""
    first_names = {Path(name).suffix.lower(): name for name in reversed(names)}.values()
    ordered_names = list(dict.fromkeys([*sorted(first_names), *names]))
    listed_names = ordered_names[: max(_MAX_NAMED_FILES, len(first_names))]
    num_unlisted = len(names) - len(listed_names)
    return [*listed_names, f"and {num_unlisted} more"] if num_unlisted else listed_names
