"""The built-in config files, installed as `mmfruit.configs`, and their lookup by name."""

from difflib import get_close_matches
from pathlib import Path

from mmfruit.errors import InputError

# The papers, by their fruit. Each has a recipe, a study and a directory of model configs.
PAPERS = ("strawberry", "jujube", "nectarine")

_CONFIG_ROOT = Path(__file__).parent


def get_recipe_path(paper: str) -> Path:
    """Locate the training recipe of a paper.

    Args:
        paper: One of `PAPERS`.

    Returns:
        The path of the recipe's config file.
    """
    return _CONFIG_ROOT / "_base_" / "schedules" / f"{paper}-paper.py"


def list_builtin_configs() -> dict[str, Path]:
    """List the built-in model configs.

    Returns:
        The path of each config by its name, sorted by name.
    """
    paths = _CONFIG_ROOT.glob("[!_]*/*.py")
    return dict(sorted((path.stem, path) for path in paths if path.parent.name not in {"deploy", "pretraining"}))


def find_config(model: str | Path) -> Path:
    """Locate a model config.

    Args:
        model: The name of a built-in config, or the path of a config file.

    Returns:
        The path of the config file.

    Raises:
        InputError: If `model` is neither.
    """
    builtin_paths = list_builtin_configs()
    if str(model) in builtin_paths:
        return builtin_paths[str(model)]
    if Path(model).is_file():
        return Path(model)
    suggestions = get_close_matches(str(model), builtin_paths, n=1)
    hint = f"did you mean {suggestions[0]}? " if suggestions else ""
    raise InputError(model, f"no such model or config file; {hint}`mmfruit models` lists the names")


def find_deploy_config(name: str | Path) -> Path:
    """Locate an MMDeploy config.

    Args:
        name: The name of a built-in deploy config, or the path of a file.

    Returns:
        The path of the config file.

    Raises:
        InputError: If `name` is neither.
    """
    return _find_builtin_or_user_file(name, "deploy/*.py", "deploy config")


def find_study_config(name: str | Path) -> Path:
    """Locate a study file.

    Args:
        name: The name of a built-in study, or the path of a file.

    Returns:
        The path of the TOML file.

    Raises:
        InputError: If `name` is neither.
    """
    return _find_builtin_or_user_file(name, "studies/*.toml", "study")


def _find_builtin_or_user_file(name: str | Path, glob_pattern: str, description: str) -> Path:
    builtin_paths = {path.stem: path for path in _CONFIG_ROOT.glob(glob_pattern)}
    if str(name) not in builtin_paths and not Path(name).is_file():
        builtin_names = ", ".join(sorted(builtin_paths))
        raise InputError(name, f"no such {description} or file; the built-in ones are {builtin_names}")
    return builtin_paths.get(str(name), Path(name))
