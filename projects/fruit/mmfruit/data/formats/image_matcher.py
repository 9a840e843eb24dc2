"""Which image an annotation refers to, when paths are stale and file names repeat across directories."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from pathlib import Path
from urllib.parse import unquote

from mmfruit.data.formats.file_index import (
    FileIndex,
    PathParts,
    StatedPath,
    get_directory_key,
    normalize_name,
    parse_stated_path,
)
from mmfruit.data.formats.split_names import find_split_word
from mmfruit.errors import InputError

# Label Studio prefixes an upload's name with eight hexadecimal digits. A date is not such a prefix.
_UPLOAD_PREFIX_PATTERN = re.compile(r"(?!(?:19|20)\d{6})[0-9a-f]{8}(?:-|__)(.+)")
# Phones export a JPEG beside the original with one of these suffixes.
_ORIGINAL_SUFFIXES = {".heic", ".heif"}


class ImageMatcher:
    """Finds images by stem and directory, in time that does not grow with the number of same-named images.

    Args:
        index: The dataset's files.
    """

    def __init__(self, index: FileIndex) -> None:
        self.index = index
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        self._by_key_and_stem: dict[tuple[PathParts, str], list[Path]] = defaultdict(list)
        self._by_directory_name_and_stem: dict[tuple[str, str], list[Path]] = defaultdict(list)
        self._keys: dict[Path, PathParts] = {}
        for image_path in index.images:
            stem = normalize_name(image_path.stem)
            key = self._keys[image_path] = get_directory_key(index.get_directories(image_path))
            self._by_stem[stem].append(image_path)
            self._by_key_and_stem[key, stem].append(image_path)
            for directory_name in set(key):
                self._by_directory_name_and_stem[directory_name, stem].append(image_path)
        self._image_keys = set(self._keys.values())
        self._directory_names = {name for key in self._image_keys for name in key}
        self._image_splits = {split for path, split in index.named_splits.items() if path in index.image_directories}

    def has_namesake(self, file: Path) -> bool:
        """Return whether `file` is named after an image in any directory."""
        return any(stem in self._by_stem for stem in self._iter_stems(file.stem))

    def find_sidecar_image(self, file: Path, stated_path: str | None = None) -> Path | None:
        """Return the image of a `file` that annotates one image, or None if it is missing.

        The file's own name has priority over the `stated_path` in it, which is stale once the pair is renamed.
        """
        key = get_directory_key(self.index.get_directories(file))
        split = self.index.get_named_split(file)
        stated = parse_stated_path(stated_path or file.stem)
        for stem in self._iter_stems(file.stem, stated.name):
            # Where annotations lie with their images, a namesake elsewhere is another image.
            if key in self._image_keys:
                candidates = self._by_key_and_stem.get((key, stem), [])
            else:
                candidates = self._find_namesakes(stem, _drop_split_names(key), key + stated.directories, split)
            if candidates:
                return self._select_closest(candidates, file, stated, split)
        if stated_path and stated.directories[:1] == ("..",):
            return self.find_listed_images(file, [stated_path]).get(stated_path)
        return None

    def find_listed_images(self, file: Path, stated_paths: Iterable[str], split: str | None = None) -> dict[str, Path]:
        """Find the images of a `file` that refers to many.

        Args:
            file: The annotation file or image list.
            stated_paths: The paths in it.
            split: The split that the file declares.

        Returns:
            The image of each stated path, without those that are missing.
        """
        file_key = get_directory_key(self.index.get_directories(file))
        is_image_set = "imagesets" in self.index.get_directories(file)
        split = split or self.index.get_named_split(file)
        matches: dict[str, tuple[Path, PathParts]] = {}
        for text in stated_paths:
            stated = parse_stated_path(text)
            stated_key = get_directory_key(stated.directories)
            # VOC lists stems, and a stem may itself end in an image suffix.
            stems = self._iter_stems(stated.name if is_image_set else stated.stem, stated.name)
            for stem in stems:
                if candidates := self._find_listed_candidates(stem, file_key, stated_key, split):
                    matches[text] = self._select_closest(candidates, file, stated, split), stated_key
                    break
        # A directory that the file names correctly is not also the new name of another one that it names.
        named_keys = {self._keys[path] for path, stated_key in matches.values() if self._ends_with(path, stated_key)}
        return {
            text: path
            for text, (path, stated_key) in matches.items()
            if not stated_key or self._ends_with(path, stated_key) or self._keys[path] not in named_keys
        }

    def _find_listed_candidates(
        self, stem: str, file_key: PathParts, stated_key: PathParts, split: str | None
    ) -> list[Path]:
        if exact_matches := self._by_key_and_stem.get((file_key + stated_key, stem)):
            return exact_matches
        # A split without a directory of its own, or one with explicit paths, takes images from any directory.
        is_confined = split in self._image_splits and not self._directory_names.intersection(stated_key[-1:])
        # An earlier component of a stale path, such as `data`, may match a directory by coincidence.
        required_names = stated_key[-1:] or _drop_split_names(file_key)
        return self._find_namesakes(stem, required_names, file_key + stated_key, split if is_confined else None)

    def _find_namesakes(
        self, stem: str, required_names: PathParts, hint_names: PathParts, split: str | None
    ) -> list[Path]:
        """Find the images with `stem` that an annotation may refer to, when there is none at its own path.

        Args:
            stem: The normalized stem.
            required_names: Directory names that the image's path must have, unless they exist nowhere.
            hint_names: Directory names that narrow the result, the rarest first.
            split: Excludes the images in other splits' directories.
        """
        existing_names = self._directory_names.intersection(required_names)
        if any((name, stem) not in self._by_directory_name_and_stem for name in existing_names):
            return []
        # `day1` is not the new name of a `day2` that no longer exists.
        missing_patterns = {_mask_digits(name) for name in required_names if name not in existing_names}

        def is_compatible(image_path: Path) -> bool:
            key = self._keys[image_path]
            other_patterns = (_mask_digits(name) for name in key if name not in existing_names)
            return (
                existing_names.issubset(key)
                and missing_patterns.isdisjoint(other_patterns)
                and (split is None or self.index.get_named_split(image_path) in {split, None})
            )

        subsets = [self._by_directory_name_and_stem.get((name, stem), []) for name in hint_names]
        for subset in (*sorted(subsets, key=len), self._by_stem.get(stem, [])):
            if namesakes := list(filter(is_compatible, subset)):
                return namesakes
        return []

    def _ends_with(self, image_path: Path, stated_key: PathParts) -> bool:
        return bool(stated_key) and self._keys[image_path][-1:] == stated_key[-1:]

    def _select_closest(self, candidates: list[Path], file: Path, stated: StatedPath, split: str | None) -> Path:
        if len(candidates) > 1:
            candidates = [path for path in candidates if path.suffix.lower() not in _ORIGINAL_SUFFIXES] or candidates
        if len(candidates) == 1:
            return candidates[0]
        directory_names = {*self.index.get_directories(file), *stated.directories}

        def compute_similarity(image_path: Path) -> tuple[int, ...]:
            directories = self.index.get_directories(image_path)
            return (
                self.index.get_named_split(image_path) == split,
                len(directory_names.intersection(directories)),
                image_path.name == stated.name,
                image_path.stem == stated.stem,
                directories != self._keys[image_path],  # In `images` or `JPEGImages`.
            )

        *_, second, best = sorted(candidates, key=compute_similarity)
        if compute_similarity(second) == compute_similarity(best):
            raise InputError(file, f"could belong to {second} or to {best}; rename or remove one")
        return best

    def _iter_stems(self, *names: str) -> Iterator[str]:
        """Yield the normalized stems that `names` may stand for, the most literal first."""
        for name in names:
            yield normalize_name(name)
            yield normalize_name(parse_stated_path(name).stem)
        for name in names:
            # Label Studio writes paths as URLs.
            stem = normalize_name(parse_stated_path(unquote(name)).stem)
            yield stem
            if match := _UPLOAD_PREFIX_PATTERN.fullmatch(stem):
                yield match[1]
                yield self._stems_by_upload_name.get(match[1], match[1])

    @cached_property
    def _stems_by_upload_name(self) -> dict[str, str]:
        """Label Studio replaces the spaces in an upload's name and removes its punctuation."""
        return {re.sub(r"[^-\w.]", "", stem.replace(" ", "_")): stem for stem in self._by_stem}


def _drop_split_names(directories: PathParts) -> PathParts:
    """`valid_labels` matches `val_images` by its split, not by its name."""
    return tuple(name for name in directories if not find_split_word(name))


@cache
def _mask_digits(name: str) -> str:
    """Return the same for `day9` and `day10`. A bare number keeps its length: project `3` is no year."""
    return "0" * len(name) if name.isdecimal() else re.sub(r"\d+", "0", name)
