# The base of every SSD. FruitRunner sets `num_classes`, the head's `in_channels`, and, from the recipe,
# the assigner's IoU thresholds and the prior shapes.
input_size = 300
keep_ratio = False
# What `--recipe` restores in a config that trains on crops.
paper_input = dict(input_size=input_size, keep_ratio=keep_ratio)

model = dict(
    type="SingleStageDetector",
    data_preprocessor=dict(
        type="DetDataPreprocessor", mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], bgr_to_rgb=True
    ),
    neck=dict(type="FruitSSDNeck"),
    bbox_head=dict(
        type="FruitSSDHead",
        anchor_generator=dict(type="SSDPriorGenerator", ratios=[[2, 3]] * 6),
        bbox_coder=dict(type="DeltaXYWHBBoxCoder", target_stds=[0.1, 0.1, 0.2, 0.2]),
    ),
    train_cfg=dict(
        assigner=dict(type="MaxIoUAssigner", pos_iou_thr=None, neg_iou_thr=None, gt_max_assign_all=False),
        neg_pos_ratio=3,
        min_negatives=16,
        smoothl1_beta=1.0,
    ),
    # The number of detections is unlimited: `nms_pre` exceeds the prior count of any level.
    test_cfg=dict(
        nms=dict(type="nms", iou_threshold=0.45), score_thr=0.001, min_bbox_size=0, nms_pre=10**9, max_per_img=None
    ),
)
