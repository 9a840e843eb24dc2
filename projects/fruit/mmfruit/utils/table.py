"""Text tables for a terminal."""

from collections.abc import Sequence


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Align cells in columns: the first to the left, and the others to the right.

    Args:
        rows: The cells of each row, including any header. They stay text even if they look like numbers.

    Returns:
        The table, with no trailing newline.
    """
    # Imported here because it takes as long as the rest of `mmfruit --help`.
    from tabulate import tabulate

    if not rows:
        return ""
    alignments = ["left"] + ["right"] * (len(rows[0]) - 1)
    return tabulate(rows, tablefmt="plain", colalign=alignments, disable_numparse=True, preserve_whitespace=True)
