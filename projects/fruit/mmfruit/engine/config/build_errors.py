"""Reporting a config that cannot be built as an `InputError` that names the key."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from traceback import walk_tb
from typing import Any

from mmengine import Config
from torch import nn

from mmfruit.engine.config.tree import index_config_dicts
from mmfruit.errors import InputError


@contextmanager
def translate_build_errors(cfg: Config, source: object = "config") -> Iterator[None]:
    """Raise an `InputError` for any error in building the entries of `cfg`.

    Args:
        cfg: The config whose entries the block builds.
        source: What the error names, before the key.
    """
    try:
        yield
    except InputError, OSError:  # These already name their source.
        raise
    except Exception as error:  # A constructor can raise anything.
        key = _find_failed_key(cfg, error)
        subject = f"{key} cannot be built" if key else "cannot be built"
        raise InputError(source, f"{subject}: {_describe_error(error)}") from error


def _describe_error(error: Exception) -> str:
    if isinstance(error, KeyError) and " registry" in str(error):
        # MMEngine's message goes on with advice that does not apply here.
        cause = str(error.args[0]).partition(". Please")[0]
        return f"{cause}; check the name, or pass --import MODULE for a class of your own"
    return f"{type(error).__name__}: {error}"


def _list_frame_variables(error: Exception, name: str) -> list[Any]:
    """Return the value of the local variable `name` in each frame of the traceback, innermost first."""
    return [frame.f_locals.get(name) for frame, _ in walk_tb(error.__traceback__)][::-1]


def _find_failed_key(cfg: Config, error: Exception) -> str | None:
    entries = index_config_dicts(cfg)
    # Each of MMEngine's and MMCV's build functions has the entry that it builds in a parameter `cfg`.
    for failed_entry in _list_frame_variables(error, "cfg"):
        if not (isinstance(failed_entry, Mapping) and "type" in failed_entry):
            continue
        # A parent may have added arguments to the entry, so the closest one of that type is taken.
        match_counts = {
            prefix: sum(repr(failed_entry.get(key)) == repr(value) for key, value in entry.items())
            for prefix, entry in entries.items()
            if entry.get("type") == failed_entry["type"]
        }
        if match_counts:
            return max(match_counts, key=match_counts.__getitem__).removesuffix(".")
    return None


def translate_forward_error(error: Exception, model: nn.Module, source: object = "config") -> InputError | None:
    """Return an `InputError` that names the layer of `model` that raised `error`, or None if no layer did."""
    layer_names = {id(layer): name for name, layer in model.named_modules(prefix="model")}
    for owner in _list_frame_variables(error, "self"):
        if id(owner) in layer_names:
            return InputError(source, f"{layer_names[id(owner)]} fails on the first batch: {_describe_error(error)}")
    return None
