# The recipe of the jujube SSD paper. ImageNet weights replace its VOC weights.
_base_ = ["../datasets/folder.py", "../runtime.py"]

pretrained = True
freeze_stem = False
fit_priors = False
prior_match_iou = 0.5
one_box_per_fruit = False
joint_score = False

train_pipeline = [
    dict(type="LoadPhoto"),
    dict(type="RandomView", flip_horizontal=0.5, flip_vertical=0.5),
    dict(type="RandomBrightness", gain=1.35),
    dict(type="PackDetInputs"),
]
train_dataloader = dict(batch_size=16)
train_cfg = dict(type="BudgetLoop", max_epochs=100, minutes=None, validations=None)
val_cfg = dict(type="LossValLoop")
optim_wrapper = dict(type="OptimWrapper", optimizer=dict(type="Adam", lr=5e-4, fused=True))
# 50 epochs with a frozen backbone, then 50 at batch size 8 and a learning rate of 1e-4.
custom_hooks = [dict(type="UnfreezeHook", at=0.5, batch_size=8, lr_factor=0.2)]
# `patience=2` halves the learning rate on the third epoch without a decrease in `val_loss`.
param_scheduler = [dict(type="PlateauLR", monitor="val_loss", factor=0.5, patience=2, threshold=0)]
auto_scale_lr = dict(enable=False, base_batch_size=16)
