"""Reversing propagation, so that a changed top-level setting takes effect on a resolved config too.

A dumped config lists each key that propagation set, with a checksum of the value. A value that still has that
checksum is derived again for the next run. Any other value is the user's, and stays.
"""

import json
import zlib
from copy import deepcopy
from typing import Any

from mmengine import Config

from mmfruit.engine.config.tree import index_config_dicts, iter_config_dicts

# By key: the value's checksum, or None to match any value; then the unresolved value, if the key existed.
type DerivedValues = dict[str, tuple[Any, ...]]

DERIVED_VALUES_KEY = "derived_values"


def compute_checksum(value: Any) -> str:
    """Return eight hexadecimal digits that depend on `value`, but not on key order or on tuple versus list."""
    return f"{zlib.crc32(json.dumps(value, sort_keys=True, default=str).encode()):08x}"


def find_derived_values(unresolved: Config, resolved: Config) -> DerivedValues:
    """Return the keys that were added to `unresolved`, or changed in it, to give `resolved`."""
    original_entries = index_config_dicts(unresolved, by_type=True)
    derived_values: DerivedValues = {}
    for prefix, entry in index_config_dicts(resolved, by_type=True).items():
        original = original_entries.get(prefix)
        if original is None:
            continue
        for key, value in entry.items():
            if key not in original:
                derived_values[prefix + key] = (compute_checksum(value),)
            elif value != original[key] and not _has_entries(original[key]):
                derived_values[prefix + key] = (compute_checksum(value), original[key])
    return derived_values


def _has_entries(value: Any) -> bool:
    return next(iter_config_dicts(value), None) is not None


def remove_derived_values(cfg: Config) -> Config:
    """Return an unresolved copy of `cfg`, which may be a dumped config or inherit from one."""
    cfg = deepcopy(cfg)
    derived_values = cfg.pop(DERIVED_VALUES_KEY, None) or {}
    entries = index_config_dicts(cfg, by_type=True)
    # Innermost first: the checksum of a dataset's pipeline is that of the unresolved pipeline.
    for path in sorted(derived_values, key=len, reverse=True):
        checksum, *original = derived_values[path]
        key = path.rpartition(".")[2]
        entry = entries.get(path.removesuffix(key), {})
        if key not in entry or checksum not in {None, compute_checksum(entry[key])}:
            continue
        if original:
            entry[key] = original[0]
        else:
            entry.pop(key)
    return cfg
