"""Finding the image, or the directory of images, that a name in a spreadsheet stands for."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from unicodedata import normalize

from mmfruit.data.formats.base import normalize_class_name

type _Key = tuple[str, ...]

# A path from another machine, whose leading directories need not exist here.
_ABSOLUTE_PATH_PATTERN = re.compile(r"[/\\~]|[A-Za-z]:[/\\]")


class SampleIndex:
    """Looks up images and directories by the end of their paths, with or without a suffix, in any letter case.

    Args:
        root: The directory of the images.
        image_paths: The images, each starting with `root`.
    """

    def __init__(self, root: Path, image_paths: Sequence[Path]) -> None:
        self.root = root
        self._root_key = _to_key(os.path.normpath(root.absolute()))
        self._image_paths = dict.fromkeys(image_paths)
        self._images_by_directory: dict[Path, list[Path]] = defaultdict(list)
        for image_path in image_paths:
            for relative_directory in image_path.relative_to(root).parents:
                self._images_by_directory[root / relative_directory].append(image_path)
        self._paths_by_key: dict[_Key, list[Path]] = defaultdict(list)
        for path in (*self._image_paths, *self._images_by_directory):
            for relative_key in self._list_relative_keys(path):
                key = self._root_key + relative_key
                for start in range(len(key)):
                    self._paths_by_key[key[start:]].append(path)

    def is_image(self, path: Path) -> bool:
        """Return whether `path`, a result of `find_paths`, is an image and not a directory."""
        return path in self._image_paths

    def list_images(self, path: Path) -> list[Path]:
        """Return the image `path`, or the images in the directory `path` or, if it has none, in its subdirectories."""
        if self.is_image(path):
            return [path]
        image_paths = self._images_by_directory[path]
        return [image_path for image_path in image_paths if image_path.parent == path] or image_paths

    def find_paths(self, name: str, directory_names: Iterable[str] = ()) -> list[Path]:
        """Look a name up.

        Args:
            name: A file or directory name, or a path.
            directory_names: The names of directories that contain it, which decide between several matches.

        Returns:
            The images and directories that `name` may stand for.
        """
        # `predict` puts an apostrophe before a name that looks like a formula.
        key = _to_key(re.sub(r"^'(?=[-=+@])", "", name))
        paths = self._paths_by_key.get(key, [])
        if name == ".":
            return [self.root]
        if not paths and _ABSOLUTE_PATH_PATTERN.match(name):
            return self._find_moved_paths(key)
        for directory_name in directory_names:
            directories = set(self.find_paths(directory_name))
            paths = [path for path in paths if directories.intersection(path.parents)] or paths
        if len(paths) < 2:
            return paths
        return [path for path in paths if key in self._list_relative_keys(path)] or paths

    def _find_moved_paths(self, key: _Key) -> list[Path]:
        """Return the paths whose whole part below `root` is the longest possible end of `key`."""
        for start in range(len(key)):
            if paths := self._paths_by_key.get(self._root_key + key[start:]):
                return paths
        return []

    def _list_relative_keys(self, path: Path) -> set[_Key]:
        relative_path = path.relative_to(self.root)
        spellings = [relative_path, relative_path.with_suffix("")] if self.is_image(path) else [relative_path]
        return {_to_key(spelling.as_posix()) for spelling in spellings}


def _to_key(path_text: str) -> _Key:
    parts = map(normalize_class_name, re.split(r"[/\\]", normalize("NFKC", path_text).casefold()))
    # A spreadsheet stores the name 0012 as the number 12.
    return tuple(re.sub(r"^0+(?=\d+$)", "", part) for part in parts if part not in {"", ".", ".."})
