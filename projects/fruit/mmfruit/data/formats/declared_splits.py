"""The splits that a dataset declares in image lists, data.yaml and directory names, for every format."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from mmfruit.data.formats.base import RawAnnotations, RawImageAnnotation
from mmfruit.data.formats.file_index import PathParts, list_ancestors, normalize_name
from mmfruit.data.formats.image_matcher import ImageMatcher
from mmfruit.data.formats.split_names import parse_sibling_names, parse_split_name
from mmfruit.data.formats.text_io import read_text
from mmfruit.data.formats.yolo_config import YoloConfig
from mmfruit.structures.annotations import SPLITS

# An image that is declared in several splits goes to the first of these, so that no test image is trained on.
_SPLIT_PRIORITY = ("test", "train", "val")
# VOC's list of train and val together.
_TRAINVAL = "trainval"


class DeclaredSplits:
    """Reads a dataset's split declarations.

    Args:
        matcher: The dataset's files.
        configs: Its data.yaml and obj.data files.
        annotations: Receives the issues.

    Attributes:
        images_by_list: The images of each text file that lists a split.
    """

    def __init__(self, matcher: ImageMatcher, configs: Sequence[YoloConfig], annotations: RawAnnotations) -> None:
        self._matcher = matcher
        self._index = matcher.index
        self._annotations = annotations
        self._splits_by_directory: dict[PathParts, set[str]] = defaultdict(set)
        self._splits_by_image: dict[Path, set[str]] = defaultdict(set)
        self.images_by_list: dict[Path, list[Path]] = {}

        text_files = [
            file
            for file in self._index.get_files(".txt")
            if not self._index.has_image(file.stem) or "imagesets" in self._index.get_directories(file)
        ]
        self._text_files = {
            (*self._index.get_directories(path), normalize_name(path.name)): path for path in text_files
        }
        named_lists = self._find_named_lists(text_files)
        configured_lists: dict[Path, set[str]] = defaultdict(set)
        for config in configs:
            for file, split in self._apply_config(config):
                # Darknet has no test key, so its `valid = test.txt` is still the test set.
                if not (config.is_darknet and file in named_lists):
                    configured_lists[file].add(split)
        for file, splits in (named_lists | configured_lists).items():
            with annotations.collect_errors():
                self._read_image_list(file, splits)

    def resolve_splits(self, image_annotations: Sequence[RawImageAnnotation]) -> dict[Path, str]:
        """Return the split of each image in `image_annotations` that is declared to be in one."""
        images_by_split = self._collect_images_by_split(image_annotations)
        train_images, val_images, test_images = images_by_split.values()
        # People repeat one split's paths for another that they do not have.
        if train_images <= test_images:
            test_images -= train_images
        if test_images == val_images:
            test_images.clear()
        if train_images <= val_images:
            # These images are in no split, unless their directory is named after one.
            unassigned_images = train_images - test_images
            val_images -= train_images
            train_images.clear()
            for image_path in unassigned_images:
                if split := self._index.get_named_split(image_path):
                    images_by_split[split].add(image_path)
        self._restore_held_out_directories(images_by_split)

        splits_by_image: dict[Path, str] = {}
        for split in _SPLIT_PRIORITY:
            for image_path in sorted(images_by_split[split], key=str):
                kept_split = splits_by_image.setdefault(image_path, split)
                if kept_split != split:
                    message = f"is listed in {kept_split} and {split}; it stays in {kept_split}"
                    self._annotations.add_note(image_path, message)
        return splits_by_image

    def _collect_images_by_split(self, image_annotations: Sequence[RawImageAnnotation]) -> dict[str, set[Path]]:
        """Lists and annotation files take precedence over directories."""
        explicit_splits = defaultdict(set, {path: set(splits) for path, splits in self._splits_by_image.items()})
        for annotation in image_annotations:
            if annotation.split:
                explicit_splits[annotation.image_path].add(annotation.split)
        images_by_split: dict[str, set[Path]] = {split: set() for split in SPLITS}
        for annotation in image_annotations:
            splits = (
                explicit_splits.get(annotation.image_path)
                or self._get_directory_splits(annotation.image_path)
                or self._get_directory_splits(annotation.file)
            )
            # An image in `trainval` is in train unless another list has it.
            if _TRAINVAL in splits:
                splits = splits - {_TRAINVAL} or {"train"}
            for split in splits:
                images_by_split[split].add(annotation.image_path)
        return images_by_split

    def _restore_held_out_directories(self, images_by_split: dict[str, set[Path]]) -> None:
        """Fill an empty val or test split from the directory named after it, where that is listed as train.

        CVAT lists any export in a train.txt, also the one that is then unpacked into `test`.
        """
        train_images = images_by_split["train"]
        for split in ("test", "val"):
            if images_by_split[split] or split not in self._index.named_splits.values():
                continue
            held_out_images = {path for path in train_images if self._index.get_named_split(path) == split}
            if held_out_images != train_images:
                train_images -= held_out_images
                images_by_split[split] = held_out_images

    def _get_directory_splits(self, path: Path) -> set[str]:
        """Return the splits of the nearest directory above `path` that a config assigns, or that is named after one."""
        for directory in list_ancestors(self._index.get_directories(path)):
            if directory in self._splits_by_directory:
                return self._splits_by_directory[directory]
            if directory in self._index.named_splits:
                return {self._index.named_splits[directory]}
        return set()

    def _find_named_lists(self, text_files: Sequence[Path]) -> dict[Path, set[str]]:
        files_by_directory: dict[PathParts, list[Path]] = defaultdict(list)
        for file in text_files:
            files_by_directory[self._index.get_directories(file)].append(file)
        splits_by_list = {}
        for directories, files in files_by_directory.items():
            if "imagesets" not in directories:
                # In `labels`, test_01.txt is a label file whose image is missing.
                stems = [file.stem for file in files if file.stem.isalpha() or "labels" not in directories]
                splits_by_stem = parse_sibling_names(stems)
            elif directories[directories.index("imagesets") + 1 :] in {(), ("main",)}:
                # VOC also has a list per class, such as ripe_train.txt, which is no split.
                splits_by_stem = {file.stem: split for file in files if (split := parse_split_name(file.stem))}
            else:
                continue
            for file in files:
                if file.stem.lower() == _TRAINVAL:
                    splits_by_list[file] = {_TRAINVAL}
                elif split := splits_by_stem.get(file.stem):
                    splits_by_list[file] = {split}
        return splits_by_list

    def _apply_config(self, config: YoloConfig) -> list[tuple[Path, str]]:
        """Record the config's directories, and return its image lists with their splits."""
        image_lists = []
        for split, stated_paths in config.split_paths.items():
            for stated_path in stated_paths:
                path = self._resolve_config_path(config, stated_path)
                if path is None:
                    self._annotations.add_note(config.file, f"its {split} path {stated_path} is not in the dataset")
                elif path in self._text_files:
                    image_lists.append((self._text_files[path], split))
                else:
                    self._splits_by_directory[path].add(split)
        return image_lists

    def _resolve_config_path(self, config: YoloConfig, stated_path: str) -> PathParts | None:
        """Find a directory or image list. Paths go stale at their start, so the longest existing tail is taken."""
        entry = _split_path(stated_path)
        full_path = _split_path(f"{config.base_path or '.'}/{stated_path}")
        # `stale/val/images` is not the dataset's only `images`, and an empty tail would match any path.
        min_length = min(len(entry), 2 if entry[-1:] == ("images",) else 1)
        for length in range(len(full_path), min_length - 1, -1):
            for base in list_ancestors(self._index.get_directories(config.file)):
                path = self._resolve_aliases(base + full_path[len(full_path) - length :])
                if path in self._index.image_directories or path in self._text_files:
                    return path
        # The directory that `path` names was renamed.
        paths = [*self._index.image_directories, *self._text_files]
        matches = [path for path in paths if path[-len(entry) :] == entry]
        return matches[0] if len(matches) == 1 else None

    def _resolve_aliases(self, path: PathParts) -> PathParts:
        resolved_path: PathParts = ()
        for name in path:
            resolved_path = self._index.aliases.get((*resolved_path, name), (*resolved_path, name))
        return resolved_path

    def _read_image_list(self, file: Path, splits: set[str]) -> None:
        lines = [line.strip().strip('"') for line in read_text(file).splitlines()]
        # PaddleDetection follows each image's path with that of its XML file.
        stated_paths = [
            line.rpartition(" ")[0] if line.endswith(".xml") else line for line in lines if line and line[0] != "#"
        ]
        split = next((split for split in SPLITS if split in splits), None)
        image_paths = self._matcher.find_listed_images(file, stated_paths, split)
        if "train" not in splits:
            # A list may hold out images of the train directory. The reverse could train on a test image.
            unmatched_paths = [path for path in stated_paths if path not in image_paths]
            image_paths |= self._matcher.find_listed_images(file, unmatched_paths)
        if not image_paths and "imagesets" not in self._index.get_directories(file):
            if stated_paths:
                self._annotations.add_note(file, "is named after a split, but lists none of the images; not read")
            return
        self.images_by_list[file] = list(image_paths.values())
        for stated_path in stated_paths:
            if stated_path in image_paths:
                self._splits_by_image[image_paths[stated_path]] |= splits
            else:
                self._annotations.add_missing_image(file, stated_path)


def _split_path(text: str) -> PathParts:
    """Return the normalized names in the path `text`, without leading `..` components."""
    names = posixpath.normpath(text.strip().replace("\\", "/")).split("/")
    return tuple(normalize_name(name) for name in names if name not in {"", ".", ".."})
