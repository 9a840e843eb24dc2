"""Rebuild the tables of docs/results.md from the row files in docs/results. The text around them is unchanged."""

import json
import re
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from mmfruit.configs import find_study_config

from mmfruit.study.config import Study, read_study
from mmfruit.study.report import escape_markdown, format_markdown_table
from mmfruit.study.results import ResultsByRow, read_result
from mmfruit.study.significance import ClaimResult, evaluate_claims, group_by_row
from mmfruit.study.storage import load_stored_results
from mmfruit.study.tables import CLAIMS_TITLE, build_tables, describe_setting, format_claim_cells
from mmfruit.utils.atomic_write import write_text

PAGE_PATH = Path(__file__).parents[1] / "docs" / "results.md"
_SECTION_PATTERN = re.compile(r"(?P<start><!-- tables: (?P<name>\w+) -->\n).*?(?P<end><!-- end -->)", re.DOTALL)
_TABLE_TITLES = ("Accuracy", "Size and speed", CLAIMS_TITLE)
# For each module: its study, the row with it, and the row without it.
_MODULE_ABLATIONS = {
    "CBAM, in RC-SSD": ("strawberry", "rc-ssd", "rc-ssd-no-cbam"),
    "SAM in place of SE": ("jujube", "mobilenetv3-sam-ssd", "mobilenetv3-ssd"),
    "RFB, on VGG16": ("jujube", "vgg16-rfb-ssd", "vgg16-ssd"),
    "RFB, on MobileNetV3": ("jujube", "mobilenetv3-rfb-sam-ssd", "mobilenetv3-sam-ssd"),
    "B, the BiS neck": ("nectarine", "yolov5s-b", "yolov5s"),
    "Q, quality focal loss": ("nectarine", "yolov5s-bq", "yolov5s-b"),
    "C, CIoU-NMS": ("nectarine", "yolov5s-bqc", "yolov5s-bq"),
}


class _Evaluation(NamedTuple):
    """The rows of a study that have one setting, and the claims between them."""

    study: Study
    results: ResultsByRow
    claim_results: list[ClaimResult]


@cache
def _evaluate_study(study_name: str) -> list[_Evaluation]:
    """Return an evaluation per setting: cross-validated ones first, and then by decreasing epochs."""
    study_dir = PAGE_PATH.with_suffix("") / study_name
    settings = [read_result(path).setting for path in sorted(study_dir.glob("rows/*.json"))]
    unique_settings = {json.dumps(setting, sort_keys=True): setting for setting in settings}.values()
    ordered_settings = sorted(unique_settings, key=lambda setting: ("folds" not in setting, -setting["epochs"]))
    study = read_study(find_study_config(study_name))
    return [_evaluate_setting(study, study_dir, setting) for setting in ordered_settings]


def _evaluate_setting(study: Study, study_dir: Path, setting: dict[str, Any]) -> _Evaluation:
    study = replace(study, num_epochs=setting["epochs"], recipe=setting["recipe"], options=setting["options"])
    max_seed = max(read_result(path).seed for path in study_dir.glob("rows/*.json"))
    study = replace(study, num_seeds=setting.get("folds", max_seed + 1), has_folds="folds" in setting)
    runs = load_stored_results(study, study_dir).values()
    row_names = {run.row for run in runs}
    rows = {name: row for name, row in study.rows.items() if name in row_names}
    claims = [claim for claim in study.claims if {claim.row, claim.beats} <= row_names]
    study = replace(study, rows=rows, claims=claims)
    results = group_by_row(study, runs)
    return _Evaluation(study, results, evaluate_claims(study, results))


def _render_study(study_name: str) -> str:
    blocks = []
    for study, results, claim_results in _evaluate_study(study_name):
        blocks.append("\n".join(map(escape_markdown, describe_setting(study, results))))
        tables = build_tables(study, results, claim_results)
        blocks += [format_markdown_table(tables[title]) for title in _TABLE_TITLES if title in tables]
    return "\n\n".join(blocks)


def _render_modules() -> str:
    headings = ["paper", "difference", "95% interval", "paper in interval", "verdict", "note"]
    table = [["module", *headings]]
    for module_name, (study_name, row_name, baseline_name) in _MODULE_ABLATIONS.items():
        claim_result = next(
            result
            for evaluation in _evaluate_study(study_name)
            for result in evaluation.claim_results
            if (result.claim.row, result.claim.beats, result.claim.on) == (row_name, baseline_name, "ap50")
        )
        cells = format_claim_cells(claim_result) | {"paper": claim_result.claim.paper or "not stated"}
        table.append([module_name, *(cells[heading] for heading in headings)])
    return format_markdown_table(table)


def rebuild_page(page: str) -> str:
    """Regenerate each section between `<!-- tables: NAME -->` and `<!-- end -->`. NAME is a study, or `modules`.

    Args:
        page: The Markdown source.

    Returns:
        The source with current tables.
    """

    def render_section(match: re.Match[str]) -> str:
        tables = _render_modules() if match["name"] == "modules" else _render_study(match["name"])
        return f"{match['start']}\n{tables}\n\n{match['end']}"

    return _SECTION_PATTERN.sub(render_section, page)


if __name__ == "__main__":
    write_text(PAGE_PATH, rebuild_page(PAGE_PATH.read_text(encoding="utf-8")))
