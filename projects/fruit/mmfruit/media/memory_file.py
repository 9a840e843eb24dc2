"""The content of a file, in memory."""

from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Literal, override


@dataclass(frozen=True)
class MemoryFile:
    """Bytes with the reading methods of a `Path`, so that one decoder serves both.

    Args:
        content: The file's bytes.
        name: What an error message calls the file.
    """

    content: bytes = field(repr=False)
    name: str = "image bytes"

    def open(self, _mode: Literal["rb"]) -> BytesIO:
        """Return a new file object at the start of `content`."""
        return BytesIO(self.content)

    def read_bytes(self) -> bytes:
        """Return `content`."""
        return self.content

    @override
    def __str__(self) -> str:
        return self.name


type ImageFile = Path | MemoryFile
