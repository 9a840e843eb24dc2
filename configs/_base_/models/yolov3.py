# Without `_base_`, MMEngine would parse this file as a lazy-import config because of the import.
_base_ = []
from mmfruit.stack.stock_configs import stock_model

input_size = 320
keep_ratio = True

model = stock_model(
    "yolo/yolov3_d53_8xb8-ms-608-273e_coco.py",
    # Darknet-53 starts from random weights, so its BatchNorm statistics must be updated.
    backbone=dict(init_cfg=None, norm_eval=False),
    bbox_head=dict(num_classes=None, anchor_generator=dict(type="YOLOPriorGenerator")),
    test_cfg=dict(score_thr=0.001, conf_thr=0.001, nms_pre=10_000, max_per_img=None),
)
