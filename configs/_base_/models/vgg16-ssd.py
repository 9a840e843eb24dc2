_base_ = "./ssd.py"

model = dict(
    backbone=dict(type="SSDVGG16"),
    neck=dict(
        out_channels=(512, 1024, 512, 256, 256, 256),
        level_strides=(2, 2, 1, 1),
        level_paddings=(1, 1, 0, 0),
        l2_norm_scale=20,
    ),
    bbox_head=dict(
        anchor_generator=dict(strides=[8, 16, 32, 64, None, None], ratios=[[2], [2, 3], [2, 3], [2, 3], [2], [2]])
    ),
)
