"""MMEngine and MMCV call `pkgutil.find_loader` and `pkg_resources`, which Python and setuptools have removed."""

import pkgutil
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

# The modules that import `is_installed` or `get_installed_path` by name.
_PATCHED_MODULES = (
    "mmengine.utils.package_utils",
    "mmengine.utils",
    "mmengine.config.config",
    "mmengine.config.utils",
    "mmengine.hub.hub",
)


def find_loader(name: str) -> object | None:
    spec = find_spec(name)
    return spec.loader if spec else None


def is_installed(package: str) -> bool:
    spec = find_spec(package)
    return spec is not None and spec.origin is not None


def get_installed_path(package: str) -> str:
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"{package} is not installed", name=package)
    return str(Path(spec.origin).parent)


def apply_patch() -> None:
    """Replace those calls with `importlib`."""
    vars(pkgutil).setdefault("find_loader", find_loader)
    for module in map(import_module, _PATCHED_MODULES):
        for replacement in (is_installed, get_installed_path):
            if hasattr(module, replacement.__name__):
                setattr(module, replacement.__name__, replacement)
