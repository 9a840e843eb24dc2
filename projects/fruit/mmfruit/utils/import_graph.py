"""The user's source files that a module imports, found by parsing, so that imports inside functions count too."""

import ast
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import find_spec, resolve_name
from pathlib import Path

# These are never the user's, even when they are installed from a source checkout.
_LIBRARY_PACKAGES = sys.stdlib_module_names | {"mmcv", "mmdeploy", "mmdet", "mmengine", "mmfruit", "mmpretrain"}
_INSTALL_DIRECTORY_NAMES = {"site-packages", "dist-packages"}


def find_user_sources(module_names: Iterable[str], user_packages: Iterable[str] = ()) -> dict[str, Path]:
    """Follow the imports of some modules, without running any. Installed libraries are not followed.

    Args:
        module_names: The modules to start from, by absolute name.
        user_packages: Top-level packages that are followed even if they are installed.

    Returns:
        The file of each of those modules and of everything that they import, by module name.
    """
    user_packages = set(user_packages)
    sources = {}
    visited_names = set()
    pending_names = list(module_names)
    while pending_names:
        name = pending_names.pop()
        if not name or name in visited_names:
            continue
        visited_names.add(name)
        # Importing a module runs its parent packages.
        pending_names.append(name.rpartition(".")[0])
        path = _locate_module(name)
        is_installed = path is not None and not _INSTALL_DIRECTORY_NAMES.isdisjoint(path.parts)
        if path and (not is_installed or name.partition(".")[0] in user_packages):
            sources[name] = path
            pending_names += _iter_imported_names(name, path)
    return sources


def _locate_module(name: str) -> Path | None:
    """Return the file of a module outside `_LIBRARY_PACKAGES`. `find_spec` alone would import its parents."""
    top_level_name, *submodule_names = name.split(".")
    if top_level_name in _LIBRARY_PACKAGES:
        return None
    try:
        spec = find_spec(top_level_name)
    except ValueError:  # It was created at run time, as `__main__` may be.
        return None
    if spec is None:
        return None
    if not submodule_names:
        return Path(spec.origin) if spec.origin and spec.has_location else None
    stems = [Path(directory, *submodule_names) for directory in spec.submodule_search_locations or ()]
    candidates = [path for stem in stems for path in (stem / "__init__.py", stem.with_suffix(".py"))]
    return next(filter(Path.is_file, candidates), None)


def _iter_imported_names(module_name: str, path: Path) -> Iterator[str]:
    """Yield every name that may be a module which the file imports."""
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError:  # An extension module, or a file that cannot be imported either.
        return
    package = module_name if path.stem == "__init__" else module_name.rpartition(".")[0]
    for node in ast.walk(tree):
        # A relative name may reach beyond its package.
        with suppress(ImportError):
            match node:
                case ast.Import():
                    yield from (alias.name for alias in node.names)
                case ast.ImportFrom():
                    parent = resolve_name("." * node.level + (node.module or ""), package)
                    yield from (f"{parent}.{alias.name}" for alias in node.names)
                case ast.Call(
                    func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
                    args=[ast.Constant(value=str(name)), *_],
                ):
                    yield resolve_name(name, package)
