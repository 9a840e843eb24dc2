# Without `_base_`, MMEngine would parse this file as a lazy-import config because of the import.
_base_ = []
from mmfruit.stack.stock_configs import stock_model

input_size = 320
keep_ratio = True

model = stock_model(
    "_base_/models/faster-rcnn_r50_fpn.py",
    backbone=dict(_delete_=True, type="ImageNetResNet50"),
    roi_head=dict(bbox_head=dict(num_classes=None)),
    train_cfg=dict(rpn=dict(assigner=dict(ignore_iof_thr=0.5)), rcnn=dict(assigner=dict(ignore_iof_thr=0.5))),
    test_cfg=dict(rcnn=dict(score_thr=0.001, max_per_img=-1)),
)
