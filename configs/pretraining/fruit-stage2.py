# The second stage of the `fruit` model. Set `pretrained_detector` to the first stage's checkpoint.
_base_ = "./fruit.py"

pretrained_detector = "fruit"
model = dict(type="ColorSupervisedDetector", bbox_head=dict(refiner_steps=2))

# Boxes keep most of their margin, since people who label small fruit leave one.
sources = [
    dict(directory="pretraining/apple-ripe", box_scale=0.95),
    dict(directory="pretraining/apple-varied", weight=3.5),
    dict(directory="pretraining/apple-young", weight=0.8),
    dict(directory="pretraining/cherry-ripe", weight=0.7, box_scale=0.94),
    dict(directory="pretraining/cherry-young", weight=0.6, box_scale=0.9),
    dict(directory="pretraining/citrus", weight=2),
    dict(directory="pretraining/grape-berry", weight=0.25),
    dict(directory="pretraining/pepper-eggplant-okra", weight=1.7),
    dict(directory="pretraining/tomato-indoor", weight=1.8),
    dict(directory="strawberry", weight=1.7),
]

# Larger crops hold larger fruit, and enough background to train the coarsest level's negatives.
crop_size = 256
train_pipeline = [
    dict(type="LoadPhoto", headroom=1),
    dict(
        type="RandomCrops",
        on_fruit=0.8,
        zoom=(0.25, 3),
        box_size_range=(16, 150),
        stretch=1.35,
        flip_horizontal=0.5,
        mosaic=0.35,
    ),
    dict(type="PasteFruit", prob=0.35, size_range=(16, 220), belt_prob=0.1),
    dict(type="RandomColor", prob=0.6, hue=15, saturation=1.4, white_balance=0.08),
    dict(type="RandomBrightness", gain=1.5, gamma=1.4),
    dict(type="RandomBlurAndNoise", blur=1.2, noise=8, chance=0.1),
    dict(type="PackDetInputs"),
]
# For each of two processes.
train_dataloader = dict(batch_size=8, num_workers=0)
train_cfg = dict(minutes=68)
optim_wrapper = dict(optimizer=dict(lr=2.5e-3), paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.25))))
