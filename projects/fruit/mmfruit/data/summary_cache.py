"""The last `data check` result of each large dataset, which holds until one of its files or this package changes."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from mmfruit.errors import InputError
from mmfruit.utils.atomic_write import write_text
from mmfruit.utils.file_listing import DirectoryListing

# A dataset with fewer files is checked in about a second.
_MIN_FILE_COUNT = 2000
_PACKAGE_DIRECTORY = Path(__file__).parents[1]


class SummaryCache:
    """A file in the user's cache directory. If it cannot be read or written, the dataset is only checked again.

    Args:
        root: The dataset's directory.
        listing: Its files, before they are read.
        group_by: The option that the result depends on.
    """

    def __init__(self, root: Path, listing: DirectoryListing, group_by: str | None) -> None:
        self._path: Path | None = None
        if len(listing.files) < _MIN_FILE_COUNT:
            return
        with suppress(RuntimeError):  # The user has no home directory.
            cache_root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            self._path = cache_root / "mmfruit" / f"check-{_hash_values([root.resolve()])}.json"
        files = listing.files + sorted(map(str, _PACKAGE_DIRECTORY.rglob("*.py")))
        self._key = _hash_values([group_by, listing.aliases, *map(_read_file_state, files)])

    def read(self) -> dict[str, Any] | None:
        """Return the summary that was written for the same files, if there is one."""
        if self._path:
            with suppress(OSError, ValueError, KeyError, TypeError):
                return json.loads(self._path.read_bytes())[self._key]
        return None

    def write(self, summary: dict[str, Any]) -> None:
        """Store `summary` in place of the dataset's previous one."""
        if self._path:
            with suppress(OSError, InputError):
                write_text(self._path, json.dumps({self._key: summary}))


def _read_file_state(path: str) -> str:
    try:
        status = os.stat(path)  # noqa: PTH116  (creating a `Path` takes as long as this call)
    except OSError as error:
        return f"{path} {error.errno}"
    # The change time too, since copying and unpacking tools restore the modification time.
    return f"{path} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _hash_values(values: Iterable[object]) -> str:
    return sha256(os.fsencode("\0".join(map(str, values)))).hexdigest()[:32]
