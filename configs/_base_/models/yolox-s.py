# Without `_base_`, MMEngine would parse this file as a lazy-import config because of the import.
_base_ = []
from mmfruit.stack.stock_configs import stock_model

input_size = 640
keep_ratio = True

model = stock_model(
    "yolox/yolox_s_8xb8-300e_coco.py",
    # Upstream's random resizing ignores `input_size`. The recipes' `zoom` replaces it.
    data_preprocessor=dict(batch_augments=None),
    # At upstream's momentum of 0.03, BatchNorm's running statistics lag behind a short run.
    backbone=dict(norm_cfg=dict(momentum=0.1)),
    neck=dict(norm_cfg=dict(momentum=0.1)),
    bbox_head=dict(num_classes=None, norm_cfg=dict(momentum=0.1)),
    test_cfg=dict(score_thr=0.001),
)
