# Without `_base_`, MMEngine would parse this file as a lazy-import config because of the import.
_base_ = []
from mmfruit.stack.stock_configs import stock_model

# The jujube SSD paper trains its baselines as it does its own model (sections 2.3 and 3.5).
input_size = 300
keep_ratio = True

model = stock_model(
    "_base_/models/retinanet_r50_fpn.py",
    backbone=dict(_delete_=True, type="BalancedResNet50"),
    bbox_head=dict(num_classes=None),
    train_cfg=dict(assigner=dict(ignore_iof_thr=0.5)),
    test_cfg=dict(score_thr=0.001, nms_pre=5000, max_per_img=None),
)
