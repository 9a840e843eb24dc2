"""No type that a checkpoint may name opens, imports or evaluates a string from that checkpoint."""

import ast
import inspect
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest
import torch

import mmfruit.plugins  # noqa: F401
from mmfruit.engine.config import allow_list
from mmfruit.engine.config.validation import _ConfigValidator
from mmfruit.errors import InputError

MARKER = "marker_word"
# The same marker as a path, a URL, an attribute, an expression and a timm source.
MARKER_FORMS = [f"./{MARKER}", f"file://{MARKER}", f"{MARKER}.py", f"{MARKER}()", f"local-dir:{MARKER}"]
AUDITED_EVENTS = {"open", "import", "compile", "exec", "os.listdir", "os.scandir", "os.mkdir"}
# Functions that open, import or evaluate their argument.
SINK_NAMES = {"eval", "exec", "open", "import_module", "__import__", "fromfile", "load_checkpoint", "from_pretrained"}
# Each allowed class's methods that call one, and why no stored string gets there.
REVIEWED_SINKS = {
    # These load `pretrained` or an `init_cfg` of type `Pretrained`, which validation rejects or removes.
    "DetectoRS_ResNet.init_weights",
    "PyramidVisionTransformer.init_weights",
    "SwinTransformer.init_weights",
    "VGG.init_weights",
    # These write files of fixed names in the work directory.
    "FruitRunner._write_run_files",
    "LocalVisBackend._dump",
    # Only with `out_dir`, which cannot be a string.
    "LoggerHook.after_run",
    # Methods that `FruitCheckpointHook` never reaches, since it overrides their callers.
    "CheckpointHook._save_checkpoint_with_step",
    # These load `load_from`, which is never read from a checkpoint.
    "Runner.load_or_resume",
    "Runner.resume",
}


@cache
def list_allowed_types():
    names = set()
    for registry in allow_list.list_registries():
        names.update(registry.module_dict, registry.root.module_dict)
        for scope, child in registry.root.children.items():
            names.update(f"{scope}.{name}" for name in child.module_dict if scope != registry.scope)
    return [
        (name, cls)
        for name in sorted(filter(allow_list.is_allowed_type, names))
        for cls in allow_list.find_registered_classes(name)
        if not allow_list.is_user_class(cls)
    ]


def is_accepted(entry):
    try:
        _ConfigValidator("model.pth").validate_dict(entry, ("model",), None)
    except InputError:
        return False
    return True


@pytest.fixture(scope="module")
def marker_events():
    """The audit events that mention the marker. An audit hook cannot be removed, so it is disabled afterwards."""
    events = []
    enabled_events = set(AUDITED_EVENTS)

    def record_event(event, args):
        if event in enabled_events and MARKER in str(args[0]):
            events.append(event)

    sys.addaudithook(record_event)
    yield events
    enabled_events.clear()


@pytest.fixture
def marker_files(monkeypatch):
    Path(MARKER).touch()
    Path(f"{MARKER}.py").touch()
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop(MARKER, None)


def construct(cls, arguments):
    """Call `cls` with `arguments`, and with placeholders for its other required parameters."""
    parameters = inspect.signature(cls).parameters.values()
    required_names = [
        parameter.name
        for parameter in parameters
        if parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]
    for placeholder in (32, [32, 32], None):
        with suppress(Exception), torch.device("meta"):
            return cls(**dict.fromkeys(required_names, placeholder) | arguments)


def test_audited_types_are_registered():
    assert [name for name in allow_list.AUDITED_TYPES if not allow_list.is_allowed_type(name)] == []


def test_no_argument_accepts_path_url_or_code():
    accepted = [
        (name, argument, text)
        for name, cls in list_allowed_types()
        for argument in allow_list.list_arguments(cls)
        for text in MARKER_FORMS
        if is_accepted({"type": name, argument: text})
    ]
    assert len(list_allowed_types()) > 300
    assert accepted == []


def test_no_constructor_opens_imports_or_evaluates_accepted_string(marker_events, marker_files, mmdet_scope):
    accepted = [
        (name, cls, argument)
        for name, cls in list_allowed_types()
        for argument in allow_list.list_arguments(cls)
        if is_accepted({"type": name, argument: MARKER})
    ]
    assert len(accepted) > 100
    for name, cls, argument in accepted:
        marker_events.clear()
        construct(cls, {argument: MARKER})
        assert marker_events == [], f"{name}.{argument}"


@pytest.mark.parametrize(
    ("name", "argument", "other_arguments"),
    [
        ("CameraMotionCompensation", "warp_mode", {}),
        ("RandomResize", "resize_type", {}),
        ("mmpretrain.TIMMBackbone", "checkpoint_path", {"model_name": "resnet10t"}),
    ],
)
def test_audit_hook_detects_rejected_argument(
    name, argument, other_arguments, marker_events, marker_files, mmdet_scope
):
    marker_events.clear()
    construct(allow_list.find_registered_classes(name)[0], other_arguments | {argument: MARKER})
    assert marker_events
    assert not is_accepted({"type": name, argument: MARKER})


@cache
def list_sink_callers(source_path):
    """Return `CLASS.METHOD` for each method in a file that calls one of `SINK_NAMES`."""
    callers = []
    for class_node in ast.parse(Path(source_path).read_text(encoding="utf-8")).body:
        for method in class_node.body if isinstance(class_node, ast.ClassDef) else ():
            # `Module.eval()` has no argument.
            calls = [node.func for node in ast.walk(method) if isinstance(node, ast.Call) and node.args]
            if any(getattr(call, "id", getattr(call, "attr", "")) in SINK_NAMES for call in calls):
                callers.append((class_node.name, method.name))
    return callers


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_no_method_calls_unreviewed_sink():
    """Covers the code that runs after construction, and constructors that the placeholders do not satisfy."""
    base_classes = {base for _, cls in list_allowed_types() for base in getattr(cls, "__mro__", ())}
    sink_callers = {
        f"{class_name}.{method_name}"
        for base in base_classes
        if base.__module__.partition(".")[0] not in sys.stdlib_module_names
        and not base.__module__.startswith("torch._C")
        for class_name, method_name in list_sink_callers(inspect.getsourcefile(base))
        if class_name == base.__name__
    }
    assert "SwinTransformer.init_weights" in sink_callers
    assert sink_callers <= REVIEWED_SINKS
