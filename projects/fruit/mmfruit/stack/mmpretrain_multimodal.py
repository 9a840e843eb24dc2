"""Where `transformers` is installed, MMPreTrain imports its multimodal models, which fail on version 5.

No backbone could then be imported.
"""


def apply_patch() -> None:
    """Disable the multimodal models where they cannot be imported."""
    from mmpretrain.utils import dependency

    if dependency.satisfy_requirement("transformers>=5"):
        dependency.WITH_MULTIMODAL = False
