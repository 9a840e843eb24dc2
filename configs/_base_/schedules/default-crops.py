# The default recipe for FruitNet: small crops, at the scale at which inference runs on the whole image.
_base_ = "./default.py"

# None fits the size to the dataset's boxes.
crop_size = None
train_pipeline = [
    dict(type="LoadPhoto", headroom=1),
    dict(type="RandomCrops", on_fruit=0.9, zoom=(0.5, 1.4), stretch=1.2, flip_horizontal=0.5, mosaic=0.5),
    dict(type="RandomBrightness", gain=1.35, gamma=1.25),
    dict(type="PackDetInputs"),
]
train_dataloader = dict(batch_size=16)
train_cfg = dict(max_epochs=30, validations=5)
optim_wrapper = dict(optimizer=dict(lr=4e-3), paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.25))))
auto_scale_lr = dict(base_batch_size=16)
