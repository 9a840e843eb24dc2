"""YOLO: one text file per image, with the class names in data.yaml or a class list."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

import yaml

from mmfruit.data.formats.base import RawAnnotations, RawImageAnnotation
from mmfruit.data.formats.file_index import PathParts
from mmfruit.data.formats.image_matcher import ImageMatcher
from mmfruit.data.formats.text_io import decode_file
from mmfruit.data.formats.yolo_classes import YoloClassLists, is_class_list
from mmfruit.data.formats.yolo_config import YoloConfig
from mmfruit.data.formats.yolo_rows import (
    YoloRow,
    convert_rows,
    has_key_point_layout,
    has_leading_confidence,
    read_rows,
)
from mmfruit.errors import InputError
from mmfruit.structures.annotations import SPLITS, Box, ImageRecord
from mmfruit.utils.atomic_write import write_text

# YOLO has no flag for an ignored box, so those go into files beside the label file, which other tools skip.
# The values are `Box.ignored` and `Box.crowd`.
_IGNORE_FLAGS_BY_SUFFIX = {".difficult": (True, False), ".crowd": (True, True)}
# The start of a file that holds rows: an optional byte order mark, a class id and a number.
_ROW_PATTERN = re.compile(rb"\W*\d+[ \t,;]+\d*[.,]\d")


def read_yolo(
    matcher: ImageMatcher, configs: Sequence[YoloConfig], image_lists: Collection[Path], annotations: RawAnnotations
) -> None:
    """Read every YOLO label file.

    Args:
        matcher: The dataset's files.
        configs: Its data.yaml and obj.data files.
        image_lists: The text files that list a split's images.
        annotations: Receives the classes, images and issues.
    """
    index = matcher.index
    text_files = [
        file
        for file in index.get_files(".txt")
        if not (is_class_list(file, index) or file in image_lists or "imagesets" in index.get_directories(file))
    ]
    if not any(map(matcher.has_namesake, text_files)):
        for file in filter(_starts_with_row, text_files):
            annotations.add_note(file, "looks like a YOLO label file, but no image has its name; not read")
        return
    class_lists = YoloClassLists(index, configs)
    if not class_lists.names_by_file:
        message = "has YOLO label files, but no data.yaml or classes.txt to name their classes"
        if not annotations.images:
            raise InputError(index.root, message)
        annotations.add_note(index.root, f"{message}; not read")
        return
    for file, names in class_lists.names_by_file.items():
        annotations.classes += filter(None, names)
        # Korean, Big5 or Thai text can be valid GB2312, and a class list cannot declare its encoding.
        if decode_file(file)[1] == "gb2312":
            annotations.add_note(file, f"is read as GB2312, with the names {names}; if they differ, save it as UTF-8")

    files_by_directory: dict[PathParts, list[Path]] = defaultdict(list)
    for file in text_files:
        files_by_directory[index.get_directories(file)].append(file)
    reader = _DirectoryReader(matcher, class_lists, {config.task for config in configs}, annotations)
    annotations_by_file: dict[Path, RawImageAnnotation] = {}
    for directories, files in files_by_directory.items():
        issue_count = len(annotations.issues)
        with annotations.collect_errors():
            annotations_by_file |= reader.read_directory(directories, files)
        # The reader makes two passes over the files.
        annotations.issues[issue_count:] = sorted(annotations.issues[issue_count:], key=lambda issue: issue.file)
    annotations.images += [annotations_by_file[file] for file in text_files if file in annotations_by_file]


class _DirectoryReader:
    """Reads label files a directory at a time, because one file is too little to tell what its columns mean."""

    def __init__(
        self, matcher: ImageMatcher, class_lists: YoloClassLists, tasks: set[str | None], annotations: RawAnnotations
    ) -> None:
        self._matcher = matcher
        self._class_lists = class_lists
        self._has_key_points = "pose" in tasks
        self._has_declared_layout = bool(tasks & {"pose", "segment", "obb"})
        self._annotations = annotations
        self._ignored_box_files = set(matcher.index.get_files(*_IGNORE_FLAGS_BY_SUFFIX))

    def read_directory(self, directories: PathParts, files: Sequence[Path]) -> dict[Path, RawImageAnnotation]:
        contents: dict[Path, tuple[Path, list[YoloRow]]] = {}
        for file in files:
            with self._annotations.collect_errors():
                if image_path := self._matcher.find_sidecar_image(file):
                    contents[file] = image_path, read_rows(file)
                elif "labels" in directories or _starts_with_row(file):
                    self._annotations.add_missing_image(file)
        if not contents:
            return {}
        all_rows = [row for _, rows in contents.values() for row in rows]
        class_names = self._resolve_blank_lines(self._class_lists.select_list(directories), all_rows)
        layout_error = self._find_layout_error(all_rows)
        annotations_by_file = {}
        for file, (image_path, rows) in contents.items():
            with self._annotations.collect_errors():
                if rows and layout_error:
                    raise InputError(file, layout_error)
                boxes = convert_rows(rows, class_names, self._has_key_points, file)
                boxes += self._read_ignored_boxes(file, class_names)
                annotations_by_file[file] = RawImageAnnotation(image_path, file, boxes, is_normalized=True)
        return annotations_by_file

    def _resolve_blank_lines(self, class_list: Path, rows: Sequence[YoloRow]) -> list[str]:
        """A blank line has a class id, as in LabelImg and Darknet, unless a row uses that id."""
        names = self._class_lists.names_by_file[class_list]
        blank_ids = {class_id for class_id, name in enumerate(names) if not name}
        if not blank_ids:
            return names
        if any(row.class_id in blank_ids for row in rows):
            self._annotations.add_note(class_list, "has a blank line whose class id is in use; the line is skipped")
            return [name for name in names if name]
        self._annotations.add_note(class_list, "has a blank line, which counts as an unused class id")
        return names

    def _find_layout_error(self, rows: Sequence[YoloRow]) -> str | None:
        if not self._has_declared_layout and has_key_point_layout(rows):
            return (
                "its rows look like boxes with key points; add `kpt_shape` to data.yaml, "
                "or `task: segment` if they are polygons"
            )
        if has_leading_confidence(rows):
            return "its rows look like `class confidence x y width height`; move the confidence to the last column"
        return None

    def _read_ignored_boxes(self, label_file: Path, class_names: Sequence[str]) -> list[Box]:
        ignored_boxes = []
        for suffix, (ignored, crowd) in _IGNORE_FLAGS_BY_SUFFIX.items():
            if self._ignored_box_files and (file := label_file.with_suffix(suffix)) in self._ignored_box_files:
                boxes = convert_rows(read_rows(file), class_names, self._has_key_points, file)
                ignored_boxes += [box._replace(ignored=ignored, crowd=crowd) for box in boxes]
        return ignored_boxes


def _starts_with_row(file: Path) -> bool:
    """Reads bytes, because the encoding of an unrelated text file is not the dataset's problem."""
    try:
        with file.open("rb") as stream:
            return bool(_ROW_PATTERN.match(stream.read(64)))
    except OSError as error:
        raise InputError(file, str(error.strerror)) from None


def write_yolo(records: Sequence[ImageRecord], classes: Sequence[str], output_directory: Path) -> None:
    """Write the label files of `records`, and a data.yaml that names `classes`, into `output_directory`."""
    flags_by_suffix = {".txt": (False, False)} | _IGNORE_FLAGS_BY_SUFFIX
    label_directories = set()
    for record in records:
        label_directory = output_directory / "labels" / record.path.parent.relative_to(output_directory / "images")
        label_directories.add(label_directory)
        label_directory.mkdir(parents=True, exist_ok=True)
        for suffix, flags in flags_by_suffix.items():
            rows = [_format_row(box, record, classes) for box in record.boxes if (box.ignored, box.crowd) == flags]
            if rows or suffix == ".txt":
                (label_directory / f"{record.path.stem}{suffix}").write_text("".join(rows), encoding="utf-8")
    used_splits = {record.split for record in records}
    split_paths = {split: f"images/{split}" for split in SPLITS if split in used_splits}
    settings = (split_paths or {"train": "images", "val": "images"}) | {"names": dict(enumerate(classes))}
    write_text(output_directory / "data.yaml", yaml.safe_dump(settings, allow_unicode=True, sort_keys=False))
    if not split_paths:  # Pseudo-labels, to be opened in LabelImg, which reads the names from beside each label file.
        for label_directory in label_directories:
            write_text(label_directory / "classes.txt", "".join(f"{name}\n" for name in classes))


def _format_row(box: Box, record: ImageRecord, classes: Sequence[str]) -> str:
    x0, x1 = (x / record.width for x in (box.x0, box.x1))
    y0, y1 = (y / record.height for y in (box.y0, box.y1))
    values = ((x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0)
    return f"{classes.index(box.label)} {' '.join(f'{value:.6f}' for value in values)}\n"
