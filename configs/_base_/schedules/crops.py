# The default recipe, on crops at the scale at which inference runs on the whole image. A config that inherits it also
# sets `input_size = None`, which fits that scale to the dataset's boxes, and `keep_ratio = True`.
_base_ = "./default.py"

# Multiplies the size to which small boxes are fitted.
input_scale = 1
# None fits the size to the dataset's boxes.
crop_size = None
train_pipeline = [
    dict(type="LoadPhoto", headroom=1),
    dict(
        type="RandomCrops",
        on_fruit=0.9,
        zoom=(0.6, 1.5),
        stretch=1.2,
        flip_horizontal=0.5,
        flip_vertical=0.5,
        mosaic=0.5,
    ),
    dict(type="RandomBrightness", gain=1.35, gamma=1.25),
    dict(type="PackDetInputs"),
]
train_cfg = dict(max_epochs=60, validations=5)
