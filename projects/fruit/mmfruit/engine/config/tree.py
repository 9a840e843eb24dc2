"""Traversing a config, and matching its entries by class."""

import inspect
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any

from mmdet import registry as mmdet_registry
from mmengine import Config, Registry

REGISTRIES = [member for member in vars(mmdet_registry).values() if isinstance(member, Registry)]


def iter_config_dicts(node: Any) -> Iterator[dict[str, Any]]:
    """Yield every dict in the tree below `node`, parents first."""
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    if isinstance(node, list | tuple):
        for child in node:
            yield from iter_config_dicts(child)


def index_config_dicts(node: Any, by_type: bool = False, prefix: str = "") -> dict[str, Any]:
    """Return every dict in the tree below `node`, by its key prefix, such as `model.neck.`.

    Args:
        node: A config, or a part of one.
        by_type: Name a list's items by their `type` instead of their index, which an insertion would change.
        prefix: The key prefix of `node`.
    """
    if isinstance(node, Config | dict):
        index = {prefix: node}
        children = list(node.items())
    elif isinstance(node, list | tuple):
        index = {}
        children = list(_name_by_type(node) if by_type else enumerate(node))
    else:
        return {}
    for name, child in children:
        index |= index_config_dicts(child, by_type, f"{prefix}{name}.")
    return index


def _name_by_type(items: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    occurrences: Counter[str] = Counter()
    for item in items:
        name = str(item.get("type", "item")) if isinstance(item, dict) else "item"
        occurrences[name] += 1
        yield (name if occurrences[name] == 1 else f"{name}#{occurrences[name]}"), item


def set_defaults(entry: dict[str, Any], **values: Any) -> None:
    """Copy each of `values` into `entry`, where that key is absent or None."""
    for key, value in values.items():
        if entry.get(key) is None:
            entry[key] = deepcopy(value)


def get_entry_class(entry: Mapping[str, Any], registry: Registry) -> type | None:
    """Return the class that the `type` of `entry` names in `registry` or its root, or None if there is none."""
    entry_type = entry.get("type")
    if isinstance(entry_type, str) and "." in entry_type:
        entry_type = registry.get(entry_type)
    elif isinstance(entry_type, str):
        # `Registry.get` would try to import an unknown name, such as `nms`, as a module.
        entry_type = registry.module_dict.get(entry_type) or registry.root.module_dict.get(entry_type)
    return entry_type if inspect.isclass(entry_type) else None


def is_entry_of(entry: Mapping[str, Any], registry: Registry, base: type | tuple[type, ...]) -> bool:
    """Return whether `entry` builds `base` or a subclass of it, under whatever name that is registered."""
    entry_class = get_entry_class(entry, registry)
    return entry_class is not None and issubclass(entry_class, base)


def find_entries(node: Any, registry: Registry, base: type | tuple[type, ...]) -> list[dict[str, Any]]:
    """Return the dicts below `node` that build `base` or a subclass of it."""
    return [entry for entry in iter_config_dicts(node) if is_entry_of(entry, registry, base)]
