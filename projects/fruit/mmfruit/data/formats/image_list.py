"""The step shared by the formats in which one file annotates many images."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mmfruit.data.formats.base import RawAnnotations, RawImageAnnotation
from mmfruit.data.formats.image_matcher import ImageMatcher
from mmfruit.data.formats.split_names import find_split_word
from mmfruit.structures.annotations import Box


class ListedImage(NamedTuple):
    """A `RawImageAnnotation` whose image is still only the `stated_path` in the file."""

    stated_path: str
    boxes: list[Box]
    size: tuple[float, float] | None = None
    is_normalized: bool = False
    is_exif_transposed: bool = False
    split: str | None = None


def add_listed_images(
    listed_images: Sequence[ListedImage], file: Path, matcher: ImageMatcher, annotations: RawAnnotations
) -> None:
    """Find each image and add it to `annotations`, in the split that the name or directory of `file` declares.

    Args:
        listed_images: The content of `file`.
        file: The annotation file.
        matcher: The dataset's images.
        annotations: Receives the images, and an issue for each that is missing.
    """
    stated_paths = [image.stated_path for image in listed_images]
    file_split = find_split_word(file.stem) or matcher.index.get_named_split(file)
    image_paths = matcher.find_listed_images(file, stated_paths, file_split)
    # A file that is named after its only image, such as `test_01.json`, is a sidecar and declares no split.
    if len(stated_paths) == 1 and matcher.has_namesake(file):
        sidecar_image_path = matcher.find_sidecar_image(file, stated_paths[0])
        if sidecar_image_path and image_paths.setdefault(stated_paths[0], sidecar_image_path) == sidecar_image_path:
            file_split = None
    for image in listed_images:
        if image.stated_path not in image_paths:
            annotations.add_missing_image(file, image.stated_path)
            continue
        annotation = RawImageAnnotation(
            image_paths[image.stated_path],
            file,
            image.boxes,
            image.size,
            image.is_normalized,
            image.is_exif_transposed,
            image.split or file_split,
        )
        annotations.images.append(annotation)
