# YOLOv5s v6.1. FruitRunner sets `num_classes` and, with `fit_priors`, anchor shapes fitted to the dataset.
input_size = 640
keep_ratio = True
# What `--recipe` restores in a config that trains on crops.
paper_input = dict(input_size=input_size, keep_ratio=keep_ratio)

model = dict(
    type="SingleStageDetector",
    data_preprocessor=dict(
        type="DetDataPreprocessor", mean=[0, 0, 0], std=[255, 255, 255], bgr_to_rgb=True, pad_size_divisor=32
    ),
    backbone=dict(type="YOLOv5Backbone"),
    neck=dict(type="YOLOv5Neck"),
    bbox_head=dict(
        type="YOLOv5Head",
        num_classes=None,
        in_channels=[128, 256, 512],
        anchor_generator=dict(
            type="YOLOPriorGenerator",
            strides=[8, 16, 32],
            # The anchors for COCO.
            base_sizes=[
                [(10, 13), (16, 30), (33, 23)],
                [(30, 61), (62, 45), (59, 119)],
                [(116, 90), (156, 198), (373, 326)],
            ],
        ),
    ),
    train_cfg=dict(most_anchor_ratio=4, box_weight=0.05, class_weight=0.5, objectness_weights=[4, 1, 0.4]),
    test_cfg=dict(
        nms=dict(type="nms", iou_threshold=0.5),
        score_thr=0.001,
        min_bbox_size=0,
        nms_pre=10_000,
        max_per_img=None,
        joint_score=None,
    ),
)
