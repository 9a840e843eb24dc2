"""Expanding a study into jobs, each named by a hash of everything that determines its result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from mmengine import Config

from mmfruit.data.dataset import AnnotatedDataset
from mmfruit.data.writer import validate_new_directory
from mmfruit.engine.config.allow_list import find_registered_classes, is_user_class, list_registries
from mmfruit.engine.config.initial_weights import select_initial_weights
from mmfruit.engine.config.propagation import iter_config_dicts
from mmfruit.engine.config.validation import LOCAL_KEYS
from mmfruit.errors import InputError
from mmfruit.pretrained import resolve_weights_path
from mmfruit.structures.annotations import SPLITS
from mmfruit.study.config import Study
from mmfruit.study.runner import Job, JobData
from mmfruit.study.storage import RunPaths, build_setting, compute_config_hash, compute_dataset_hash, get_fold_directory
from mmfruit.utils.import_graph import find_user_sources

# `paper_input` has an effect only under `--recipe`, which replaces it by that effect.
_UNHASHED_KEYS = {*LOCAL_KEYS, "paper_input"}
# `env_cfg` does not affect a result, so it is hashed as this constant, which stored row file names depend on.
_HASHED_ENV_CFG = {"cudnn_benchmark": True, "dist_cfg": {"backend": "nccl"}}


def plan_jobs(
    study: Study,
    datasets: Sequence[AnnotatedDataset],
    study_dir: Path,
    local_options: Mapping[str, Any],
    user_modules: Sequence[str] = (),
) -> list[Job]:
    """Create one job per row and seed.

    Args:
        study: The study.
        datasets: Its dataset, with splits assigned: once, or once per fold.
        study_dir: The directory that holds its runs and row files.
        local_options: Config overrides that affect no result, such as `device`.
        user_modules: The `--import` arguments, already imported.

    Returns:
        The jobs, ordered by seed first, so that an interrupted study has every row.
    """
    for fold_index, dataset in enumerate(datasets):
        _validate_splits(dataset, f"fold {fold_index}" if study.has_folds else "a study")
    if study.has_folds:
        fold_directories = [get_fold_directory(study_dir, dataset, index) for index, dataset in enumerate(datasets)]
        validate_new_directory(fold_directories[0], [datasets[0].root], overwrite=True)
        data_hash = compute_config_hash([directory.name for directory in fold_directories])
        sources = [JobData(*pair) for pair in zip(datasets, fold_directories, strict=True)]
    else:
        data_hash = compute_dataset_hash(datasets[0])
        sources = [JobData(datasets[0])] * study.num_seeds

    def plan_first_seed(num_epochs: int) -> dict[str, Job]:
        setting = build_setting(replace(study, num_epochs=num_epochs)) | {"data": data_hash}
        budget = {"train_cfg.max_epochs": num_epochs, "train_cfg.minutes": None}
        jobs: dict[str, Job] = {}
        for name, row in study.rows.items():
            options = study.options | row.options | budget | dict(local_options) | {"randomness.seed": 0}
            weights_job = jobs[row.weights_of] if row.weights_of else None
            paths = RunPaths(study_dir, name, seed=0, config_hash="")
            job = Job(paths, row.config_path, study.recipe, options, setting, sources[0], weights_job)
            jobs[name] = replace(job, paths=replace(paths, config_hash=_compute_job_hash(job, user_modules)))
        return jobs

    first_jobs = plan_first_seed(study.num_epochs)
    # These are the jobs of the same study at half the epochs, so a study that doubles its epochs reuses its runs.
    for name, half_budget_job in plan_first_seed(study.num_epochs // 2).items() if study.num_epochs > 1 else ():
        first_jobs[name] = replace(first_jobs[name], half_budget_job=half_budget_job.training_job)
    return [_replace_seed(job, seed, data) for seed, data in enumerate(sources) for job in first_jobs.values()]


def _validate_splits(dataset: AnnotatedDataset, purpose: str) -> None:
    for split in SPLITS:
        if all(box.ignored for record in dataset.filter_split(split) for box in record.boxes):
            raise InputError(dataset.root, f"expected at least 1 box in the {split} split for {purpose}, got 0")


def _compute_job_hash(job: Job, user_modules: Sequence[str]) -> str:
    cfg = job.read_config()
    hashed_config = {key: value for key, value in cfg.to_dict().items() if key not in _UNHASHED_KEYS}
    hashed_config["env_cfg"] = _HASHED_ENV_CFG
    initial_weights = select_initial_weights(cfg)
    initial_weights_hash = _hash_file(Path(resolve_weights_path(initial_weights, ".pth"))) if initial_weights else None
    weights_job_hash = job.weights_job.paths.config_hash if job.weights_job else None
    hashed_values = [job.paths.row, hashed_config, job.setting, initial_weights_hash, weights_job_hash]
    # Only if there is any, since stored row file names were hashed without it.
    if source_paths := _find_row_sources(cfg, user_modules):
        hashed_values.append({name: _hash_file(path) for name, path in source_paths.items()})
    return compute_config_hash(hashed_values)


def _hash_file(path: Path) -> str:
    return sha256(path.read_bytes()).hexdigest()


def _find_row_sources(cfg: Config, user_modules: Sequence[str]) -> dict[str, Path]:
    """Return the user's source files that can affect a row, by module name."""
    type_names = {entry["type"] for entry in iter_config_dicts(cfg.to_dict()) if isinstance(entry.get("type"), str)}
    row_classes = [cls for type_name in type_names for cls in find_registered_classes(type_name)]
    row_modules = {cls.__module__ for cls in row_classes if is_user_class(cls)}
    registered_classes = [cls for registry in list_registries() for cls in registry.module_dict.values()]
    registering_modules = {cls.__module__ for cls in registered_classes if is_user_class(cls)}
    user_packages = {module_name.partition(".")[0] for module_name in row_modules}

    custom_imports = (cfg.get("custom_imports") or {}).get("imports") or []
    module_names = [*row_modules, *([custom_imports] if isinstance(custom_imports, str) else custom_imports)]
    sources = find_user_sources(module_names, user_packages)
    for argument in user_modules:
        module_name = Path(argument).stem if argument.endswith(".py") else argument
        imported_sources = find_user_sources([module_name], user_packages)
        # A module that registers no class is imported for a side effect, which can change any row.
        if not row_modules.isdisjoint(imported_sources) or registering_modules.isdisjoint(imported_sources):
            sources |= imported_sources
    return sources


def _replace_seed(job: Job, seed: int, data: JobData) -> Job:
    return replace(
        job,
        paths=replace(job.paths, seed=seed),
        options=job.options | {"randomness.seed": seed},
        data=data,
        weights_job=job.weights_job and _replace_seed(job.weights_job, seed, data),
        half_budget_job=job.half_budget_job and _replace_seed(job.half_budget_job, seed, data),
    )
