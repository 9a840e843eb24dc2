"""The figure of one image: a panel with the detections, and one for each heatmap."""

from collections.abc import Sequence
from math import ceil
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Rectangle

from mmfruit.explain.base_explainer import Explanation
from mmfruit.structures.detections import Detections
from mmfruit.visualization.fonts import select_font
from mmfruit.visualization.plot_files import COLUMN_WIDTH, PAGE_WIDTH, open_figure

# Its lightness rises steadily, so it reads the same in grayscale and with any color blindness.
_COLORMAP = "inferno"
# The opacity of a heatmap at 0 and at 1. The image below is gray, so that a red fruit cannot pass for a high value.
_OPACITY_RANGE = (0.3, 0.85)
# The panels of one model wrap after this many.
_MAX_COLUMNS = 4
# In inches: the space between panels.
_PANEL_GAP = 0.05
# In inches: the height of a line of text.
_LINE_HEIGHT = 0.14
# In inches: the space below the panels, for the color bar and its labels.
_FOOTER_HEIGHT = 0.4
# In inches.
_COLOR_BAR_WIDTH = 2
# In inches.
_COLOR_BAR_HEIGHT = 0.08
# In inches: the mean width of a character, by which a long title is shortened.
_CHARACTER_WIDTH = 0.062
# A panel is at most this many times as high as wide. A taller image is drawn narrower.
_MAX_PANEL_ASPECT_RATIO = 1.5
# In points.
_BOX_LINE_WIDTH = 0.5


class _Panel(NamedTuple):
    name: str
    caption: str
    rgb_image: np.ndarray
    detections: Detections


def plot_explanations(
    explanations: Sequence[Explanation], model_names: Sequence[str], quantity: str, output_path: Path
) -> None:
    """Plot the heatmaps of one image. One model's panels fill rows, and several models get a column each.

    Args:
        explanations: Each model's response to the image.
        model_names: The title of each model's first panel.
        quantity: The label of the color bar.
        output_path: The PNG file to write, beside a PDF and an SVG.
    """
    panel_lists = [_build_panels(*pair) for pair in zip(explanations, model_names, strict=True)]
    panels_by_cell = _arrange_panels(panel_lists)
    num_rows, num_columns = np.max(list(panels_by_cell), 0) + 1
    figure_width = COLUMN_WIDTH if num_columns <= 2 else PAGE_WIDTH
    panel_width = (figure_width - _PANEL_GAP) / num_columns - _PANEL_GAP
    image_height, image_width, _ = explanations[0].image.shape
    panel_height = panel_width * min(image_height / image_width, _MAX_PANEL_ASPECT_RATIO)
    row_height = panel_height + 2 * _LINE_HEIGHT + _PANEL_GAP
    figure_height = num_rows * row_height + _FOOTER_HEIGHT
    font_file, display_names = select_font(panel.name for panel in panels_by_cell.values())

    with open_figure(output_path, figure_width, figure_height) as figure:
        # The layout is known, and solving for it would draw the figure twice.
        figure.set_layout_engine(None)
        for ((row, column), panel), display_name in zip(panels_by_cell.items(), display_names, strict=True):
            left = _PANEL_GAP + column * (panel_width + _PANEL_GAP)
            bottom = figure_height - (row + 1) * row_height
            title = f"{_shorten_text(display_name, panel_width)}\n{panel.caption}"
            _draw_panel(figure, (left, bottom, panel_width, panel_height), panel, title, font_file)
        _draw_color_bar(figure, quantity)


def _build_panels(explanation: Explanation, model_name: str) -> list[_Panel]:
    image, detections, heatmaps = explanation
    panels = [_Panel(model_name, f"{len(detections)} detected", image[..., ::-1], detections)]
    gray_image = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2RGB)
    labels = np.array(detections.labels, str)
    for name, caption, values in heatmaps:
        colors = colormaps[_COLORMAP](values, bytes=True)[..., :3]
        opacities = np.interp(values, (0, 1), _OPACITY_RANGE).astype(np.float32)
        overlay = cv2.blendLinear(colors, gray_image, opacities, 1 - opacities)
        panels.append(_Panel(name, caption, overlay, detections[labels == name]))
    return panels


def _arrange_panels(panel_lists: Sequence[Sequence[_Panel]]) -> dict[tuple[int, int], _Panel]:
    """Return the panels of each model in `panel_lists`, by row and column."""
    if len(panel_lists) > 1:
        return {(row, column): panel for column, panels in enumerate(panel_lists) for row, panel in enumerate(panels)}
    (panels,) = panel_lists
    num_rows = ceil(len(panels) / _MAX_COLUMNS)
    num_columns = ceil(len(panels) / num_rows)
    return {divmod(index, num_columns): panel for index, panel in enumerate(panels)}


def _shorten_text(text: str, width: float) -> str:
    """Keep the end of `text` that fits `width` inches, since that is where layer names differ."""
    max_length = int(width / _CHARACTER_WIDTH)
    return text if len(text) <= max_length else f"...{text[2 - max_length :].lstrip('.')}"


def _to_figure_fractions(figure: Figure, bounds: Sequence[float]) -> tuple[float, float, float, float]:
    """Convert `bounds`, a left, a bottom, a width and a height in inches."""
    return tuple(np.array(bounds) / np.tile(figure.get_size_inches(), 2))


def _draw_panel(figure: Figure, bounds: Sequence[float], panel: _Panel, title: str, font_file: str | None) -> None:
    detections = panel.detections
    axes = figure.add_axes(_to_figure_fractions(figure, bounds))
    axes.set_axis_off()
    axes.imshow(panel.rgb_image, extent=(0, detections.width, detections.height, 0))
    axes.set_title(title, fontproperties=FontProperties(fname=font_file), y=1, pad=3)
    for x0, y0, x1, y1 in detections.boxes:
        axes.add_artist(Rectangle((x0, y0), x1 - x0, y1 - y0, fill=False, color="white", linewidth=_BOX_LINE_WIDTH))


def _draw_color_bar(figure: Figure, quantity: str) -> None:
    left = (figure.get_figwidth() - _COLOR_BAR_WIDTH) / 2
    bottom = _FOOTER_HEIGHT - _LINE_HEIGHT - _COLOR_BAR_HEIGHT / 2
    axes = figure.add_axes(_to_figure_fractions(figure, (left, bottom, _COLOR_BAR_WIDTH, _COLOR_BAR_HEIGHT)))
    color_bar = figure.colorbar(ScalarMappable(cmap=_COLORMAP), axes, orientation="horizontal")
    color_bar.set_ticks([0, 0.5, 1], labels=["low", quantity, "high"])
    axes.tick_params(length=0)
