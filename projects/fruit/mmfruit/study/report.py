"""A study's report, as Markdown, LaTeX, CSV and one HTML page."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from io import BytesIO, StringIO
from pathlib import Path
from string.templatelib import Template

from PIL import Image
from tabulate import LATEX_ESCAPE_RULES, tabulate

from mmfruit.study.config import Study
from mmfruit.study.plots import plot_study
from mmfruit.study.report_files import PLOTS_FILE_NAME, validate_report_paths
from mmfruit.study.results import RunResult
from mmfruit.study.significance import evaluate_claims, group_by_row
from mmfruit.study.storage import DRAWN_DIRECTORY, get_work_dir
from mmfruit.study.tables import CLAIMS_TITLE, Table, build_claims_csv, build_notes, build_rows_csv, build_tables
from mmfruit.utils.atomic_write import write_text
from mmfruit.utils.csv_writer import escape_formula
from mmfruit.utils.html import render_document, render_table_rows, to_data_url
from mmfruit.utils.table import format_table

# The long edge of a test image in the HTML page, in pixels.
_MAX_EMBEDDED_SIZE = 640
_STYLE = """
img { width: 100% } td { overflow-wrap: normal } .numbers td + td { white-space: nowrap } section { overflow-x: auto }
"""
# What LaTeX would misread or reject, and `tabulate` does not escape.
_EXTRA_LATEX_ESCAPES = {"|": r"\textbar{}", "[": "{[}", "*": "{*}", "±": r"$\pm$", "†": r"$\dagger$"}


def write_report(
    study: Study, results_by_path: Mapping[Path, RunResult], study_dir: Path, overwrite: bool = False
) -> str:
    """Write the report in every format.

    Args:
        study: The study.
        results_by_path: Its finished runs, by row file.
        study_dir: The directory to write into.
        overwrite: Allow replacing files that are not an earlier report's.

    Returns:
        The report as plain text.
    """
    validate_report_paths(study_dir, overwrite)
    results = group_by_row(study, results_by_path.values())
    claim_results = evaluate_claims(study, results)
    tables = build_tables(study, results, claim_results)
    notes = build_notes(study, results)
    plots_path = study_dir / PLOTS_FILE_NAME
    plot_study(study, results, plots_path)
    write_text(study_dir / "report.md", _render_markdown(study.name, notes, tables))
    write_text(study_dir / "report.tex", _render_latex(notes, tables))
    _write_csv(study_dir / "rows.csv", build_rows_csv(results))
    _write_csv(study_dir / "claims.csv", build_claims_csv(claim_results))
    body = _render_html_body(notes, tables, plots_path, _render_image_grids(study, results_by_path))
    write_text(study_dir / "report.html", render_document(study.name, _STYLE, body))
    return "\n\n".join([*map(format_table, tables.values()), "\n".join(notes)])


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def escape_markdown(text: str) -> str:
    """Return `text` as one line that Markdown shows literally."""
    return re.sub(r"([\\`*_\[\]<>|&~$#!])", r"\\\1", _collapse_whitespace(text))


def format_markdown_table(table: Table) -> str:
    """Format a table as GitHub-flavored Markdown.

    Args:
        table: The header and the rows, unescaped.

    Returns:
        The Markdown source.
    """
    cells = [[escape_markdown(cell) for cell in row] for row in table]
    return tabulate(cells, headers="firstrow", tablefmt="github", disable_numparse=True)


def _render_markdown(title: str, notes: Sequence[str], tables: Mapping[str, Table]) -> str:
    blocks = [f"# {escape_markdown(title)}", *map(escape_markdown, notes)]
    for heading, table in tables.items():
        blocks += [f"## {heading}", format_markdown_table(table)]
    blocks.append(f"![Accuracy against speed, precision and recall, loss and val AP50]({PLOTS_FILE_NAME})")
    return "\n\n".join(blocks) + "\n"


def _format_latex_table(table: Table, caption: str) -> str:
    cells = [[_collapse_whitespace(cell) for cell in row] for row in table]
    alignment = "left" if caption == CLAIMS_TITLE else "right"
    tabular = tabulate(
        cells, "firstrow", "latex_booktabs", disable_numparse=True, colglobalalign=alignment, colalign=["left"]
    )
    escaped_tabular = tabular.translate(str.maketrans(_EXTRA_LATEX_ESCAPES))
    return "\n".join([rf"\begin{{table}}\centering\small\caption{{{caption}}}", escaped_tabular, r"\end{table}"])


def _render_latex(notes: Sequence[str], tables: Mapping[str, Table]) -> str:
    escapes = str.maketrans(LATEX_ESCAPE_RULES | _EXTRA_LATEX_ESCAPES)
    blocks = [r"% For \input. Needs \usepackage{booktabs}."]
    blocks += [_collapse_whitespace(note).translate(escapes) for note in notes]
    blocks += [_format_latex_table(table, caption) for caption, table in tables.items()]
    return "\n\n".join(blocks) + "\n"


def _write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    buffer = StringIO()
    escaped_rows = ([escape_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(buffer, lineterminator="\n").writerows(escaped_rows)
    # Excel reads UTF-8 only after a byte-order mark.
    write_text(path, "\N{BYTE ORDER MARK}" + buffer.getvalue())


def _render_image_grids(study: Study, results_by_path: Mapping[Path, RunResult]) -> list[Template]:
    """Render one grid per test image, with the detections of each row's first seed that was run in this directory."""
    row_names = list(study.rows)
    ordered_results = sorted(results_by_path.items(), key=lambda item: (row_names.index(item[1].row), item[1].seed))
    directories_by_row: dict[str, Path] = {}
    for result_path, result in ordered_results:
        directory = get_work_dir(result_path) / DRAWN_DIRECTORY
        if directory.is_dir():
            directories_by_row.setdefault(result.row, directory)

    file_names = {path.name for directory in directories_by_row.values() for path in directory.glob("[!.]*")}
    grids = []
    for image_number, file_name in enumerate(sorted(file_names), 1):
        cells = [
            t'<figure><img alt="" src="{_embed_image(directory / file_name)}"><figcaption>{row}</figcaption></figure>'
            for row, directory in directories_by_row.items()
            if (directory / file_name).exists()
        ]
        grids.append(t'<h2>Test image {image_number}</h2><div class="grid">{cells}</div>\n')
    return grids


def _embed_image(image_path: Path) -> str:
    with Image.open(image_path) as image, BytesIO() as buffer:
        image.thumbnail((_MAX_EMBEDDED_SIZE, _MAX_EMBEDDED_SIZE))
        image.save(buffer, "JPEG")
        return to_data_url(buffer.getvalue(), "jpeg")


def _render_html_body(
    notes: Sequence[str], tables: Mapping[str, Table], plots_path: Path, image_grids: list[Template]
) -> Template:
    paragraphs = [t"<p>{note}</p>" for note in notes]
    sections = [
        t'<h2>{title}</h2><section><table class="{"" if title == CLAIMS_TITLE else "numbers"}">'
        t"{render_table_rows(table[:1], 'th')}{render_table_rows(table[1:])}</table></section>\n"
        for title, table in tables.items()
    ]
    plots = t'<h2>Plots</h2><img alt="Four plots" src="{to_data_url(plots_path.read_bytes(), "png")}">'
    return t"{paragraphs}{sections}{plots}{image_grids}"
