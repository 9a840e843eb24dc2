"""The pretrained detector that a config starts from."""

from typing import Any

from mmengine import Config

from mmfruit.engine.checkpoint import read_checkpoint
from mmfruit.engine.config.validation import load_detector_config

# A backbone's arguments that do not change which pretrained weights it takes.
_TRAINING_ARGUMENTS = {"attention", "freeze_stem", "pretrained"}


def select_initial_weights(cfg: Config) -> str | None:
    """Return the checkpoint that a new run of `cfg` loads, if any.

    Args:
        cfg: An unresolved config.

    Returns:
        Its `load_from`, or else its `pretrained_detector`. The latter needs `pretrained` and the same backbone.
    """
    name = cfg.get("pretrained_detector")
    if cfg.load_from or not (name and cfg.pretrained and cfg.model.backbone.get("pretrained", True)):
        return cfg.load_from
    pretrained_cfg = load_detector_config(read_checkpoint(name), name, cfg)
    return name if _get_architecture(cfg.model.backbone) == _get_architecture(pretrained_cfg.model.backbone) else None


def _get_architecture(backbone: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in backbone.items() if key not in _TRAINING_ARGUMENTS}
