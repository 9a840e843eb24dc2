# The default recipe for the YOLOs, which have no ImageNet weights: mosaics, EMA, one learning rate for all layers.
_base_ = "./default.py"

train_pipeline = [
    dict(type="LoadPhoto"),
    dict(type="RandomView", zoom=(0.55, 1.5), stretch=1.15, flip_horizontal=0.5, flip_vertical=0.5, mosaic=0.7),
    dict(type="RandomBrightness", gain=1.35, gamma=1.25),
    dict(type="PackDetInputs"),
]
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=1))))
custom_hooks = [dict(type="EMAHook", ema_type="ExpMomentumEMA", momentum=0.02, gamma=100, update_buffers=True)]
