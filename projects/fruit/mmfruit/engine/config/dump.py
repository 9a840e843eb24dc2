"""Writing resolved configs, which MMDetection's own APIs and tools load as they are."""

from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from pprint import pformat
from typing import Any

import torch
from mmengine import Config

from mmfruit.data.dataset import AnnotatedDataset
from mmfruit.engine.config.derived_values import DERIVED_VALUES_KEY, compute_checksum, find_derived_values
from mmfruit.engine.config.propagation import (
    VISUALIZER,
    attach_pipelines,
    find_run_datasets,
    get_final_test_cfg,
    prepend_upstream_loaders,
    resolve_config,
)
from mmfruit.engine.config.tree import REGISTRIES, get_entry_class, iter_config_dicts
from mmfruit.utils.atomic_write import write_text
from mmfruit.utils.work_dir import SPLIT_FILE

# These register their classes without an entry in `custom_imports`, or cannot be imported by name.
_IMPLICIT_PACKAGES = {"mmfruit", "mmcv", "mmdet", "mmengine", "mmpretrain", "torch", "__main__"}
# MMEngine replaces the variable with the config's directory, so a run directory can be moved.
_SPLIT_FILE_PATH = "{{fileDirname}}/" + SPLIT_FILE
_DERIVED_VALUES_COMMENT = (
    "# The keys that were derived from the top-level settings, each with its value's checksum.\n"
    "# FruitRunner derives a value again, unless it has been changed.\n"
)


def format_run_config(cfg: Config, dataset: AnnotatedDataset, device: torch.device, use_split_file: bool) -> str:
    """Return the text of a run's `config.py`.

    Args:
        cfg: The run's unresolved config.
        dataset: The split dataset at `cfg.data_root`.
        device: The device that the run uses.
        use_split_file: Whether the datasets need the run's `split.json`, because the data declares no split.
    """
    cfg = deepcopy(cfg)
    # Without these, the dumped config starts a new run.
    for key in ("work_dir", "launcher"):
        cfg.pop(key, None)
    if cfg.resume or cfg.load_from == cfg.get("pretrained_detector"):
        cfg.resume = False
        cfg.load_from = None

    template = attach_pipelines(cfg)
    # For `--show-dir` of MMDetection's tools/test.py.
    template.default_hooks.setdefault("visualization", {"type": "DetVisualizationHook"})
    resolved = resolve_config(template, dataset, device)
    custom_imports = resolved.get("custom_imports") or {}
    imports = _list_imports(resolved, custom_imports.get("imports") or [])
    resolved.custom_imports = {**custom_imports, "imports": imports}
    for entry in find_run_datasets(resolved) if use_split_file else []:
        entry["split_file"] = _SPLIT_FILE_PATH

    derived_values = find_derived_values(cfg, template) | find_derived_values(template, resolved)
    derived_values |= {key: (None,) for key in derived_values if key.endswith(".split_file")}
    rows = "".join(f"    {key!r}: {value!r},\n" for key, value in sorted(derived_values.items()))
    # A runner's config has YAPF turned off, but users read this file.
    settings_text = Config(resolved.to_dict()).pretty_text
    text = _escape_variables(f"{settings_text}\n{_DERIVED_VALUES_COMMENT}{DERIVED_VALUES_KEY} = {{\n{rows}}}\n")
    # In double quotes, since a directory name may contain an apostrophe.
    return text.replace(_escape_variables(repr(_SPLIT_FILE_PATH)), f'"{_SPLIT_FILE_PATH}"')


def build_inference_config(detector_cfg: Config, score_threshold: float, imports: Sequence[str]) -> Config:
    """Return a config for `init_detector`, `DetInferencer` and MMDeploy that names no file or directory.

    Args:
        detector_cfg: What `build_detector_config` returns.
        score_threshold: The minimum score of an output box.
        imports: The modules for `custom_imports`. Those that define a user's own classes are added.
    """
    settings = deepcopy(detector_cfg.to_dict())
    get_final_test_cfg(settings["model"])["score_thr"] = score_threshold
    pipeline = prepend_upstream_loaders(settings["test_pipeline"])
    dataset = {
        "type": "FruitDataset",
        "data_root": None,
        "split": "test",
        "metainfo": {"classes": tuple(settings["classes"])},
        "pipeline": deepcopy(pipeline),
    }
    settings |= {
        "custom_imports": {"imports": _list_imports(detector_cfg, imports)},
        "default_scope": "mmdet",
        "test_pipeline": pipeline,
        "test_dataloader": {"dataset": dataset},
        "visualizer": VISUALIZER,
    }
    return Config(settings)


def format_config(cfg: Config) -> str:
    """Return `cfg` as Python source. Much faster than `Config.pretty_text`, which runs YAPF."""
    settings = cfg.to_dict()
    return _escape_variables("".join(f"{key} = {pformat(settings[key], width=110)}\n" for key in sorted(settings)))


def _escape_variables(text: str) -> str:
    """Keep MMEngine from substituting a `{{variable}}` inside a string literal, such as a class name."""
    return text.replace("{{", r"{\x7b")


def _list_imports(cfg: Config, imports: str | Sequence[str]) -> list[str]:
    """Return `imports`, followed by the modules that define the user's own classes in `cfg`."""
    module_names: dict[str, Any] = dict.fromkeys([imports] if isinstance(imports, str) else imports)
    for entry in iter_config_dicts(cfg.to_dict()):
        for registry in REGISTRIES:
            entry_class = get_entry_class(entry, registry)
            if entry_class and entry_class.__module__.partition(".")[0] not in _IMPLICIT_PACKAGES:
                module_names.setdefault(entry_class.__module__)
    return list(module_names)


def _format_header(text: str) -> str:
    return f"# Written by mmfruit, with checksum {compute_checksum(text)}."


def write_config_file(path: Path, text: str) -> None:
    """Write `text` to `path`, below a line by which `is_generated_config` recognizes it."""
    text = text.encode(errors="backslashreplace").decode()
    write_text(path, f"{_format_header(text)}\n{text}")


def is_generated_config(path: Path) -> bool:
    """Return whether `write_config_file` wrote `path`, and nobody has edited it since."""
    if not path.is_file():
        return False
    header, _, text = path.read_text(encoding="utf-8", errors="replace").partition("\n")
    return header == _format_header(text)
