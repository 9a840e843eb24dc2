"""MMDeploy's function rewriter scans the whole heap once per rewritten function, and reads the source of the whole call
stack once per call. Together those take most of the time of a small model's export.
"""

import gc
import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

# By the `id` of a function: that function, its replacement, and the dict keys under which it stays.
type _Replacements = dict[int, tuple[Any, Any, tuple[str, ...]]]


def _get_frame_function(depth: int = 1) -> Any:
    frame = sys._getframe(depth)
    return frame.f_globals[frame.f_code.co_name]


def _replace_references(replacements: _Replacements) -> None:
    """Replace each function in every list and dict that holds it, with one scan of the heap."""
    for container in gc.get_referrers(*(function for function, _, _ in replacements.values())):
        if not isinstance(container, dict | list):
            continue
        for key, value in list(container.items() if isinstance(container, dict) else enumerate(container)):
            if id(value) in replacements:
                _, new_function, ignored_keys = replacements[id(value)]
                if key not in ignored_keys:
                    container[key] = new_function


def apply_patch() -> None:
    module: Any = import_module("mmdeploy.core.rewriters.function_rewriter")
    pending: _Replacements = {}

    def defer_replacement(function: Any, new_function: Any, ignore_refs: Any, ignore_keys: tuple[str, ...]) -> None:
        pending[id(function)] = (function, new_function, ignore_keys)

    def flush_after(method: Callable[..., None]) -> Callable[..., None]:
        @wraps(method)
        def call_and_flush(*args: Any, **kwargs: Any) -> None:
            try:
                method(*args, **kwargs)
            finally:
                _replace_references(pending)
                pending.clear()

        return call_and_flush

    module.get_frame_func = _get_frame_function
    module._replace_all_obj = defer_replacement
    module.FunctionRewriter.enter = flush_after(module.FunctionRewriter.enter)
    module.FunctionRewriter.exit = flush_after(module.FunctionRewriter.exit)
