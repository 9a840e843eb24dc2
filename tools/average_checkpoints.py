"""Average the weights of runs that started from the same weights, on the same data (a "model soup").

Usage: python tools/average_checkpoints.py OUTPUT CHECKPOINT...

Everything but the weights is the first checkpoint's. One epoch of `mmfruit train --from OUTPUT` at a learning rate of 0
then fits the BatchNorm statistics and the score threshold to the average.
"""

import sys
from pathlib import Path

import torch

from mmfruit.engine.checkpoint import read_checkpoint, write_checkpoint

output_path = Path(sys.argv[1])
if output_path.exists():
    sys.exit(f"{output_path}: already exists; the first argument is the output")
checkpoints = [read_checkpoint(path) for path in sys.argv[2:]]
state_dict = checkpoints[0]["state_dict"]
for key, value in state_dict.items():
    if value.is_floating_point():
        state_dict[key] = torch.stack([checkpoint["state_dict"][key] for checkpoint in checkpoints]).mean(0)
write_checkpoint(checkpoints[0], output_path)
