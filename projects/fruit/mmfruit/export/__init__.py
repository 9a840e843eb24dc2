"""ONNX export through MMDeploy. Importing this patches MMDeploy and registers the rewriters."""

import os
from importlib import import_module

import mmfruit.plugins  # noqa: F401
from mmfruit.stack import mmdeploy_export, mmdeploy_rewriter

# MMDeploy imports ONNX Runtime itself, which would start its telemetry.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
mmdeploy_export.apply_patch()
mmdeploy_rewriter.apply_patch()
import_module("mmfruit.export.rewriters")
