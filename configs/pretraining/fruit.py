# The first stage of the pretrained `fruit` model. Its model card names the datasets that `--data` must hold.
_base_ = ["../_base_/models/fruitnet.py", "../_base_/schedules/default-crops.py"]

model = dict(neck=dict(bottom_up=True), bbox_head=dict(refiner_channels=32))

classes = ["fruit"]
# `weight` balances the species. `box_scale` removes the margin that a dataset's annotators left around each fruit.
sources = [
    dict(directory="pretraining/apple-ripe", box_scale=0.9),
    dict(directory="pretraining/apple-varied", weight=3.5),
    dict(directory="pretraining/apple-young", weight=0.65, box_scale=0.87),
    dict(directory="pretraining/cherry-ripe", weight=0.9, box_scale=0.88),
    dict(directory="pretraining/cherry-young", weight=0.7, box_scale=0.76),
    dict(directory="pretraining/citrus", weight=2),
    dict(directory="pretraining/grape-berry", weight=0.3),
    dict(directory="pretraining/pepper-eggplant-okra", weight=1.7),
    dict(directory="pretraining/tomato-indoor", weight=1.5),
    dict(directory="strawberry", weight=1.2),
]

input_size = 640
crop_size = 192
train_pipeline = [
    dict(type="LoadPhoto", headroom=1),
    dict(
        type="RandomCrops",
        on_fruit=0.8,
        zoom=(0.25, 2.5),
        box_size_range=(18, 120),
        stretch=1.35,
        flip_horizontal=0.5,
        quarter_turns=True,
        mosaic=0.3,
    ),
    dict(type="PasteFruit", prob=0.4, size_range=(14, 160), belt_prob=0.1),
    dict(type="RandomColor", prob=0.7, hue=25, saturation=1.5, white_balance=0.1),
    dict(type="RandomBrightness", gain=1.5, gamma=1.4),
    dict(type="RandomBlurAndNoise", blur=1.2, noise=8, chance=0.1),
    dict(type="PackDetInputs"),
]
train_dataloader = dict(num_workers=1)
train_cfg = dict(max_epochs=9, validations=4)
optim_wrapper = dict(optimizer=dict(lr=3e-3), paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.3))))
