"""Writing records as a LabelMe, COCO, VOC or YOLO dataset."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

from PIL import Image

from mmfruit.data.formats.coco import write_coco
from mmfruit.data.formats.file_index import PathParts, get_directory_key, normalize_name
from mmfruit.data.formats.labelme import write_labelme
from mmfruit.data.formats.voc import write_voc
from mmfruit.data.formats.yolo import write_yolo
from mmfruit.errors import InputError
from mmfruit.media.image_io import is_image, read_image
from mmfruit.structures.annotations import ImageRecord
from mmfruit.utils.atomic_write import get_temporary_path, translate_disk_full_error, write_text
from mmfruit.utils.progress import create_progress_bar

_WRITERS: dict[str, Callable[[Sequence[ImageRecord], Sequence[str], Path], None]] = {
    "labelme": write_labelme,
    "coco": write_coco,
    "voc": write_voc,
    "yolo": write_yolo,
}
# The top-level entries of a written dataset, in any format. `--overwrite` replaces these and keeps all others.
_DATASET_ENTRY_NAMES = {"images", "labels", "annotations", "data.yaml", "JPEGImages", "Annotations", "ImageSets"}


def validate_new_directory(output_directory: Path, sources: Sequence[Path], overwrite: bool = False) -> None:
    """Raise `InputError` unless a dataset may be written to `output_directory`.

    An earlier output needs `overwrite` too, because its annotations may have been corrected since.

    Args:
        output_directory: The directory to write.
        sources: The input files and directories, which are never replaced.
        overwrite: Allow a directory that is not empty.
    """
    if output_directory.is_file():
        raise InputError(output_directory, "already exists as a file, expected a new directory")
    has_entries = output_directory.is_dir() and any(output_directory.iterdir())
    if has_entries and not overwrite:
        raise InputError(output_directory, "already exists; choose a new directory, or pass --overwrite")
    real_output_directory = output_directory.resolve()
    for source in sources:
        real_source = source.resolve()
        if real_output_directory.is_relative_to(real_source):
            raise InputError(output_directory, f"lies inside {source}, which would then hold every image twice")
        if has_entries and real_source.is_relative_to(real_output_directory):
            raise InputError(output_directory, f"contains the input {source}; choose another directory")


def write_dataset(
    records: Sequence[ImageRecord],
    classes: Sequence[str],
    output_directory: Path,
    annotation_format: str,
    readme: str | None = None,
    overwrite: bool = False,
    subdirectories: Sequence[Path] | None = None,
) -> None:
    """Copy the images unchanged and write their annotations. Nothing appears until every file is written.

    Args:
        records: The images, with their boxes and splits.
        classes: The class names, in the order of their ids.
        output_directory: The dataset's directory.
        annotation_format: `labelme`, `coco`, `voc` or `yolo`.
        readme: The text of a README.md to add.
        overwrite: Replace a dataset that is already in `output_directory`.
        subdirectories: For each record, a relative directory such as its plot's. By default there are none.
    """
    validate_new_directory(output_directory, [record.path for record in records] if overwrite else [], overwrite)
    output_directory = output_directory.resolve()
    temporary_directory = get_temporary_path(output_directory)
    try:
        with translate_disk_full_error(output_directory):
            relative_paths = _assign_unique_paths(records, subdirectories or [Path()] * len(records))
            copied_records = _copy_images(records, relative_paths, temporary_directory, annotation_format)
            _WRITERS[annotation_format](copied_records, classes, temporary_directory)
        if readme:
            write_text(temporary_directory / "README.md", readme)
        if output_directory.exists():
            _replace_entries(temporary_directory, output_directory)
        else:
            temporary_directory.rename(output_directory)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def _replace_entries(temporary_directory: Path, output_directory: Path) -> None:
    """Move the entries of `temporary_directory` into `output_directory`, and the previous dataset's the other way."""
    new_entries = list(temporary_directory.iterdir())
    replaced_names = _DATASET_ENTRY_NAMES | {entry.name for entry in new_entries}
    for entry in list(output_directory.iterdir()):
        if entry.name in replaced_names:
            entry.move(temporary_directory / f"previous-{entry.name}")
    for entry in new_entries:
        entry.move_into(output_directory)


def _copy_images(
    records: Sequence[ImageRecord], relative_paths: Sequence[Path], output_directory: Path, annotation_format: str
) -> list[ImageRecord]:
    """Return `records` with the paths of the copies."""
    copied_records = []
    progress_bar = create_progress_bar(records, desc="write", unit="image")
    for record, relative_path in zip(progress_bar, relative_paths, strict=True):
        image_directory = Path("JPEGImages") if annotation_format == "voc" else Path("images", record.split or "")
        copy_path = output_directory / image_directory / relative_path
        copy_path.parent.mkdir(parents=True, exist_ok=True)
        if is_image(record.path):
            shutil.copyfile(record.path, copy_path)
        else:
            Image.fromarray(read_image(record.path).image[..., ::-1]).save(copy_path)
        copied_records.append(replace(record, path=copy_path))
    return copied_records


def _assign_unique_paths(records: Sequence[ImageRecord], subdirectories: Sequence[Path]) -> list[Path]:
    """Return a relative path for each record, with stems that are distinct in what is read as one directory.

    A stem in use is prefixed with the name of its source directory, then numbered.
    """
    used_stems_by_key: dict[PathParts, set[str]] = {}
    # Resuming each sequence keeps the time linear in the number of images with one name.
    numbered_stems: dict[str, Iterator[str]] = {}
    relative_paths = []
    for record, subdirectory in zip(records, subdirectories, strict=True):
        directory_names = [_escape_name(name) for name in subdirectory.parts]
        directory_key = get_directory_key(tuple(map(normalize_name, directory_names)))
        # An image named "classes" would have YOLO's class list as its label file.
        used_stems = used_stems_by_key.setdefault(directory_key, {"classes"})
        stem = _escape_name(record.path.stem)
        prefixed_stem = f"{_escape_name(record.path.absolute().parent.name)}-{stem}"
        if prefixed_stem not in numbered_stems:
            numbered_stems[prefixed_stem] = _iter_numbered_stems(prefixed_stem)
        candidates = chain([stem, prefixed_stem], numbered_stems[prefixed_stem])
        unique_stem = next(candidate for candidate in candidates if normalize_name(candidate) not in used_stems)
        used_stems.add(normalize_name(unique_stem))
        # A dataset's reader would skip any other suffix, so such an image is converted.
        suffix = record.path.suffix if is_image(record.path) else ".png"
        relative_paths.append(Path(*directory_names, unique_stem + suffix))
    return relative_paths


def _iter_numbered_stems(stem: str) -> Iterator[str]:
    return (f"{stem}-{number}" for number in count(2))


def _escape_name(name: str) -> str:
    """Escape a leading dot, which hides a file, and undecodable bytes, which no annotation file can store."""
    escaped_name = name.encode(errors="backslashreplace").decode().replace("\\", "_").strip()
    return f"_{escaped_name[1:]}" if escaped_name.startswith(".") else escaped_name
