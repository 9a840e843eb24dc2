"""The files of a study's report, and how each is told from a user's file of the same name."""

from pathlib import Path

from mmfruit.utils.output_guard import validate_output_file
from mmfruit.visualization.plot_files import validate_plot_files

PLOTS_FILE_NAME = "plots.png"
# Text that every release has written into each of the other files.
_MARKERS = {
    "report.html": '<h2>Plots</h2><img alt="Four plots"',
    "report.md": "![Accuracy against speed, precision and recall, loss and val AP50](plots.png)",
    "report.tex": r"% For \input. Needs \usepackage{booktabs}.",
    "rows.csv": "\N{BYTE ORDER MARK}row,seeds,starts from,input,NMS,still improving,",
    "claims.csv": "\N{BYTE ORDER MARK}row,beats,on,paper,difference,margin,verdict,note",
}


def validate_report_paths(study_dir: Path, overwrite: bool) -> None:
    """Raise `InputError` if writing the report would replace a file that is not an earlier report's.

    Args:
        study_dir: The study's directory.
        overwrite: Allow replacing any file, as `--overwrite` does.
    """
    for file_name in _MARKERS:
        validate_output_file(study_dir / file_name, _has_marker, overwrite)
    validate_plot_files(study_dir / PLOTS_FILE_NAME, overwrite)


def _has_marker(path: Path) -> bool:
    return _MARKERS[path.name].encode() in path.read_bytes()
