"""A study's directory. File names contain a hash of the config and the data, so a change never reuses an old run."""

import json
import re
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from mmfruit.data.dataset import AnnotatedDataset
from mmfruit.data.image_hashes import compute_content_hash
from mmfruit.errors import InputError
from mmfruit.study.config import Study
from mmfruit.study.results import RunResult, read_result

# In a run's work directory: the test images that the report shows.
DRAWN_DIRECTORY = "drawn"
# The characters of a row's name that its file names keep.
_MAX_SLUG_LENGTH = 40


def compute_config_hash(value: Any) -> str:
    """Hash a value by its JSON form.

    Args:
        value: Built-in containers and scalars. Anything else is hashed by its `str`.

    Returns:
        10 hexadecimal digits.
    """
    return sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:10]


def compute_dataset_hash(dataset: AnnotatedDataset) -> str:
    """Hash the classes and each image's bytes, split and boxes.

    Args:
        dataset: The dataset, with splits assigned. Its location does not affect the hash.

    Returns:
        10 hexadecimal digits.
    """
    images = [(compute_content_hash(record), record.split, record.boxes) for record in dataset.records]
    return compute_config_hash([dataset.classes, images])


def build_setting(study: Study) -> dict[str, Any]:
    """Collect what all rows of a study have in common.

    Args:
        study: The study.

    Returns:
        The `setting` of a row file without `data`, after a JSON round trip so that it equals a stored one.
    """
    setting = {"epochs": study.num_epochs, "recipe": study.recipe, "options": study.options}
    # Only with folds, since stored row file names were hashed without this key.
    if study.has_folds:
        setting["folds"] = study.num_seeds
    return json.loads(json.dumps(setting))


@dataclass(frozen=True)
class RunPaths:
    """The paths of one seed or fold of one row.

    Args:
        study_dir: The study's directory.
        row: The row's name.
        seed: The random seed, which is also the index of the test fold.
        config_hash: The hash of everything else that determines the result.
    """

    study_dir: Path
    row: str
    seed: int
    config_hash: str

    @property
    def _prefix(self) -> str:
        slug = re.sub(r"[^A-Za-z0-9]+", "-", self.row).strip("-")[:_MAX_SLUG_LENGTH]
        return f"{slug or 'row'}.seed{self.seed}"

    @property
    def result_path(self) -> Path:
        """The row file."""
        return self.study_dir / "rows" / f"{self._prefix}.{self.config_hash}.json"

    @property
    def work_dir(self) -> Path:
        """The training run's directory."""
        return get_work_dir(self.result_path)

    @property
    def has_outdated_result(self) -> bool:
        """Whether this row and seed have a row file with another hash."""
        paths = set(self.result_path.parent.glob(f"{self._prefix}.*.json")) - {self.result_path}
        return any(read_result(path).row == self.row for path in paths)


def get_work_dir(result_path: Path) -> Path:
    """Locate the run that a row file belongs to.

    Args:
        result_path: The row file.

    Returns:
        The run's directory, which may not exist.
    """
    return result_path.parent.with_name("runs") / result_path.stem


def get_fold_directory(study_dir: Path, fold_dataset: AnnotatedDataset, fold_index: int) -> Path:
    """Locate the copy of a dataset that declares one fold's splits.

    Args:
        study_dir: The study's directory.
        fold_dataset: The dataset, with that fold's splits assigned.
        fold_index: The fold's index.

    Returns:
        The copy's directory, which may not exist.
    """
    return study_dir / "folds" / f"fold{fold_index}.{compute_dataset_hash(fold_dataset)}"


def load_stored_results(study: Study, study_dir: Path) -> dict[Path, RunResult]:
    """Read the row files that match a study, without its data or configs.

    Args:
        study: The study, which gives the rows, seeds and setting to match.
        study_dir: The study's directory.

    Returns:
        At most one result per row and seed, by row file.
    """
    rows_directory = study_dir / "rows"
    expected_setting = build_setting(study)
    results = {}
    for path in sorted(rows_directory.glob("[!.]*.json")):
        result = read_result(path)
        has_expected_setting = result.setting == expected_setting | {"data": result.setting.get("data")}
        if has_expected_setting and result.row in study.rows and result.seed < study.num_seeds:
            results[path] = result
    if not results:
        raise InputError(rows_directory, "holds no row of this study with these epochs, folds, recipe and options")
    row_and_seed_pairs = {(result.row, result.seed) for result in results.values()}
    dataset_hashes = {result.setting["data"] for result in results.values()}
    if len(results) > len(row_and_seed_pairs) or len(dataset_hashes) > 1:
        raise InputError(rows_directory, "holds rows of several configs or datasets; pass --data to select the current")
    return results
