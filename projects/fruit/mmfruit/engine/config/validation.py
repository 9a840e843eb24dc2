"""Validation of the configs in a checkpoint, which is untrusted input.

Even as plain data a config can run code: MMEngine imports a `type` that is not registered, MMCV evaluates `nms.type`,
and some registered classes execute the file that an argument names. So only what `allow_list` has is accepted.
"""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, NoReturn, NotRequired, TypedDict

import msgspec
import timm
from mmengine import Config

from mmfruit.engine.checkpoint import Checkpoint, CheckpointMetadata, to_builtin_types
from mmfruit.engine.config import allow_list
from mmfruit.errors import InputError
from mmfruit.stack.mmcv_nms import NMS_NAMES
from mmfruit.structures.metadata_types import ClassNames, ImageSplits, InputSize, StoredRunConfig, validate_unique

# Settings of the machine that a run was on. They are neither stored in a checkpoint nor read from one.
LOCAL_KEYS = (
    "data_root",
    "sources",
    "pretrained_detector",
    "work_dir",
    "load_from",
    "resume",
    "device",
    "launcher",
    "custom_imports",
)
# `derived_values` belongs to a dumped config.py. It would move values to other keys after they were validated.
_IGNORED_KEYS = {*LOCAL_KEYS, "default_scope", "derived_values"}
_SCOPE = "mmdet"
# `roi_layer.type` is an attribute of `mmcv.ops`, not a registered name.
_ROI_LAYER_TYPES = {"RoIAlign", "RoIPool", "DeformRoIPoolPack", "ModulatedDeformRoIPoolPack"}
# Where `pretrained=True` is allowed in a run config: resuming resets it there, so nothing is downloaded.
_PRETRAINED_FLAG_KEYS = {("pretrained",), ("model", "backbone", "pretrained")}
# MMEngine writes keys into a run's config.py unescaped. It gives those with a leading underscore a meaning.
_KEY_PATTERN = re.compile(r"(?!_(base|scope|delete)_$|__)[\w.]+")
# No path separator, file extension, URL scheme, attribute access or call. A dot may be a decimal point.
_WORD_PATTERN = re.compile(r"([\w+-]|(?<=\d)\.(?=\d))+")
# The arguments of a user's class that are taken to name a file.
_FILE_ARGUMENT_PATTERN = re.compile(r"path|file|dir(ectory|s)?(_|$)|url|root|checkpoint|ckpt|weights|config", re.I)
# Stands for a key that the user's config lacks.
_ABSENT = object()

type _Keys = tuple[str | int, ...]


# These name the values that no constructor checks, and that would otherwise fail at the first image.
class _NMSConfig(TypedDict, total=False):
    iou_threshold: float
    max_num: int


class _TestConfig(TypedDict, total=False):
    nms: _NMSConfig
    nms_pre: int
    score_thr: float
    max_per_img: int | None
    min_bbox_size: float
    rcnn: _TestConfig


class _PreprocessorConfig(TypedDict, total=False):
    mean: list[float] | None
    std: list[float] | None
    pad_size_divisor: InputSize


class _ModelConfig(TypedDict):
    type: str
    test_cfg: _TestConfig
    data_preprocessor: NotRequired[_PreprocessorConfig | None]


class _TransformConfig(TypedDict):
    type: str
    size: NotRequired[InputSize | list[InputSize] | None]


class _DetectorConfig(TypedDict):
    model: _ModelConfig
    test_pipeline: Annotated[list[_TransformConfig], msgspec.Meta(min_length=1)]
    classes: ClassNames
    input_size: InputSize


class _StoredMetadata(TypedDict):
    detector: _DetectorConfig
    config: StoredRunConfig
    photo_splits: ImageSplits


def load_detector_config(checkpoint: Checkpoint, path: object, user_cfg: Config | None = None) -> Config:
    """Return a checkpoint's validated detector config.

    Args:
        checkpoint: As `read_checkpoint` returns it.
        path: The checkpoint's name, for error messages.
        user_cfg: The user's own config. Whatever it has under the same key is trusted.

    Returns:
        `model`, `test_pipeline`, `classes` and `input_size`, ready to build, without any source of initial weights.
    """
    detector_config = _remove_initial_weights(_read_metadata(checkpoint, path).detector_config)
    return _validate_config(detector_config, path, user_cfg)


def load_run_config(checkpoint: Checkpoint, path: object, user_cfg: Config | None = None) -> Config:
    """Return the validated config of the run that wrote a checkpoint.

    Args:
        checkpoint: As `read_checkpoint` returns it.
        path: The checkpoint's name, for error messages.
        user_cfg: The user's own config. Whatever it has under the same key is trusted.

    Returns:
        The run's unresolved config, without `LOCAL_KEYS`.
    """
    return _validate_config(_read_metadata(checkpoint, path).run_config, path, user_cfg)


def _read_metadata(checkpoint: Checkpoint, path: object) -> CheckpointMetadata:
    metadata = CheckpointMetadata.from_checkpoint(checkpoint)
    try:
        _validate_builtin_types([metadata.run_config, metadata.detector_config])
        msgspec.convert(metadata.to_dict(), _StoredMetadata)
        validate_unique(metadata.classes)
        _validate_class_count(metadata.detector_config["model"], len(metadata.classes))
    except (ValueError, RecursionError) as error:
        raise InputError(path, f"has invalid metadata: {error}") from None
    return metadata


def _validate_builtin_types(value: Any) -> None:
    """Reject what `torch.load` accepts beyond a config's types, such as bytes, which can be a path."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _validate_builtin_types(item)
        if isinstance(value, dict) and not all(isinstance(key, str | int) for key in value):
            raise ValueError(f"expected strings as a config's keys, got {list(value)}")
    elif not isinstance(value, str | int | float | None):
        raise ValueError(f"expected numbers, strings, lists and dicts in a config, got {type(value).__name__}")


def _validate_class_count(module_config: Any, class_count: int) -> None:
    """Check the heads that output labels, which index `classes`."""
    if isinstance(module_config, list | tuple):
        for stage_config in module_config:
            _validate_class_count(stage_config, class_count)
    elif isinstance(module_config, dict):
        if module_config.get("num_classes", class_count) != class_count:
            raise ValueError(f"num_classes is {module_config['num_classes']!r}, but `classes` has {class_count} names")
        _validate_class_count([module_config.get("roi_head"), module_config.get("bbox_head")], class_count)


def _remove_initial_weights(value: Any) -> Any:
    """Return `value` without `init_cfg` and with `pretrained` off: the checkpoint's own weights replace those."""
    if isinstance(value, list | tuple):
        items = map(_remove_initial_weights, value)
        return list(items) if isinstance(value, list) else tuple(items)
    if not isinstance(value, dict):
        return value
    config = {key: _remove_initial_weights(item) for key, item in value.items() if key != "init_cfg"}
    if config.get("pretrained"):
        config["pretrained"] = False if config["pretrained"] is True else None
    return config


def _validate_config(stored_config: dict[str, Any], path: object, user_cfg: Config | None) -> Config:
    config = {key: value for key, value in stored_config.items() if key not in _IGNORED_KEYS}
    _ConfigValidator(path).validate_dict(config, (), to_builtin_types(user_cfg.to_dict()) if user_cfg else _ABSENT)
    try:
        return Config(config | {"default_scope": _SCOPE})
    except KeyError as error:
        raise InputError(path, f"has an invalid config: {error}") from None


@dataclass(frozen=True)
class _ConfigValidator:
    """Walks a stored config. `keys` lead to the current value, and `trusted` is the user's value at the same keys."""

    path: object

    def validate_dict(self, config: dict[Any, Any], keys: _Keys, trusted: Any) -> None:
        trusted = trusted if isinstance(trusted, Mapping) else {}
        classes = self._resolve_type(config["type"], (*keys, "type"), trusted.get("type")) if "type" in config else []
        if trusted.get("type") != config.get("type"):
            # A value that is harmless to the user's type might not be to another.
            trusted = {}
        known_arguments = {name for cls in classes for name in allow_list.list_arguments(cls)}
        is_user_type = bool(classes) and all(map(allow_list.is_user_class, classes))
        user_arguments = (
            known_arguments.difference(*map(allow_list.list_library_arguments, classes)) if is_user_type else ()
        )

        for key, value in config.items():
            trusted_value = trusted.get(key, _ABSENT)
            if key == "type" or value == trusted_value or (key, value) == ("_scope_", _SCOPE):
                continue
            if not _KEY_PATTERN.fullmatch(str(key)):
                self._reject(keys, f"has the key {key!r}, which is not an argument name")
            if classes and key not in known_arguments and key not in trusted and not is_user_type:
                self._reject((*keys, key), f"is not a known argument of {config['type']}")
            is_pretrained_flag = value is True and (*keys, key) in _PRETRAINED_FLAG_KEYS
            if key in allow_list.LOADING_ARGUMENTS and value and not is_pretrained_flag:
                self._reject((*keys, key), f"is {value!r}, but a checkpoint may not load other files")
            self._validate_value(value, (*keys, key), trusted_value, config.get("type"), key in user_arguments)

    def _validate_value(self, value: Any, keys: _Keys, trusted: Any, owner: str | None, is_user_argument: bool) -> None:
        if isinstance(value, dict):
            self.validate_dict(value, keys, trusted)
        elif isinstance(value, list | tuple):
            trusted_items = dict(enumerate(trusted)) if isinstance(trusted, list | tuple) else {}
            for index, item in enumerate(value):
                self._validate_value(item, (*keys, index), trusted_items.get(index, _ABSENT), owner, is_user_argument)
        elif isinstance(value, str) and value != trusted:
            argument = _get_argument_name(keys)
            if argument in allow_list.TYPE_ARGUMENTS:
                self._resolve_type(value, keys, trusted)
            elif not _is_allowed_string(value, keys, owner, is_user_argument):
                self._reject(keys, f"is {value!r}, but a checkpoint may not name a file, a URL or code")

    def _resolve_type(self, type_name: Any, keys: _Keys, trusted_name: Any) -> list[Any]:
        """Return the classes that `type_name` is registered as, or none for an NMS or RoI operator."""
        if not isinstance(type_name, str):
            self._reject(keys, f"must be a string, got {type_name!r}")
        if type_name == trusted_name:
            return allow_list.find_registered_classes(type_name)
        parent_key = _get_argument_name(keys[:-1])
        operator_names = {"nms": NMS_NAMES, "nms_cfg": NMS_NAMES, "roi_layer": _ROI_LAYER_TYPES}.get(parent_key)
        if operator_names and keys[-1] == "type":
            if type_name not in operator_names:
                self._reject(keys, f"is {type_name!r}, which is not a registered name: {sorted(operator_names)}")
            return []
        classes = allow_list.find_registered_classes(type_name)
        if not classes:
            hint = "if it is your own, pass --import MODULE, or import that module before mmfruit.load"
            raise InputError(
                self.path, f"its {_join_keys(keys)} is {type_name!r}, which is not a registered name; {hint}"
            )
        if not allow_list.is_allowed_type(type_name):
            self._reject(keys, f"is {type_name!r}, which is not an audited type")
        if module_file := _find_unimported_module(type_name):
            self._reject(keys, f"is {type_name!r}, which could import {module_file}")
        return classes

    def _reject(self, keys: _Keys, cause: str) -> NoReturn:
        hint = "to open these weights with your own config, give it to tools/test.py, tools/deploy.py or train --resume"
        raise InputError(self.path, f"its {_join_keys(keys)} {cause}; {hint}")


def _join_keys(keys: _Keys) -> str:
    return ".".join(map(str, keys)) or "config"


def _get_argument_name(keys: _Keys) -> str:
    """Return the last key that is not a list index."""
    return next((key for key in reversed(keys) if isinstance(key, str)), "")


def _is_allowed_string(text: str, keys: _Keys, owner: str | None, is_user_argument: bool) -> bool:
    argument = _get_argument_name(keys)
    is_class_name = argument == "classes" and isinstance(keys[-1], int)
    if is_class_name or keys == ("model_name",):
        return True
    if "metainfo" in keys:
        # `BaseDataset` reads any other string in it as a file.
        return False
    is_word = bool(_WORD_PATTERN.fullmatch(text))
    if is_user_argument:
        is_file = bool(_FILE_ARGUMENT_PATTERN.search(argument)) or Path(text).is_file()
        return not text or ((is_word or _is_timm_architecture(text)) and not is_file)
    if argument == "model_name":
        return _is_timm_architecture(text)
    return not text or (is_word and not allow_list.STRING_ARGUMENTS.isdisjoint({argument, f"{owner}.{argument}"}))


def _is_timm_architecture(text: str) -> bool:
    """Whether `text` is a name such as `resnet50.a1_in1k`, and not a source such as `hf-hub:...` or `local-dir:...`."""
    return bool(re.fullmatch(r"\w+(\.[\w-]+)?", text)) and timm.is_model(text)


def _find_unimported_module(type_name: str) -> str | None:
    """Return the file that `Registry.get` would import if `type_name` were under a key of another registry."""
    if "." in type_name or type_name in sys.modules:
        return None
    module_spec = find_spec(type_name)
    return module_spec.origin if module_spec else None
