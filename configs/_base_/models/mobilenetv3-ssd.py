_base_ = "./ssd.py"

_separable = dict(use_depthwise=True, norm_cfg=dict(type="BN"), act_cfg=dict(type="ReLU6"))
model = dict(
    backbone=dict(type="SSDMobileNetV3"),
    neck=dict(
        out_channels=(672, 960, 512, 256, 256, 128),
        level_strides=(2, 2, 2, 2),
        level_paddings=(1, 1, 1, 1),
        **_separable,
    ),
    bbox_head=dict(anchor_generator=dict(strides=[16, 32, 64, None, None, None]), **_separable),
)
del _separable
