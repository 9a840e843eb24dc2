"""The training batch sampler."""

from collections.abc import Iterator
from itertools import batched
from math import ceil

from mmdet.registry import DATA_SAMPLERS
from mmengine.dataset import DefaultSampler


@DATA_SAMPLERS.register_module()
class FruitBatchSampler:
    """A batch sampler whose `batch_size` can change between epochs. Setting `stopped` ends the epoch early.

    A batch of one image holds that image twice, because BatchNorm cannot normalize a single 1x1 feature map.

    Args:
        sampler: The source of the dataset indices.
        batch_size: The number of indices in each batch but the last.
    """

    def __init__(self, sampler: DefaultSampler, batch_size: int) -> None:
        self.sampler = sampler
        self.batch_size = batch_size
        self.stopped = False

    def __iter__(self) -> Iterator[list[int]]:
        for indices in batched(self.sampler, self.batch_size, strict=False):
            if self.stopped:
                return
            yield list(indices * 2 if len(indices) == 1 else indices)

    def __len__(self) -> int:
        return ceil(len(self.sampler) / self.batch_size)
