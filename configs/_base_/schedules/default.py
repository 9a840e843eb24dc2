# The default recipe, for a few hundred images on a CPU.
_base_ = ["../datasets/folder.py", "../runtime.py"]

pretrained = True
freeze_stem = True
fit_priors = True
# Below SSD's 0.5, which a box smaller than a feature map's cell seldom reaches with any prior.
prior_match_iou = 0.35
one_box_per_fruit = True
joint_score = False

train_pipeline = [
    dict(type="LoadPhoto"),
    dict(type="RandomView", zoom=(0.7, 1.7), stretch=1.25, flip_horizontal=0.5, flip_vertical=0.5),
    dict(type="RandomBrightness", gain=1.35, gamma=1.25),
    dict(type="PackDetInputs"),
]
train_dataloader = dict(batch_size=8)
train_cfg = dict(type="BudgetLoop", max_epochs=120, minutes=None, validations=15)
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=2e-3, weight_decay=0.05, fused=True),
    paramwise_cfg=dict(flat_decay_mult=0, custom_keys=dict(backbone=dict(lr_mult=0.5))),
)
param_scheduler = [dict(type="BudgetCosineLR", warmup=0.03, final=0.01)]
auto_scale_lr = dict(enable=False, base_batch_size=8)
