"""The class names of a YOLO dataset, and which list applies to which label file."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from mmfruit.data.formats.base import normalize_class_name
from mmfruit.data.formats.file_index import FileIndex, PathParts, get_directory_key, list_ancestors, parse_stated_path
from mmfruit.data.formats.text_io import read_text
from mmfruit.data.formats.yolo_config import YoloConfig
from mmfruit.errors import InputError

# The names under which annotation tools write the class list.
_STANDARD_FILE_NAMES = {"classes.txt", "obj.names", "classes.names"}
# Class lists that are read only without one of the above, because a leftover such as coco.names is as likely.
_OTHER_FILE_NAMES = {"labels.txt", "names.txt", "class_names.txt", "label_list.txt", "predefined_classes.txt"}
_OTHER_SUFFIXES = {".names", ".labels"}


def is_class_list(file: Path, index: FileIndex) -> bool:
    """Return whether the name of `file`, one of the files in `index`, is that of a class list."""
    name = file.name.lower()
    if name in _OTHER_FILE_NAMES:
        return not index.has_image(file.stem)
    return name in _STANDARD_FILE_NAMES or file.suffix.lower() in _OTHER_SUFFIXES


class YoloClassLists:
    """The class lists of a dataset.

    Args:
        index: The dataset's files.
        configs: Its data.yaml and obj.data files.

    Attributes:
        names_by_file: The names in each list. A blank line is an empty name.
    """

    def __init__(self, index: FileIndex, configs: Sequence[YoloConfig]) -> None:
        self._index = index
        self.names_by_file = dict(sorted(_read_class_lists(index, configs).items(), key=lambda item: str(item[0])))
        self._config_files = {config.file for config in configs} & self.names_by_file.keys()
        self._files_by_directory: dict[PathParts, list[Path]] = defaultdict(list)
        for file in self.names_by_file:
            self._files_by_directory[index.get_directories(file)].append(file)

    def select_list(self, directories: PathParts) -> Path:
        """Return the class list for the label files in `directories`.

        That is the nearest one above them, because batches that were annotated separately order their classes
        differently. It is an error if the data.yaml, or another list for the same images, disagrees with it.
        """
        candidates = [file for path in list_ancestors(directories) for file in self._files_by_directory.get(path, [])]
        if candidates:
            nearest_key = self._get_key(candidates[0])
            configs = [file for file in candidates if file in self._config_files] or self._find_detached_configs()
            candidates = [*configs[:1], *(file for file in candidates if self._get_key(file) == nearest_key)]
        else:
            candidates = list(self.names_by_file)
        # A list that only lacks the last classes assigns the same ids.
        longest_file = max(candidates, key=lambda file: len(self._get_names(file)))
        for file in candidates:
            names = self._get_names(file)
            if names != self._get_names(longest_file)[: len(names)]:
                raise InputError(file, f"lists other classes than {longest_file}; remove the one that is out of date")
        return longest_file

    def _get_names(self, file: Path) -> list[str]:
        return [name for name in self.names_by_file[file] if name]

    def _get_key(self, file: Path) -> PathParts:
        return get_directory_key(self._index.get_directories(file))

    def _find_detached_configs(self) -> list[Path]:
        """Return the data.yaml files in directories without images, such as `configs`."""
        image_directories = self._index.image_directories
        return sorted(file for file in self._config_files if self._index.get_directories(file) not in image_directories)


def _read_class_lists(index: FileIndex, configs: Sequence[YoloConfig]) -> dict[Path, list[str]]:
    """Read the lists from the most reliable kind of source that the dataset has."""
    referenced_names = {parse_stated_path(config.names_path).name.lower() for config in configs if config.names_path}
    standard_names = _STANDARD_FILE_NAMES | referenced_names
    files = index.get_files(".txt", ".list", *sorted(_OTHER_SUFFIXES))
    named_configs = {config.file: config.class_names for config in configs if config.class_names is not None}
    dataset_config_files = {config.file for config in configs if config.is_dataset_config}

    class_lists = {file: _read_names(file) for file in files if file.name.lower() in standard_names}
    class_lists |= {file: names for file, names in named_configs.items() if file in dataset_config_files}
    if not class_lists:
        class_lists = {file: _read_names(file) for file in files if is_class_list(file, index)} or named_configs
    # The names that Ultralytics generates from `nc`.
    return class_lists or {
        config.file: [f"class_{class_id}" for class_id in range(config.class_count)]
        for config in configs
        if config.class_count
    }


def _read_names(file: Path) -> list[str]:
    # Writing CRLF in text mode on Windows doubles the CR, which is no blank line.
    lines = read_text(file).rstrip().replace("\r\r\n", "\n").splitlines()
    return [line.strip() if normalize_class_name(line) else "" for line in lines]
