"""The exception that is reported to users without a traceback."""

from typing import override


class InputError(Exception):
    """Input that cannot be used.

    Args:
        source: The file, directory or option at fault.
        cause: What is wrong with it, and what was expected.
    """

    def __init__(self, source: object, cause: str) -> None:
        super().__init__(str(source), cause)
        self.source = str(source)
        self.cause = cause

    @override
    def __str__(self) -> str:
        return " ".join(f"{self.source}: {self.cause}".splitlines())
