"""The result of `data check`, as text. It needs no NumPy, so that a cached result prints at once."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from mmfruit.utils.table import format_table

# The keys of `box_sides`, and their percentiles.
SIZE_PERCENTILES = {"smallest": 0, "median": 50, "largest": 100}
# A note that applies to more files than this names the first ones, and counts the others.
_MAX_FILES_PER_NOTE = 3
# The text lists this many suspects at most.
_MAX_LISTED_SUSPECTS = 20
# The text and the page omit suspects with a lower score.
_MIN_SHOWN_SCORE = 0.25


def build_count_rows(summary: dict[str, Any]) -> list[list[str]]:
    """Return the table of image and box counts in `summary`, with its header row."""
    image_counts = summary["splits"]
    rows = [
        ["", *image_counts, "all", *(f"{key} px" for key in SIZE_PERCENTILES)],
        ["images", *image_counts.values(), summary["images"], *[""] * len(SIZE_PERCENTILES)],
    ]
    for name, box_count in summary["boxes"].items():
        split_counts = [summary["boxes_by_split"][split][name] for split in image_counts]
        percentiles = summary["box_sides"].get(name)
        size_cells = [f"{percentiles[key]:.0f}" if percentiles else "-" for key in SIZE_PERCENTILES]
        rows.append([name, *split_counts, box_count, *size_cells])
    return [list(map(str, row)) for row in rows]


def build_statistic_rows(summary: dict[str, Any]) -> list[list[str]]:
    """Return the other statistics in `summary`, as rows of a name and a value."""
    return [
        ["split", "assigned here" if summary["split_was_made"] else "declared by the dataset"],
        ["background images", str(summary["background_images"])],
        ["images grouped with another", str(summary["copies"])],
        ["difficult or crowd boxes", str(summary["ignored_boxes"])],
        ["problems", str(len(summary["problems"]))],
    ]


def format_summary(summary: dict[str, Any]) -> str:
    """Return `summary` as the text that `data check` prints."""
    sections = [
        format_table(build_count_rows(summary)),
        format_table(build_statistic_rows(summary)),
        _format_issues(summary["problems"]),
    ]
    if "suspects" in summary:
        sections.append(_format_suspects(summary))
    return "\n\n".join(filter(None, sections))


def select_shown_suspects(summary: dict[str, Any], max_count: int) -> tuple[list[dict[str, Any]], str]:
    """Return the first `max_count` of the suspects in `summary` that are worth a look, and a sentence on them."""
    suspects = [suspect for suspect in summary["suspects"] if suspect["score"] >= _MIN_SHOWN_SCORE]
    heading = f"{len(suspects)} suspected label {'error' if len(suspects) == 1 else 'errors'}"
    heading += f" with a score of {_MIN_SHOWN_SCORE} or more"
    if len(suspects) > max_count:
        heading += f"; these are the first {max_count}, and --json lists all"
    return suspects[:max_count], heading


def describe_suspect(suspect: dict[str, Any]) -> str:
    """Return the kind and the classes of an entry of `suspects`."""
    descriptions = {
        "missing_box": "missing box of {suggested_label}",
        "wrong_class": "wrong class: {label} looks like {suggested_label}",
        "loose_box": "loose box of {label}",
    }
    return descriptions[suspect["kind"]].format_map(suspect)


def format_box(box: Sequence[float]) -> str:
    """Return the x0, y0, x1, y1 of `box` in whole pixels."""
    return f"[{', '.join(f'{coordinate:.0f}' for coordinate in box)}]"


def _format_suspects(summary: dict[str, Any]) -> str:
    suspects, heading = select_shown_suspects(summary, _MAX_LISTED_SUSPECTS)
    lines = [
        f"{suspect['score']:.2f}  {suspect['image']} {format_box(suspect['box'])}: {describe_suspect(suspect)}"
        for suspect in suspects
    ]
    return "\n".join([heading, *lines])


def _format_issues(issues: list[dict[str, Any]]) -> str:
    """Format one line for each error and failure, and one for each distinct note."""
    lines = []
    files_by_note = defaultdict(list)
    for issue in issues:
        if issue["level"] == "note":
            location = f"{issue['file']} {format_box(issue['box'])}" if "box" in issue else issue["file"]
            files_by_note[issue["message"]].append(location)
        else:
            lines.append("{level}: {file}: {message}".format_map(issue))
    for message, files in files_by_note.items():
        file_list = ", ".join(files[:_MAX_FILES_PER_NOTE])
        if len(files) > _MAX_FILES_PER_NOTE:
            file_list += f", ... ({len(files)} files; --json lists all)"
        lines.append(f"note: {file_list}: {message}")
    return "\n".join(lines)
