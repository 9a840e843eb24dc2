"""Patches for upstream defects that no registered subclass can reach. Importing this applies them."""

import warnings

from mmfruit.utils.logging import hide_upstream_syntax_warnings
from mmfruit.utils.memory import pause_garbage_collector

# MMDetection's prior generators omit `indexing`, which would warn every program that runs a checkpoint.
warnings.filterwarnings("ignore", message="torch.meshgrid", module="torch.functional")
hide_upstream_syntax_warnings()

with pause_garbage_collector():
    from mmfruit.stack import mmcv_ops, mmdet_transforms, mmengine_packages, mmpretrain_multimodal

    # In this order: the imports of each patch need the ones before it.
    mmengine_packages.apply_patch()
    mmcv_ops.apply_patch()
    mmpretrain_multimodal.apply_patch()
    mmdet_transforms.apply_patch()
