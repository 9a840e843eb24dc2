"""The import directions between packages, and what importing each may load."""

import ast
import subprocess
import sys
from functools import cache
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

import pytest

import mmfruit

PACKAGE_DIRECTORY = Path(mmfruit.__file__).parent
MODULE_PATHS = {
    ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts): path
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
} | {"mmfruit.configs.__init__": Path(import_module("mmfruit.configs").__file__)}

BASE_PACKAGES = {"utils", "structures", "media"}
TORCH_FREE_PACKAGES = {*BASE_PACKAGES, "data", "runtime", "evaluation", "counting", "visualization", "reports"}
ENGINE_DEPENDENCIES = TORCH_FREE_PACKAGES - {"counting", "reports"} | {"pretrained", "stack", "models", "datasets"}
API_DEPENDENCIES = TORCH_FREE_PACKAGES | ENGINE_DEPENDENCIES | {"engine", "plugins", "configs"}
# What each package may import, besides itself and `errors`.
ALLOWED_IMPORTS = {
    "errors": set(),
    "configs": set(),
    "utils": set(),
    "structures": set(),
    "pretrained": set(),
    "media": {"utils"},
    "data": BASE_PACKAGES,
    "runtime": BASE_PACKAGES,
    "evaluation": {*BASE_PACKAGES, "data", "runtime"},
    "counting": {*BASE_PACKAGES, "runtime"},
    "visualization": TORCH_FREE_PACKAGES - {"reports"},
    "reports": TORCH_FREE_PACKAGES,
    "serving": TORCH_FREE_PACKAGES,
    "stack": {"utils"},
    "models": {"stack", "utils", "structures"},
    "datasets": {*BASE_PACKAGES, "stack", "data"},
    "engine": ENGINE_DEPENDENCIES,
    "plugins": {"utils", "stack", "models", "datasets", "engine"},
    "apis": API_DEPENDENCIES,
    "export": API_DEPENDENCIES | {"apis"},
    "study": API_DEPENDENCIES | {"apis"},
    "explain": API_DEPENDENCIES | {"apis"},
    "cli": API_DEPENDENCIES | {"apis", "explain", "export", "serving", "study", "__init__"},
    "__init__": {"pretrained", "utils", "runtime", "apis"},
    "__main__": {"cli"},
}
# By name and only for `--import`, since a user's module needs the patches before it can import MMDetection.
DEFERRED_IMPORTS = {("mmfruit.utils.user_modules", "mmfruit.plugins")}
TORCH_PACKAGES = {"stack", "models", "datasets", "engine", "plugins", "apis", "export", "explain"}
TORCH_STUDY_MODULES = {"mmfruit.study.runner", "mmfruit.study.scheduler", "mmfruit.study.estimate"}
TORCH_LIBRARIES = {"torch", "torchvision", "timm", "mmcv", "mmdeploy", "mmdet", "mmengine", "mmpretrain"}
# Packages whose `__init__.py` may import.
NONEMPTY_INIT_PACKAGES = {"models", "datasets", "engine", "counting", "stack", "export", "cli", "pretrained", "configs"}


@cache
def parse_module(module_name):
    return ast.parse(MODULE_PATHS[module_name].read_text(encoding="utf-8"))


def get_package(module_name):
    """Return the first name below `mmfruit`, or `__init__` for that package's own attributes."""
    name = f"{module_name}.".split(".")[1]
    return name if any(f"{known}.".startswith(f"mmfruit.{name}.") for known in MODULE_PATHS) else "__init__"


def iter_imports(module_name):
    """Yield the bound name and the dotted name of each import, also inside functions and through `import_module`."""
    for node in ast.walk(parse_module(module_name)):
        match node:
            case ast.Import(names=aliases):
                yield from ((alias.asname or alias.name.partition(".")[0], alias.name) for alias in aliases)
            case ast.ImportFrom(module=source, names=aliases, level=level):
                source = resolve_name("." * level + (source or ""), module_name.rpartition(".")[0])
                yield from ((alias.asname or alias.name, f"{source}.{alias.name}") for alias in aliases)
            case ast.Call(func=ast.Name(id="import_module"), args=[ast.Constant(value=name)]):
                yield None, name


def test_every_module_follows_import_directions():
    violations = [
        f"{module_name} imports {imported_name}"
        for module_name in MODULE_PATHS
        for _, imported_name in iter_imports(module_name)
        if imported_name.partition(".")[0] == "mmfruit"
        and (module_name, imported_name) not in DEFERRED_IMPORTS
        and get_package(imported_name) not in {get_package(module_name), "errors"}
        and get_package(imported_name) not in ALLOWED_IMPORTS[get_package(module_name)]
    ]
    assert violations == []


def test_torch_free_modules_load_no_torch():
    module_names = [
        name.removesuffix(".__init__")
        for name in MODULE_PATHS
        if get_package(name) not in {*TORCH_PACKAGES, "__main__"} and name not in TORCH_STUDY_MODULES
    ]
    code = f"import sys, {', '.join(module_names)}; print(sorted({TORCH_LIBRARIES} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_other_init_files_import_nothing():
    exempt_names = {"mmfruit.__init__", *(f"mmfruit.{package}.__init__" for package in NONEMPTY_INIT_PACKAGES)}
    init_names = {name for name in MODULE_PATHS if name.endswith(".__init__")} - exempt_names
    assert [name for name in init_names if any(iter_imports(name))] == []


def test_only_stack_patches_upstream_libraries():
    violations = []
    for module_name in MODULE_PATHS:
        upstream_names = {
            name for name, source in iter_imports(module_name) if source.startswith(tuple(TORCH_LIBRARIES))
        }
        for node in ast.walk(parse_module(module_name)):
            match node:
                case ast.Attribute(ctx=ast.Store(), value=target) | ast.Call(ast.Name("setattr"), [target, *_]):
                    if ast.unparse(target).partition(".")[0] in upstream_names and get_package(module_name) != "stack":
                        violations.append(f"{module_name}:{node.lineno}")
    assert violations == []


@pytest.mark.parametrize("package", ["models", "datasets", "engine"])
def test_package_exports_its_registered_classes(package):
    registered_names = {
        node.name
        for module_name in MODULE_PATHS
        if get_package(module_name) == package
        for node in parse_module(module_name).body
        if isinstance(node, ast.ClassDef)
        and any("register_module" in ast.unparse(call) for call in node.decorator_list)
    }
    exported_names = {name for name, _ in iter_imports(f"mmfruit.{package}.__init__")}
    assert registered_names
    assert registered_names - exported_names == set()
