"""Recursive file listing that follows directory links, and lists each directory once."""

import os
from collections import deque
from pathlib import Path
from typing import NamedTuple

from mmfruit.errors import InputError

# Operating system metadata.
IGNORED_DIRECTORY_NAMES = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN"})


class DirectoryListing(NamedTuple):
    """The result of `scan_directory`.

    Args:
        files: The files' paths, sorted. They are strings, because a `Path` takes longer to create than to list.
        aliases: For each further path to a directory, the path under which its files are listed.
    """

    files: list[str]
    aliases: dict[Path, Path]


def list_files(directory: Path) -> list[Path]:
    """Return the files below `directory`, sorted, without hidden files and operating system metadata."""
    return list(map(Path, scan_directory(directory).files))


def scan_dataset(root: Path) -> DirectoryListing:
    """Return `scan_directory` of the dataset at `root`, and raise `InputError` if that is not a directory."""
    if not root.is_dir():
        raise InputError(root, "expected a directory, got a file" if root.exists() else "no such directory")
    return scan_directory(root)


def scan_directory(root: Path) -> DirectoryListing:
    """List the files below `root`. A directory with several paths is listed under the one with the fewest links."""
    listing = DirectoryListing([], {})
    listed_paths: dict[Path, Path] = {}
    # Subdirectories enter on the left and links on the right, so links are followed last.
    pending = deque([os.fspath(root)])
    while pending:
        # As text, because a `Path` would drop the `./` of only some files, and so change their order.
        directory_text = pending.popleft()
        directory = Path(directory_text)
        real_path = directory.resolve()
        if real_path in listed_paths:
            listing.aliases[directory] = listed_paths[real_path]
            continue
        listed_paths[real_path] = directory
        for entry in _list_visible_entries(directory_text):
            if not entry.is_symlink():
                if entry.is_dir():
                    pending.appendleft(entry.path)
                elif entry.is_file():  # Reading a named pipe would block.
                    listing.files.append(entry.path)
            elif not (link := Path(entry)).is_dir():
                listing.files.append(entry.path)
            elif not real_path.is_relative_to(link.resolve()):  # A link to an ancestor would add unrelated files.
                pending.append(entry.path)
    listing.files.sort()
    return listing


def _list_visible_entries(directory: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(directory) as iterator:
            entries = sorted(iterator, key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(Path(directory), str(error.strerror)) from None
    return [entry for entry in entries if not entry.name.startswith(".") and entry.name not in IGNORED_DIRECTORY_NAMES]
