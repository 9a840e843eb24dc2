# The recipe of the RC-SSD paper.
_base_ = ["../datasets/folder.py", "../runtime.py"]

pretrained = False
freeze_stem = False
fit_priors = False
prior_match_iou = 0.5
one_box_per_fruit = False
joint_score = False

train_pipeline = [
    dict(type="LoadPhoto"),
    dict(type="RandomView", flip_horizontal=0.5, flip_vertical=0.5, quarter_turns=True),
    dict(type="PackDetInputs"),
]
train_dataloader = dict(batch_size=16)
train_cfg = dict(type="BudgetLoop", max_epochs=300, minutes=None, validations=60)
optim_wrapper = dict(type="OptimWrapper", optimizer=dict(type="Adam", lr=2e-3, fused=True))
param_scheduler = [dict(type="BudgetCosineLR")]
auto_scale_lr = dict(enable=False, base_batch_size=16)
