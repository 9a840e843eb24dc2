"""Validating and applying `--cfg-options`. MMEngine merges a misspelled key without an error."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from mmengine import Config, DictAction
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from mmfruit.engine.config.allow_list import list_constructor_arguments, list_registries
from mmfruit.errors import InputError

# By an entry's name, the keys that it accepts although no constructor declares them.
_UNDECLARED_KEYS = {
    "dist_cfg": {"port", "timeout"},
    "nms": {"class_agnostic", "max_num", "split_thr", "score_threshold"},
    "randomness": {"deterministic", "diff_rank_seed"},
    "optim_wrapper": {"constructor", "paramwise_cfg"},
}
# Entries that are passed on as keyword arguments, so that a wrong key fails in the callee.
_FREE_FORM_ENTRIES = {"clip_grad"}
# The types of value that a string cannot replace, and how an error describes each.
_NON_STRING_TYPES = ((bool, "True or False"), (int | float, "a number"), (dict, "a key below it"))


def parse_options(pairs: Sequence[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` arguments, with MMEngine's syntax for lists and numbers, into values by dotted key."""
    options = {}
    for pair in pairs:
        key, separator, value = pair.partition("=")
        if not separator:
            raise InputError(f"--cfg-options {pair}", "expected KEY=VALUE")
        try:
            options[key] = DictAction._parse_iterable(value)
        except AssertionError:
            raise InputError(f"--cfg-options {pair}", "its brackets do not match") from None
    return options


def apply_options(cfg: Config, options: Mapping[str, Any]) -> None:
    """Merge `options` into `cfg`.

    Args:
        cfg: The config to change in place.
        options: Values by dotted key. A key must exist in `cfg`, or be an argument of the class of its entry.
    """
    # A new `type` is applied first, because it determines which other keys its entry accepts.
    for key in sorted(options, key=lambda key: not key.endswith(".type")):
        _validate_value(key, options[key], _get_current_value(cfg, key))
        cfg.merge_from_dict({key: options[key]})


def _get_current_value(cfg: Config, key: str) -> Any:
    """Return the value of the dotted `key`, or None if it is valid but unset."""
    parts = key.split(".")
    node: Any = cfg
    for depth, part in enumerate(parts):
        if isinstance(node, list) and part.isdigit() and int(part) < len(node):
            node = node[int(part)]
            continue
        entry_name = parts[depth - 1] if depth else ""
        accepted_keys = _list_accepted_keys(node, entry_name) if isinstance(node, Config | dict) else set()
        # An optional entry that the config omits can be added by its `type`.
        is_new_entry = node is None and (part == "type" or entry_name in _FREE_FORM_ENTRIES)
        if part not in accepted_keys and not is_new_entry:
            cause = "no such key"
            if suggestions := get_close_matches(part, accepted_keys):
                parts[depth] = suggestions[0]
                cause += f"; did you mean {'.'.join(parts)}?"
            raise InputError(f"--cfg-options {key}", cause)
        node = node.get(part) if node else None
    return node


def _validate_value(key: str, value: Any, current_value: Any) -> None:
    source = f"--cfg-options {key}"
    parts = key.split(".")
    if parts[-1] == "type" and "nms" not in parts and not _find_registered_classes(str(value)):
        raise InputError(source, f"{value!r} is not a registered name")
    for value_type, expected in _NON_STRING_TYPES:
        if isinstance(current_value, value_type) and isinstance(value, str):
            raise InputError(source, f"expected {expected}, got {value!r}")


def _list_accepted_keys(entry: Config | dict[str, Any], entry_name: str) -> set[str]:
    if isinstance(entry, Config):
        classes = [Runner]
    elif entry_name.endswith("_dataloader"):
        classes = [DataLoader]
    else:
        classes = _find_registered_classes(entry["type"]) if "type" in entry else []
    arguments = [name for entry_class in classes for name in list_constructor_arguments(entry_class)]
    return {*entry, *_UNDECLARED_KEYS.get(entry_name, ()), *arguments}


def _find_registered_classes(name: str) -> list[type]:
    return list(filter(None, (registry.get(name) for registry in list_registries())))
