# The last stage of the `fruit` model, with more belts. Set `pretrained_detector` to the second stage's checkpoint.
_base_ = "./fruit-stage2.py"

train_pipeline = _base_.train_pipeline
train_pipeline[2].update(prob=0.45, belt_prob=0.45)
train_cfg = dict(minutes=4, validations=1)
optim_wrapper = dict(optimizer=dict(lr=3e-4))
