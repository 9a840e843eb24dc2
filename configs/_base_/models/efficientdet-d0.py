# RetinaNet's anchors, coder and focal loss, with EfficientDet's network and settings.
_base_ = "./retinanet-r50.py"

model = dict(
    backbone=dict(type="ImageNetEfficientNetB0"),
    neck=dict(_delete_=True, type="BiFPN", in_channels=[40, 112, 320], out_channels=64, layers=3),
    bbox_head=dict(
        type="EfficientDetHead",
        in_channels=64,
        stacked_convs=3,
        loss_cls=dict(gamma=1.5),
        # Huber loss at 0.1 with a weight of 50, averaged over the four coordinates.
        loss_bbox=dict(type="SmoothL1Loss", beta=0.1, loss_weight=1.25),
    ),
    train_cfg=dict(assigner=dict(neg_iou_thr=0.5)),
)
