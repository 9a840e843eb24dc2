"""A study's TOML file: its rows, training budget and claims."""

import re
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from mmfruit.configs import PAPERS, find_config, list_builtin_configs
from mmfruit.errors import InputError

# Lower is better for these, and they do not depend on the seed or the test images.
SIZE_METRICS = ("parameters", "macs", "file_mb")
# The metrics that do not measure accuracy.
COST_METRICS = (*SIZE_METRICS, "fps")
# These also exist as `NAME.CLASS`.
PER_CLASS_METRICS = ("ap50", "ap", "precision", "recall", "f1")
_SUBSET_METRICS = ("recall_small", "recall_medium", "recall_large", "recall_overlapping", "recall_apart")
_METRICS = (*PER_CLASS_METRICS, "accuracy", *_SUBSET_METRICS, *COST_METRICS)

MIN_FOLD_COUNT = 2
_DEFAULT_SEED_COUNT = 3
_DEFAULT_EPOCH_COUNT = 60

_STUDY_SCHEMA = {"rows": list, "claims": list, "seeds": int, "folds": int, "epochs": int, "paper": str, "options": dict}
_ROW_SCHEMA = {"model": str, "name": str, "options": dict, "weights_of": str}
_CLAIM_SCHEMA = {"row": str, "beats": str, "on": str, "paper": str}
_TOML_TYPE_NAMES = {list: "an array", int: "an integer", str: "a string", dict: "a table"}


@dataclass(frozen=True)
class Row:
    """One model of a study.

    Args:
        name: Its name in tables and claims.
        config_path: Its config file.
        options: Config overrides, by dotted key.
        weights_of: An earlier row whose weights are tested under this row's config, instead of training.
    """

    name: str
    config_path: Path
    options: dict[str, Any]
    weights_of: str | None


@dataclass(frozen=True)
class Claim:
    """A hypothesis that one row is better than another.

    Args:
        row: The name of the row that is claimed to be better.
        beats: The name of the baseline row.
        on: The metric. Better means lower for `SIZE_METRICS`, and higher otherwise.
        paper: The difference that the claim's source reports, as text.
    """

    row: str
    beats: str
    on: str
    paper: str = ""

    @property
    def paper_difference(self) -> float | None:
        """`paper` as a difference of ratios, if it is a number of points of accuracy, such as `+1.4` or `1.4%`."""
        match = re.fullmatch(r"([+-]?\d+(\.\d+)?) ?%?", self.paper.strip())
        return float(match[1]) / 100 if match and self.on not in COST_METRICS else None


@dataclass(frozen=True)
class Study:
    """A parsed study file.

    Args:
        name: The file's stem.
        rows: The rows by name, in the file's order.
        claims: The claims to evaluate.
        num_seeds: Each row is trained with seeds 0 to `num_seeds` - 1.
        num_epochs: The epochs of every run.
        options: Config overrides for every row, by dotted key.
        paper: The paper that `--recipe paper` refers to.
        recipe: The paper whose recipe every row uses, or None for each config's own.
        has_folds: Whether it is cross-validated: there are `num_seeds` folds, and each seed is tested on its own.
    """

    name: str
    rows: dict[str, Row]
    claims: list[Claim]
    num_seeds: int
    num_epochs: int
    options: dict[str, Any]
    paper: str | None
    recipe: str | None = None
    has_folds: bool = False

    @property
    def run_noun(self) -> str:
        """What the runs of a row differ in: `seed` or `fold`."""
        return "fold" if self.has_folds else "seed"


def read_study(path: Path) -> Study:
    """Parse and validate a study file.

    Args:
        path: A TOML file in UTF-8.

    Returns:
        The study, with each row's config file located.
    """
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(path, f"cannot be read as TOML in UTF-8: {error}") from None
    _validate_table(path, table, _STUDY_SCHEMA, required_key="rows")
    if table.keys() >= {"seeds", "folds"}:
        raise InputError(path, "expected `seeds` or `folds`, got both; each fold is trained with its own seed")
    has_folds = "folds" in table
    num_seeds = table["folds"] if has_folds else table.get("seeds", _DEFAULT_SEED_COUNT)
    num_epochs = table.get("epochs", _DEFAULT_EPOCH_COUNT)
    counts = {"folds" if has_folds else "seeds": num_seeds, "epochs": num_epochs, "rows": len(table["rows"])}
    for key, count in counts.items():
        min_count = MIN_FOLD_COUNT if key == "folds" else 1
        if count < min_count:
            raise InputError(path, f"expected at least {min_count} in `{key}`, got {count}")
    paper = table.get("paper")
    if paper:
        validate_choice(path, "paper", paper, PAPERS)

    rows: dict[str, Row] = {}
    for entry in table["rows"]:
        row = _parse_row(path, {"model": entry} if isinstance(entry, str) else entry, rows)
        rows[row.name] = row
    claims = [_parse_claim(path, entry, list(rows)) for entry in table.get("claims", [])]
    options = _flatten_options(table.get("options", {}))
    return Study(path.stem, rows, claims, num_seeds, num_epochs, options, paper, has_folds=has_folds)


def _parse_row(path: Path, entry: Any, earlier_rows: Mapping[str, Row]) -> Row:
    _validate_table(path, entry, _ROW_SCHEMA, required_key="model")
    model = entry["model"]
    is_user_config = model not in list_builtin_configs() and (path.parent / model).is_file()
    config_path = path.parent / model if is_user_config else find_config(model)
    name = entry.get("name", config_path.stem)
    if name in earlier_rows:
        raise InputError(path, f"has two rows named {name!r}; set a different `name` on one")
    weights_of = entry.get("weights_of")
    if weights_of is not None:
        trained_row_names = [row.name for row in earlier_rows.values() if not row.weights_of]
        validate_choice(path, "earlier, trained row", weights_of, trained_row_names)
    return Row(name, config_path, _flatten_options(entry.get("options", {})), weights_of)


def _parse_claim(path: Path, entry: Any, row_names: list[str]) -> Claim:
    _validate_table(path, entry, _CLAIM_SCHEMA, required_key="row")
    validate_choice(path, "row", entry["row"], row_names)
    previous_row_name = row_names[max(0, row_names.index(entry["row"]) - 1)]
    defaults = {"beats": previous_row_name, "on": "ap50"}
    claim = Claim(**defaults | entry)
    validate_choice(path, "row", claim.beats, row_names)
    if claim.row == claim.beats:
        raise InputError(path, f"a claim compares {claim.row!r} with itself; name another row in `beats`")
    base_metric, separator, _ = claim.on.partition(".")
    if separator:
        validate_choice(path, "per-class metric", base_metric, PER_CLASS_METRICS)
    else:
        validate_choice(path, "metric", base_metric, _METRICS)
    return claim


def _validate_table(path: Path, table: Any, schema: Mapping[str, type], required_key: str) -> None:
    if not isinstance(table, dict):
        raise InputError(path, f"expected a table with `{required_key}`, got {table!r}")
    for key, value in table.items():
        validate_choice(path, "key", key, schema)
        if type(value) is not schema[key]:
            raise InputError(path, f"expected {_TOML_TYPE_NAMES[schema[key]]} for `{key}`, got {value!r}")
    if required_key not in table:
        raise InputError(path, f"`{required_key}` is missing from {table}")


def validate_choice(source: object, noun: str, value: str, choices: Collection[str]) -> None:
    """Raise `InputError`, with the closest spelling, unless `value` is one of `choices`.

    Args:
        source: The file or flag that `value` comes from.
        noun: What `value` names, for the message.
        value: The name to check.
        choices: The valid names.
    """
    if value not in choices:
        suggestions = get_close_matches(value, choices, n=1)
        hint = f"did you mean {suggestions[0]!r}?" if suggestions else f"expected one of {', '.join(choices)}"
        raise InputError(source, f"no {noun} is named {value!r}; {hint}")


def _flatten_options(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Restore the dotted keys of config overrides, which TOML parses into nested tables."""
    options: dict[str, Any] = {}
    for key, value in table.items():
        options |= _flatten_options(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return options
