"""A dataset's files and directories, listed once."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from mmfruit.data.formats.split_names import parse_sibling_names
from mmfruit.media.image_io import IMAGE_SUFFIXES, is_image
from mmfruit.utils.file_listing import DirectoryListing, scan_dataset

# A path below the dataset's root, as normalized names.
type PathParts = tuple[str, ...]

# Directories that hold the images, or the annotations, of their parent directory.
_ROLE_DIRECTORY_NAMES = {"images", "jpegimages", "labels", "annotations"}
_SEPARATOR_PATTERN = re.compile(r"[/\\]")


class StatedPath(NamedTuple):
    """A path as an annotation file states it, on any operating system.

    Args:
        directories: The normalized directory names.
        name: The last component.
        stem: `name` without its image suffix, which the file may have omitted.
    """

    directories: PathParts
    name: str
    stem: str


def parse_stated_path(text: str) -> StatedPath:
    """Split `text` at slashes and backslashes."""
    components = [part for part in _SEPARATOR_PATTERN.split(text.strip()) if part not in {"", "."}]
    *directories, name = components or [""]
    stem, _, extension = name.rpartition(".")
    has_image_suffix = stem and f".{extension.lower()}" in IMAGE_SUFFIXES
    return StatedPath(tuple(map(normalize_name, directories)), name, stem if has_image_suffix else name)


def normalize_name(name: str) -> str:
    """Return `name` without the differences that Windows and macOS disregard: letter case and Unicode form."""
    return normalize("NFC", name).casefold()


def get_directory_key(directories: PathParts) -> PathParts:
    """Return the same key for `images/train`, `labels/train` and `train`, and the VOC root for `ImageSets/Main`."""
    if "imagesets" in directories:
        directories = directories[: directories.index("imagesets")]
    return tuple(name for name in directories if name not in _ROLE_DIRECTORY_NAMES)


def list_ancestors(directories: PathParts) -> list[PathParts]:
    """Return `directories` and each of its ancestors, ending with the root."""
    return [directories[:depth] for depth in range(len(directories), -1, -1)]


class FileIndex:
    """The files below a dataset's directory.

    Args:
        root: The directory.
        listing: The result of `scan_dataset` for `root`. None lists it now.

    Attributes:
        files: Every file, sorted by path.
        suffixes: Their lowercase suffixes.
        images: The image files among them.
        image_directories: Every directory with an image below it.
        aliases: For each directory link, the path under which its files are listed.
        named_splits: The split of each directory whose name declares one.
    """

    def __init__(self, root: Path, listing: DirectoryListing | None = None) -> None:
        self.root = root
        file_paths, alias_paths = listing or scan_dataset(root)
        self.files = list(map(Path, file_paths))
        self._files_by_suffix: dict[str, list[Path]] = defaultdict(list)
        for path in self.files:
            self._files_by_suffix[path.suffix.lower()].append(path)
        self.suffixes = set(self._files_by_suffix)
        self.images = [path for path in self.files if is_image(path)]

        parents = {_get_parent_text(path): path for path in self.files}
        self._directories = {parent: self._get_parts(path.parent) for parent, path in parents.items()}
        self._image_stems = {normalize_name(path.stem) for path in self.images}
        image_parents = {self.get_directories(path) for path in self.images}
        self.image_directories = {ancestor for parent in image_parents for ancestor in list_ancestors(parent)}
        self.aliases = {self._get_parts(link): self._get_parts(target) for link, target in alias_paths.items()}
        self.named_splits = self._find_named_splits([path.parent for path in parents.values()] + list(alias_paths))

    def get_files(self, *suffixes: str) -> list[Path]:
        """Return the files with any of the lowercase `suffixes`, sorted by suffix and then by path."""
        return [path for suffix in suffixes for path in self._files_by_suffix.get(suffix, [])]

    def get_directories(self, path: Path) -> PathParts:
        """Return the directories from the root to the file `path`. One outside the index has none."""
        return self._directories.get(_get_parent_text(path), ())

    def get_named_split(self, path: Path) -> str | None:
        """Return the split that a directory above the file `path` declares by its name."""
        ancestors = list_ancestors(self.get_directories(path)) if self.named_splits else []
        return next(filter(None, map(self.named_splits.get, ancestors)), None)

    def has_image(self, stem: str) -> bool:
        """Return whether an image in any directory has this `stem`."""
        return normalize_name(stem) in self._image_stems

    def _get_parts(self, directory: Path) -> PathParts:
        return tuple(map(normalize_name, directory.relative_to(self.root).parts))

    def _find_named_splits(self, directories: list[Path]) -> dict[PathParts, str]:
        # Not normalized, because letter case separates the words of `TestImages`.
        names_by_parent: dict[PathParts, set[str]] = defaultdict(set)
        for directory in directories:
            names = directory.relative_to(self.root).parts
            for depth, name in enumerate(names):
                names_by_parent[tuple(map(normalize_name, names[:depth]))].add(name)
        named_splits = {
            (*parent, normalize_name(name)): split
            for parent, sibling_names in names_by_parent.items()
            for name, split in parse_sibling_names(sibling_names).items()
        }
        linked_splits = {target: named_splits[link] for link, target in self.aliases.items() if link in named_splits}
        return _resolve_nested_splits(linked_splits | named_splits)


def _get_parent_text(path: Path) -> str:
    """Quicker to create and to hash than `path.parent`."""
    return str(path).rpartition(os.sep)[0]


def _resolve_nested_splits(named_splits: dict[PathParts, str]) -> dict[PathParts, str]:
    """Keep one of the split directories on each path.

    That is the outer one in `test/obj_train_data`, since tools call their only subset train. An outer one that holds
    a test split or several splits, as in `training_data/{train,test}`, is only the dataset's name.
    """
    nested_splits: dict[PathParts, set[str]] = defaultdict(set)
    for directory, split in named_splits.items():
        for ancestor in list_ancestors(directory)[1:]:
            nested_splits[ancestor].add(split)
    split_directories = {
        directory
        for directory, split in named_splits.items()
        if len(nested_splits[directory]) < 2 and "test" not in nested_splits[directory] - {split}
    }
    return {
        directory: named_splits[directory]
        for directory in split_directories
        if split_directories.isdisjoint(list_ancestors(directory)[1:])
    }
