from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from mmfruit.errors import InputError
from mmfruit.visualization.plot_files import COLUMN_WIDTH, is_own_plot, open_figure, validate_plot_files
from mmfruit.visualization.plots import plot_confusion, pool_confusion_classes

CLASS_NAMES = [f"variety {index}" for index in range(300)]


def test_plot_confusion_draws_bounded_number_of_counts(monkeypatch):
    text_counts = []

    def record_text_count(figure, path, **options):
        text_counts.append(len(figure.axes[0].texts))
        if isinstance(path, Path):
            path.touch()

    monkeypatch.setattr(Figure, "savefig", record_text_count)
    plot_confusion(np.ones((301, 301), int), CLASS_NAMES, Path("confusion.png"))
    assert 0 < text_counts[0] < 25**2


def test_pool_confusion_classes_keeps_total_and_confused_classes():
    confusion = np.diag([*[5] * 300, 0])
    confusion[290, 120] = 7
    confusion[250, -1] = 3
    pooled, names = pool_confusion_classes(confusion, CLASS_NAMES)
    assert pooled.sum() == confusion.sum()
    assert pooled[names.index("variety 290"), names.index("variety 120")] == 7
    assert pooled[names.index("variety 250"), -1] == 3
    assert names[-1] == "277 other classes"


def test_open_figure_writes_vector_files_at_column_width_and_detects_edits():
    with open_figure(Path("plot.png"), COLUMN_WIDTH, 1) as figure:
        figure.text(0.5, 0.5, "$x^$")
    assert b"/MediaBox [ 0 0 252 72 ]" in Path("plot.pdf").read_bytes()
    assert b"/Type3" not in Path("plot.pdf").read_bytes()
    assert sorted(path.name for path in filter(is_own_plot, Path().iterdir())) == ["plot.pdf", "plot.png", "plot.svg"]
    Path("plot.svg").write_bytes(Path("plot.svg").read_bytes().replace(b"#ffffff", b"#eeeeee"))
    with pytest.raises(InputError, match=r"plot\.svg"):
        validate_plot_files(Path("plot.png"))


def test_is_own_plot_accepts_plot_of_release_0_3():
    Figure((1, 1)).savefig("plot.png", dpi=130)
    assert is_own_plot(Path("plot.png"))
