"""Detections written as pseudo-labels, to be corrected in an annotation tool."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mmfruit.data.writer import write_dataset
from mmfruit.runtime.result_writers import ResultWriter, round_detections
from mmfruit.structures.annotations import Box, ImageRecord
from mmfruit.structures.detections import Detections

_README = """# Model-labelled images

These boxes are a model's predictions, written by mmfruit. Nobody has checked them.
Correct them, and add the fruit that the model missed, before you train or test on this directory.
Delete each image that you do not correct, with its annotations: a fruit without a box is learned as background.
"""


@contextmanager
def open_pseudo_label_writer(
    output_directory: Path,
    annotation_format: str,
    classes: Sequence[str],
    overwrite: bool = False,
    sources: Sequence[Path] = (),
) -> Iterator[ResultWriter]:
    """Collect detections, and write them as a dataset if the block succeeds.

    Args:
        output_directory: The dataset's directory.
        annotation_format: `labelme`, `coco`, `voc` or `yolo`.
        classes: The detector's class names.
        overwrite: Replace a dataset that is already in `output_directory`.
        sources: The files and directories that the user named. Each image keeps its subdirectory below their common
            directory, which by default is that of the images.

    Yields:
        A function that takes an image's path and its detections. If those have another `path`, such as the video
        that the image was extracted from, the subdirectory is that path's.
    """
    records = []
    image_directories = []

    def add_record(image_path: Path, detections: Detections) -> None:
        boxes = [Box(label, x0, y0, x1, y1) for label, _, (x0, y0, x1, y1) in round_detections(detections)]
        valid_boxes = tuple(box for box in boxes if box.x0 < box.x1 and box.y0 < box.y1)
        records.append(ImageRecord(image_path, detections.width, detections.height, valid_boxes))
        image_directories.append((detections.path or image_path).parent)

    yield add_record
    source_directories = [source if source.is_dir() else source.parent for source in sources if source.exists()]
    subdirectories = _remove_common_directory(image_directories, source_directories)
    write_dataset(records, classes, output_directory, annotation_format, _README, overwrite, subdirectories)


def _remove_common_directory(directories: Sequence[Path], other_directories: Sequence[Path]) -> list[Path]:
    """Return `directories` relative to the deepest directory that contains them and `other_directories`."""
    # Without the anchor, so that paths on several Windows drives have a common directory too.
    paths = [Path(*Path(os.path.normpath(path.absolute())).parts[1:]) for path in (*directories, *other_directories)]
    common_directory = os.path.commonpath(paths) if paths else ""
    return [path.relative_to(common_directory) for path in paths[: len(directories)]]
