"""The registered dataset, batch sampler and transforms."""

import mmfruit.stack  # noqa: F401  (MMDetection cannot be imported without its patches)
from mmfruit.datasets.batch_sampler import FruitBatchSampler
from mmfruit.datasets.fruit_dataset import FruitDataset
from mmfruit.datasets.transforms.color import RandomBlurAndNoise, RandomBrightness, RandomColor
from mmfruit.datasets.transforms.geometric import RandomCrops, RandomView
from mmfruit.datasets.transforms.loading import LoadPhoto, ResizePhoto
from mmfruit.datasets.transforms.paste import PasteFruit

__all__ = [
    "FruitBatchSampler",
    "FruitDataset",
    "LoadPhoto",
    "PasteFruit",
    "RandomBlurAndNoise",
    "RandomBrightness",
    "RandomColor",
    "RandomCrops",
    "RandomView",
    "ResizePhoto",
]
