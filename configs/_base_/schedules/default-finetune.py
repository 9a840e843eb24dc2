# The default recipe for `fruitnet`, which starts from a detector of fruit.
_base_ = "./default-crops.py"

# Supplies every layer that fits. With None, or with another backbone, the backbone starts from ImageNet.
pretrained_detector = "fruit"
train_pipeline = [
    dict(type="LoadPhoto", headroom=1),
    # Few mosaics, because their windows truncate large fruit.
    dict(type="RandomCrops", on_fruit=0.9, zoom=(0.5, 1.4), stretch=1.2, flip_horizontal=0.5, mosaic=0.2),
    dict(type="RandomBrightness", gain=1.35, gamma=1.25),
    dict(type="PackDetInputs"),
]
# All classes start with the same predictor weights. Unless these diverge quickly, the label loss changes the
# pretrained features instead, which loosens the boxes.
optim_wrapper = dict(optimizer=dict(lr=3e-3), paramwise_cfg=dict(custom_keys=dict(predictors=dict(lr_mult=5))))
