"""Findings about a dataset."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Self

from mmfruit.errors import InputError
from mmfruit.utils.logging import logger


class Severity(IntEnum):
    """The effect of an issue. The lowercase names are the `level` values of `data check --json`."""

    # Handled as the message says.
    NOTE = 0
    # One image is unusable, and the others are used.
    FAILED = 1
    # Annotations are unreadable or ambiguous.
    ERROR = 2


@dataclass(frozen=True, slots=True)
class DatasetIssue:
    """A finding about one file.

    Args:
        file: The file or directory concerned.
        message: The cause, and what was done about it.
        level: The severity.
        kind: A key shared by issues that are logged as one line although their messages differ.
        box: The x0, y0, x1, y1 of the box concerned, if `file` is its image.
    """

    file: Path
    message: str
    level: Severity = Severity.NOTE
    kind: str | None = None
    box: tuple[float, ...] | None = None

    @classmethod
    def from_error(cls, error: InputError) -> Self:
        """Return the issue for an image that is skipped because of `error`."""
        return cls(Path(error.source), f"{error.cause}; left out", Severity.FAILED)

    def __str__(self) -> str:
        return f"{self.file}: {self.message}"


def report_issues(issues: Iterable[DatasetIssue]) -> None:
    """Log `issues`. Those of one `kind`, and notes with the same message, are one line with a count."""
    issues_by_key: dict[object, list[DatasetIssue]] = defaultdict(list)
    for issue in issues:
        default_key = issue.message if issue.level == Severity.NOTE else issue
        issues_by_key[issue.kind or default_key].append(issue)
    for first, *others in issues_by_key.values():
        suffix = f" (and {len(others)} more like it: see `mmfruit data check`)" if others else ""
        logger.warning("%s%s", first, suffix)
