"""MMDeploy on current Python and PyTorch. Only export needs these patches, so `mmfruit.export` applies them."""

import sys
from importlib import import_module
from typing import Any

import torch

# The first part of every path that a rewriter names.
_REWRITTEN_PACKAGES = ("torch", "torchvision", "mmcv", "mmdet", "mmengine", "mmdeploy", "mmpretrain", "mmfruit")


def _provide_rewriter_globals() -> None:
    """Rewriters expect `exec("import x")` to create a local variable, which it does not since Python 3.13."""
    packages = {package: import_module(package) for package in _REWRITTEN_PACKAGES}
    for name in ("function_rewriter", "rewriter_utils"):
        vars(import_module(f"mmdeploy.core.rewriters.{name}")).update(packages)


def _select_tracing_exporter() -> None:
    """MMDeploy's rewriters are written for the tracing exporter, which is no longer PyTorch's default."""
    import_module("mmdeploy.apis.onnx")
    vars(sys.modules["mmdeploy.apis.onnx.export"])["torch"] = _TracingTorch()


class _TracingTorch:
    """`torch`, as MMDeploy's exporter sees it."""

    def __getattr__(self, name: str) -> Any:
        return self if name == "onnx" else getattr(torch, name)

    @staticmethod
    def export(*args: Any, **options: Any) -> Any:
        return torch.onnx.export(*args, **options, dynamo=False)


def _restore_cast_long() -> None:
    """MMDeploy's RoIAlign imports this from PyTorch."""
    vars(import_module("torch.onnx.symbolic_opset9")).setdefault(
        "_cast_Long", lambda graph, value, _non_blocking: graph.op("Cast", value, to_i=7)
    )


def apply_patch() -> None:
    """Apply all three patches."""
    _provide_rewriter_globals()
    _select_tracing_exporter()
    _restore_cast_long()
