"""Reading a dataset, as the annotation tool saved it, into records."""

import shlex
from os import PathLike
from pathlib import Path

import numpy as np

from mmfruit.data.box_normalization import normalize_boxes
from mmfruit.data.class_names import resolve_class_names
from mmfruit.data.dataset import AnnotatedDataset
from mmfruit.data.formats.base import RawAnnotations, RawImageAnnotation
from mmfruit.data.formats.declared_splits import DeclaredSplits
from mmfruit.data.formats.file_index import FileIndex, parse_stated_path
from mmfruit.data.formats.image_matcher import ImageMatcher
from mmfruit.data.formats.json_dispatch import read_json_files
from mmfruit.data.formats.xml_dispatch import read_xml_files
from mmfruit.data.formats.yolo import read_yolo
from mmfruit.data.formats.yolo_config import read_yolo_configs
from mmfruit.data.issues import DatasetIssue, Severity
from mmfruit.data.unread_files import VIDEO_DESCRIPTION, note_unread_files
from mmfruit.errors import InputError
from mmfruit.media.image_io import read_header
from mmfruit.structures.annotations import ImageRecord
from mmfruit.utils.progress import create_progress_bar

# In pixels. Two formats' copies of one box differ by rounding, and because VOC counts pixels from 1.
_MAX_DUPLICATE_BOX_DISTANCE = 2
_FORMAT_NAMES = "COCO, Pascal VOC, YOLO, LabelMe, CVAT, Label Studio, CreateML, VIA or Supervisely"


def load_dataset(root: str | PathLike[str], strict: bool = True) -> AnnotatedDataset:
    """Read a dataset's annotation files and the headers of its images.

    Args:
        root: The dataset's directory.
        strict: Raise for an unreadable annotation file, instead of listing it in the dataset's `issues`.

    Returns:
        The dataset. A record's `split` is None unless the dataset declares one.
    """
    dataset = read_dataset(FileIndex(Path(root)))
    if strict and dataset.issues and dataset.issues[0].level == Severity.ERROR:
        raise InputError(dataset.issues[0].file, dataset.issues[0].message)
    return dataset


def read_dataset(index: FileIndex) -> AnnotatedDataset:
    """Return the dataset that the files in `index` form, as `load_dataset` does without `strict`."""
    matcher = ImageMatcher(index)
    annotations = RawAnnotations()
    configs = read_yolo_configs(index, annotations)
    declared_splits = DeclaredSplits(matcher, configs, annotations)
    read_xml_files(matcher, annotations)
    read_json_files(matcher, annotations)
    with annotations.collect_errors():
        read_yolo(matcher, configs, declared_splits.images_by_list, annotations)
    note_unread_files(index, annotations)
    _validate_has_annotations(index, annotations)
    _handle_unannotated_images(index, declared_splits.images_by_list, annotations)

    classes = resolve_class_names(annotations, index.root)
    records = _build_records(annotations, declared_splits.resolve_splits(annotations.images))
    return AnnotatedDataset(index.root, classes, ()).with_records(records, annotations.issues)


def _validate_has_annotations(index: FileIndex, annotations: RawAnnotations) -> None:
    """Raise if nothing was read and no error in a file explains why. The notes name the files that were skipped."""
    levels = {issue.level for issue in annotations.issues}
    if annotations.images or Severity.ERROR in levels or (index.images and Severity.FAILED in levels):
        return
    cause = f"holds no {_FORMAT_NAMES} annotations for its images" if index.images else "holds no images"
    notes = [issue for issue in annotations.issues if issue.level == Severity.NOTE]
    if notes:
        cause += f" ({notes[0]})"
    if index.images or any(VIDEO_DESCRIPTION in note.message for note in notes):
        source = shlex.quote(str(index.root)) if index.images else "VIDEO"
        cause += f"; to start labelling, run `mmfruit data select {source} --count 20 --out DIR`"
    raise InputError(index.root, cause)


def _handle_unannotated_images(
    index: FileIndex, images_by_list: dict[Path, list[Path]], annotations: RawAnnotations
) -> None:
    """Add the images that YOLO's lists declare as background, and a note for each other image without annotations."""
    annotated_images = {annotation.image_path for annotation in annotations.images}
    yolo_images = {
        annotation.image_path for annotation in annotations.images if annotation.file.suffix.lower() == ".txt"
    }
    error_files = [issue.file for issue in annotations.issues if issue.level == Severity.ERROR]
    # An image whose annotation file has an error is already named by that error.
    error_stems = {parse_stated_path(file.stem).stem for file in error_files}
    # An error in a file for many images would otherwise be followed by a note for each of them.
    if not all(map(index.has_image, error_stems)):
        return
    # CVAT and Ultralytics write no label file for a background image. A list without any is an unlabelled set.
    background_images = {
        image_path: file
        for file, image_paths in images_by_list.items()
        if "imagesets" not in index.get_directories(file) and not yolo_images.isdisjoint(image_paths)
        for image_path in image_paths
    }
    for image_path in index.images:
        if image_path in annotated_images or image_path.stem in error_stems:
            continue
        if list_file := background_images.get(image_path):
            annotations.images.append(RawImageAnnotation(image_path, list_file, [], is_exif_transposed=True))
            annotations.add_note(image_path, f"is in {list_file.name} and has no label file; read as background")
        else:
            annotations.add_note(image_path, "has no annotations, so it is left out, not read as background")


def _build_records(annotations: RawAnnotations, splits_by_image: dict[Path, str]) -> list[ImageRecord]:
    records: dict[Path, ImageRecord] = {}
    first_files: dict[Path, Path] = {}
    for annotation in create_progress_bar(annotations.images, desc="read", unit="image", leave=False):
        image_path = annotation.image_path
        try:
            header = read_header(image_path)
        except InputError as error:
            annotations.issues.append(DatasetIssue.from_error(error))
            continue
        with annotations.collect_errors():
            boxes = normalize_boxes(annotation, header, annotations)
            record = ImageRecord(image_path, header.width, header.height, boxes, splits_by_image.get(image_path))
            first_record = records.setdefault(image_path, record)
            first_file = first_files.setdefault(image_path, annotation.file)
            # An image is annotated twice when a converted copy lies beside the original.
            if first_record is not record and not _has_same_boxes(first_record, record):
                message = f"gives {image_path.name} other boxes than {first_file} does; remove the outdated one"
                raise InputError(annotation.file, message)
    return list(records.values())


def _has_same_boxes(first: ImageRecord, second: ImageRecord) -> bool:
    """The second may lack the ignored boxes, which not every format can store."""
    distances = np.abs(first.get_xyxy()[:, None] - second.get_xyxy()).max(axis=2)
    first_labels = np.array([box.label for box in first.boxes], str)
    second_labels = np.array([box.label for box in second.boxes], str)
    is_match = (distances <= _MAX_DUPLICATE_BOX_DISTANCE) & (first_labels[:, None] == second_labels)
    return bool(is_match.any(axis=0).all() and (is_match.any(axis=1) | first.get_ignore_flags()).all())
