# The recipe of the YOLOv5s-BQC paper. What it does not specify is YOLOv5's default: mosaics, warm-up, EMA, Nesterov.
_base_ = ["../datasets/folder.py", "../runtime.py"]

pretrained = True
freeze_stem = False
fit_priors = True
prior_match_iou = 0.5
one_box_per_fruit = False
joint_score = True

train_pipeline = [
    dict(type="LoadPhoto"),
    dict(type="RandomView", zoom=(0.55, 1.5), flip_horizontal=0.5, flip_vertical=0.5, mosaic=1),
    dict(type="RandomBrightness", gain=1.35, gamma=1.25),
    dict(type="RandomBlurAndNoise", blur=1.5, noise=10, chance=0.25),
    dict(type="PackDetInputs"),
]
train_dataloader = dict(batch_size=32)
train_cfg = dict(type="BudgetLoop", max_epochs=400, minutes=None, validations=80)
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="SGD", lr=0.01, momentum=0.937, nesterov=True, weight_decay=5e-4),
    paramwise_cfg=dict(flat_decay_mult=0),
    # Without clipping, the SSDs and YOLOv3 diverge at this learning rate.
    clip_grad=dict(max_norm=10),
)
param_scheduler = [dict(type="BudgetCosineLR", warmup=0.02, final=0.01)]
custom_hooks = [dict(type="EMAHook", ema_type="ExpMomentumEMA", momentum=1e-4, gamma=2000, update_buffers=True)]
auto_scale_lr = dict(enable=False, base_batch_size=32)
