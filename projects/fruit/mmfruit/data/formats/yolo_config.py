"""The files that describe a YOLO dataset: Ultralytics' data.yaml and Darknet's obj.data."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from mmfruit.data.formats.base import RawAnnotations, normalize_class_name
from mmfruit.data.formats.file_index import FileIndex
from mmfruit.data.formats.split_names import parse_split_name
from mmfruit.data.formats.text_io import read_text
from mmfruit.errors import InputError

# A YAML file that cannot be parsed is an error only if it has one of these keys.
_DATASET_KEY_PATTERN = re.compile(rb"""(?im)(^|[{,] *|\xef\xbb\xbf)["']?(names|nc)["']? *:""")
# A file with one of these stems describes the dataset, whichever keys it has.
_DATASET_STEMS = {"data", "dataset"}
# Bounds the names that are generated from `nc`.
_MAX_CLASS_COUNT_DIGITS = 4


@dataclass(frozen=True, slots=True)
class YoloConfig:
    """One data.yaml or obj.data.

    Args:
        file: Its path.
        class_names: `names`, if it lists them.
        class_count: `nc`, or Darknet's `classes`.
        names_path: Darknet's `names`, the path of the class list.
        base_path: `path`, which the splits' paths are relative to.
        split_paths: By split, the stated paths of its directories and image lists.
        task: `pose` if it has `kpt_shape`, or else its `task`.
    """

    file: Path
    class_names: list[str] | None
    class_count: int | None
    names_path: str | None
    base_path: str
    split_paths: dict[str, list[str]]
    task: str | None

    @property
    def is_darknet(self) -> bool:
        """Whether this is a .data file."""
        return self.file.suffix.lower() == ".data"

    @property
    def is_dataset_config(self) -> bool:
        """Whether more than a `names` key, which unrelated files have too, shows that it describes a dataset."""
        return bool(self.split_paths or self.class_count) or self.file.stem.lower() in _DATASET_STEMS


def read_yolo_configs(index: FileIndex, annotations: RawAnnotations) -> list[YoloConfig]:
    """Read the YAML and .data files in `index` that have dataset keys. Errors are added to `annotations`."""
    configs = []
    for file in index.get_files(".yaml", ".yml", ".data"):
        with annotations.collect_errors():
            if config := _parse_config(_read_settings(file), file):
                configs.append(config)
    return configs


def _read_settings(file: Path) -> dict[str, Any]:
    """Return the file's top-level keys in lowercase, or nothing for an unrelated file that cannot be parsed."""
    try:
        text = read_text(file)
        if file.suffix.lower() == ".data":
            assignments = (line.partition("=") for line in text.splitlines() if not line.lstrip().startswith("#"))
            return {key.strip().lower(): value.strip() for key, _, value in assignments}
        # BaseLoader keeps every value as text: a class may be called "no" or "01".
        settings = yaml.load(text, yaml.BaseLoader)
    except (InputError, yaml.YAMLError, RecursionError, ValueError) as error:
        is_dataset_file = file.suffix.lower() != ".data" and (
            file.stem.lower() in _DATASET_STEMS or (file.is_file() and _DATASET_KEY_PATTERN.search(file.read_bytes()))
        )
        if not is_dataset_file:
            return {}
        raise error if isinstance(error, InputError) else InputError(file, f"not valid YAML: {error}") from None
    return {key.lower(): value for key, value in settings.items()} if isinstance(settings, dict) else {}


def _parse_config(settings: dict[str, Any], file: Path) -> YoloConfig | None:
    split_paths: dict[str, list[str]] = {}
    for key, value in settings.items():
        if (split := parse_split_name(key)) and (paths := _parse_paths(value)):
            split_paths.setdefault(split, []).extend(paths)
    # A model's architecture has `nc` too.
    if "backbone" in settings or not (settings.keys() & {"names", "nc"} or "train" in split_paths):
        return None

    names = settings.get("names")
    names_path = names if isinstance(names, str) and re.search(r"\.(names|txt|labels|list)$", names) else None
    class_names = _parse_names(names)
    count_text = str(settings.get("nc", settings.get("classes")))
    class_count = int(count_text) if count_text.isdecimal() and len(count_text) <= _MAX_CLASS_COUNT_DIGITS else None
    if class_names and class_count not in {None, len(class_names)}:
        raise InputError(file, f"`nc` is {class_count}, but `names` has {len(class_names)}")
    base_path = next(iter(_parse_paths(settings.get("path"))), "")
    task = "pose" if "kpt_shape" in settings else next(iter(_parse_paths(settings.get("task"))), None)
    config = YoloConfig(file, class_names, class_count, names_path, base_path, split_paths, task)
    if names and class_names is None and not names_path and config.is_dataset_config:
        raise InputError(file, "`names` must be a list of class names, or number them from 0 without gaps")
    return config


def _parse_paths(value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [path for path in values if isinstance(path, str) and path.lower() not in {"", "null", "none", "~"}]


def _parse_names(names: Any) -> list[str] | None:
    if isinstance(names, dict):
        names = [names.get(str(class_id)) for class_id in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(name, str) and normalize_class_name(name) for name in names):
        return None
    return [name.strip() for name in names]
