# None fits the size to the dataset's boxes.
input_size = None
keep_ratio = True

model = dict(
    type="SingleStageDetector",
    data_preprocessor=dict(
        type="DetDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
        pad_size_divisor=32,
    ),
    backbone=dict(type="ImageNetMobileNetV4", last_blocks=3),
    neck=dict(type="FruitNetNeck", in_channels=[64, 96, 128], out_channels=64),
    bbox_head=dict(
        type="FruitNetHead",
        num_classes=None,
        in_channels=64,
        strides=[8, 16, 32],
        layers=1,
        # `alpha=0.5` halves the unbalanced quality focal loss, which `loss_weight=2` restores.
        loss_cls=dict(type="BalancedQualityFocalLoss", alpha=0.5, gamma=2, loss_weight=2),
        loss_bbox=dict(type="CompleteIoULoss", loss_weight=2),
    ),
    test_cfg=dict(
        nms=dict(type="nms", iou_threshold=0.5), score_thr=0.001, min_bbox_size=0, nms_pre=10_000, max_per_img=None
    ),
)
