"""Progress bars on standard error."""

import sys
from collections.abc import Iterable
from threading import RLock
from typing import Any

from tqdm import tqdm


class _ProgressBar(tqdm):
    # tqdm's default is a multiprocessing lock, whose resource tracker prints a warning after a kill.
    _lock = RLock()


def create_progress_bar(items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """Create a progress bar that stays hidden during short work, and updates a log file twice a minute.

    Args:
        items: The iterable to wrap, or None for a bar that is updated manually.
        **options: Keyword arguments of `tqdm`.

    Returns:
        The bar.
    """
    is_terminal = sys.stderr.isatty()
    delay_seconds = 2 if is_terminal else 10
    update_seconds = 0.2 if is_terminal else 30
    return _ProgressBar(items, delay=delay_seconds, mininterval=update_seconds, dynamic_ncols=True, **options)
