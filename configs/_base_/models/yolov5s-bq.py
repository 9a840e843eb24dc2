_base_ = "./yolov5s-b.py"

# `loss_weight` equals the box loss's total weight: 0.05 on each of three levels.
model = dict(bbox_head=dict(quality_loss=dict(type="QualityFocalLoss", loss_weight=0.15)))
