"""Copy a checkpoint into the package as a pretrained model, and export it.

Usage: python tools/publish_model.py CHECKPOINT NAME, where NAME is in `PRETRAINED_MODELS`.
"""

import sys
from pathlib import Path

import torch

from mmfruit.cli import main
from mmfruit.engine.checkpoint import read_checkpoint, write_checkpoint
from mmfruit.pretrained import resolve_weights_path

source_path, model_name = sys.argv[1:]
checkpoint = read_checkpoint(source_path)
# Halves the file size. The export is made from the rounded weights, so that the two match.
checkpoint["state_dict"] = {
    key: value.to(torch.float16) if value.dim() > 1 else value for key, value in checkpoint["state_dict"].items()
}
checkpoint_path = Path(resolve_weights_path(model_name, ".pth"))
write_checkpoint(checkpoint, checkpoint_path)
sys.exit(main(["export", str(checkpoint_path), str(resolve_weights_path(model_name, ".onnx"))]))
