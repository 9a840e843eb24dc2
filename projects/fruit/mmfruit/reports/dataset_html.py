"""`data check` as one self-contained HTML page. Plots and boxes are SVG, so the browser's fonts render any name."""

from collections import defaultdict
from collections.abc import Sequence
from io import BytesIO
from itertools import compress, zip_longest
from pathlib import Path
from string.templatelib import Template
from typing import Any

import numpy as np
from PIL import Image

from mmfruit.data.dataset import AnnotatedDataset
from mmfruit.media.image_io import create_decoder_pool, read_image
from mmfruit.reports.dataset_summary import compute_box_sizes
from mmfruit.reports.dataset_text import (
    build_count_rows,
    build_statistic_rows,
    describe_suspect,
    format_box,
    select_shown_suspects,
)
from mmfruit.structures.annotations import Box, ImageRecord
from mmfruit.structures.box_ops import compute_intersections
from mmfruit.utils.html import render_document, render_table_rows, to_data_url
from mmfruit.visualization.palette import CLASS_COLORS

# The number of annotated images on the page.
_MAX_SAMPLES = 24
# The long edge of each, in pixels.
_SAMPLE_LONG_EDGE = 480
# The number of impossible labels, and of suspects, that are shown.
_MAX_CROPS = 60
# The long edge of each one's crop, in pixels.
_CROP_LONG_EDGE = 300
# A crop is this many times as large as its box.
_CROP_CONTEXT = 2.5
# It covers at least this many pixels of the image in each direction.
_MIN_CROP_SIZE = 64
# Markup that every version of the page contains, and that identifies it as this command's output.
_PAGE_SIGNATURES = (b'<h2>Box sizes</h2><div class="grid">', b'<h2>Samples</h2><div class="grid">')
_STYLE = """
svg { width: 100%; max-height: 24rem }
.plot rect { stroke: #444; stroke-width: .5 } .plot text { font-size: 10px; text-anchor: middle }
.sample rect { fill: none; stroke-width: 2 }
.sample .marked { stroke: #fff; stroke-width: 3; stroke-dasharray: 8 5 }
.crops { grid-template-columns: repeat(auto-fill, minmax(15rem, 1fr)) }
.sample text { font-size: 14px; stroke: #000; stroke-width: 3; paint-order: stroke }
"""


def is_dataset_page(path: Path) -> bool:
    """Return whether the file at `path` was written from `render_dataset_page`."""
    content = path.read_bytes()
    return all(signature in content for signature in _PAGE_SIGNATURES)


def render_dataset_page(dataset: AnnotatedDataset, summary: dict[str, Any]) -> str:
    """Render the counts, box size histograms, annotated samples, label errors and issues of a dataset.

    Args:
        dataset: The dataset, with its splits assigned.
        summary: Its `summarize_dataset` result, with `suspects` if they were ranked.

    Returns:
        The HTML document.
    """
    colors = {name: CLASS_COLORS[index % len(CLASS_COLORS)] for index, name in enumerate(dataset.classes)}
    sizes_by_class = {name: sizes for name, sizes in compute_box_sizes(dataset).items() if sizes}
    bin_edges = _compute_bin_edges([size for sizes in sizes_by_class.values() for size in sizes])
    histograms = [_render_histogram(name, sizes, bin_edges, colors[name]) for name, sizes in sizes_by_class.items()]
    samples = [_render_sample(record, dataset.root, colors) for record in _select_samples(dataset)]
    issue_rows = [_build_issue_row(issue, dataset.root) for issue in summary["problems"]]
    header_row, *count_rows = build_count_rows(summary)
    body = t"""<table class="numbers">{render_table_rows([header_row], "th")}{render_table_rows(count_rows)}</table>
<table class="numbers">{render_table_rows(build_statistic_rows(summary))}</table>
{_render_label_errors(dataset, summary, colors)}
<h2>Box sizes</h2><div class="grid">{histograms}</div>
<h2>Samples</h2><div class="grid">{samples}</div>
<h2>Problems</h2><table>{render_table_rows(issue_rows or [["None"]])}</table>"""
    return render_document(dataset.root.resolve().name, _STYLE, body)


def _render_label_errors(dataset: AnnotatedDataset, summary: dict[str, Any], colors: dict[str, str]) -> list[Template]:
    """Return a section of crops for the impossible labels, if there are any, and one for the suspects."""
    records = {record.path.as_posix(): record for record in dataset.records}

    def render_issue(issue: dict[str, Any]) -> Template:
        return _render_crop(records[issue["file"]], [issue["box"]], issue["message"], dataset.root, colors)

    def render_suspect(suspect: dict[str, Any]) -> Template:
        boxes = [suspect["suggested_box"], suspect["box"]]
        caption = f"{suspect['score']:.2f}, {describe_suspect(suspect)}"
        return _render_crop(records[suspect["image"]], boxes, caption, dataset.root, colors)

    sections = []
    with create_decoder_pool() as pool:
        if box_issues := [issue for issue in summary["problems"] if "box" in issue]:
            crops = list(pool.map(render_issue, box_issues[:_MAX_CROPS]))
            sections.append(t'<h2>Impossible labels</h2><div class="grid crops">{crops}</div>')
        if "suspects" in summary:
            suspects, heading = select_shown_suspects(summary, _MAX_CROPS)
            crops = list(pool.map(render_suspect, suspects))
            sections.append(t"""<h2>Suspects</h2><p>{heading}. The dashed white box is the model's.</p>
<div class="grid crops">{crops}</div>""")
    return sections


def _build_issue_row(issue: dict[str, Any], root: Path) -> list[str]:
    """Make the issue's paths relative to `root`, since the page may be sent to others."""
    prefix = f"{root.as_posix()}/"
    file_name = root.resolve().name if issue["file"] == root.as_posix() else issue["file"].removeprefix(prefix)
    if "box" in issue:
        file_name += f" {format_box(issue['box'])}"
    return [issue["level"], file_name, issue["message"].replace(prefix, "")]


def _compute_bin_edges(sizes: list[float]) -> np.ndarray:
    """Return half-octave bins that cover `sizes`."""
    octaves = np.floor(np.log2(sizes or [1]))
    return 2 ** np.arange(octaves.min(), octaves.max() + 1.1, 0.5)


def _render_histogram(class_name: str, sizes: list[float], bin_edges: np.ndarray, color: str) -> Template:
    box_counts, _ = np.histogram(sizes, bin_edges)
    bar_width = 280 / len(box_counts)
    bar_heights = 90 * box_counts / box_counts.max()
    bars = [
        t'<rect x="{10 + index * bar_width:.1f}" y="{105 - height:.1f}" width="{bar_width:.1f}" height="{height:.1f}" '
        t'fill="{color}"/>'
        t'<text x="{10 + (index + 0.5) * bar_width:.1f}" y="{102 - height:.1f}">{box_count or ""}</text>'
        for index, (box_count, height) in enumerate(zip(box_counts, bar_heights, strict=True))
    ]
    ticks = [
        t'<text x="{10 + 2 * index * bar_width:.1f}" y="118">{edge:g}</text>'
        for index, edge in enumerate(bin_edges[::2])
    ]
    return t"""<figure><svg class="plot" viewBox="0 0 300 122">{bars}{ticks}</svg>
<figcaption>{class_name}: boxes by the square root of their area, in pixels</figcaption></figure>"""


def _select_samples(dataset: AnnotatedDataset) -> list[ImageRecord]:
    """Select random images round-robin by class, so that rare classes and background images are included."""
    records_by_class: dict[str | None, list[ImageRecord]] = defaultdict(list)
    for index in np.random.default_rng(0).permutation(len(dataset.records)):
        record = dataset.records[index]
        for label in dict.fromkeys(box.label for box in record.boxes) or [None]:
            records_by_class[label].append(record)
    rounds = zip_longest(*(records[:_MAX_SAMPLES] for records in records_by_class.values()))
    unique_records = dict.fromkeys(record for records in rounds for record in records if record)
    return list(unique_records)[:_MAX_SAMPLES]


def _render_sample(record: ImageRecord, root: Path, colors: dict[str, str]) -> Template:
    region = np.array([0, 0, record.width, record.height])
    return t"""<figure>{_render_region(record, region, _SAMPLE_LONG_EDGE, colors)}
<figcaption>{record.path.relative_to(root).as_posix()} ({record.split or "no split"})</figcaption></figure>"""


def _render_crop(
    record: ImageRecord, boxes: Sequence[Sequence[float]], caption: str, root: Path, colors: dict[str, str]
) -> Template:
    """Show the surroundings of `boxes`, and mark the first of them."""
    corners = np.reshape(boxes, (-1, 2))
    image_size = np.array([record.width, record.height])
    crop_size = np.minimum(max(_CROP_CONTEXT * np.ptp(corners, axis=0).max(), _MIN_CROP_SIZE), image_size)
    top_left = ((corners.min(0) + corners.max(0) - crop_size) / 2).clip(0, image_size - crop_size)
    region = np.concatenate([top_left, top_left + crop_size])
    return t"""<figure>{_render_region(record, region, _CROP_LONG_EDGE, colors, boxes[0])}
<figcaption><b>{caption}</b><br>{record.path.relative_to(root).as_posix()} {format_box(boxes[-1])}</figcaption>
</figure>"""


def _render_region(
    record: ImageRecord,
    region: np.ndarray,
    long_edge: int,
    colors: dict[str, str],
    marked_box: Sequence[float] | None = None,
) -> Template:
    """Show `region`, an xyxy box in the image of `record`, at `long_edge` pixels and with the labels in it."""
    region_size = region[2:] - region[:2]
    scale_factor = long_edge / region_size.max()
    width, height = (region_size * scale_factor).round().clip(1).astype(int).tolist()
    min_size = round(scale_factor * max(record.width, record.height))
    image = Image.fromarray(read_image(record.path, min_size, long_edge=True).image[..., ::-1])
    decoded_region = (region / ([record.width, record.height] * 2)).clip(0, 1) * (image.size * 2)
    jpeg_buffer = BytesIO()
    image.resize((width, height), box=tuple(decoded_region.tolist())).save(jpeg_buffer, "JPEG")
    image_url = to_data_url(jpeg_buffer.getvalue(), "jpeg")

    origin = np.tile(region[:2], 2)
    visible_boxes = compress(record.boxes, compute_intersections(record.get_xyxy(), region) > 0)
    overlays = [_render_box(box, (box[1:5] - origin) * scale_factor, colors[box.label]) for box in visible_boxes]
    if marked_box:
        overlays.append(t'<rect class="marked" {_render_geometry((marked_box - origin) * scale_factor)}/>')
    return t'<svg class="sample" viewBox="0 0 {width} {height}"><image href="{image_url}"/>{overlays}</svg>'


def _render_box(box: Box, corners: np.ndarray, color: str) -> Template:
    return (
        t'<rect {_render_geometry(corners)} stroke="{color}" stroke-dasharray="{4 if box.ignored else 0}"/>'
        t'<text x="{max(0, corners[0]):.1f}" y="{max(12, corners[1] - 3):.1f}" fill="{color}">{box.label}</text>'
    )


def _render_geometry(corners: np.ndarray) -> Template:
    x0, y0, x1, y1 = corners
    return t'x="{x0:.1f}" y="{y0:.1f}" width="{x1 - x0:.1f}" height="{y1 - y0:.1f}"'
