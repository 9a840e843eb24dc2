_base_ = "./ssd.py"

input_size = 320
paper_input = dict(input_size=input_size)
model = dict(
    backbone=dict(type="RCSSDResNet"),
    neck=dict(
        out_channels=(1024, 512, 512, 256, 256, 256),
        level_strides=(2, 2, 2, 1, 1),
        level_paddings=(1, 1, 1, 0, 0),
        norm_cfg=dict(type="BN"),
    ),
    bbox_head=dict(anchor_generator=dict(strides=[8, 16, 32, 64, None, None])),
)
