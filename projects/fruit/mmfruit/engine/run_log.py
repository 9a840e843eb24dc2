"""A runner's log file."""

import logging
from logging.handlers import MemoryHandler
from pathlib import Path

# MMEngine's default handler uses the locale's encoding. Without a size limit, this one never rotates.
FILE_HANDLER_CFG = {"type": "RotatingFileHandler", "encoding": "utf-8", "errors": "backslashreplace", "delay": True}


class DeferredFileHandler(MemoryHandler):
    """Buffers records until `open`, so that building a runner writes to no log file.

    Args:
        file_handler: A handler that has not opened its file yet.
    """

    def __init__(self, file_handler: logging.FileHandler) -> None:
        # A `MemoryHandler` keeps its records for as long as it has no target.
        super().__init__(capacity=1)
        self.file_handler = file_handler
        self.setLevel(file_handler.level)

    def open(self, path: Path | None = None) -> None:
        """Append the buffered and all later records to `path`, by default the file handler's own."""
        if path:
            self.file_handler.close()
            self.file_handler.baseFilename = str(path.absolute())
        self.setTarget(self.file_handler)
        self.flush()
