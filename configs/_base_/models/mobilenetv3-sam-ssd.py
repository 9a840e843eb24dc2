_base_ = "./mobilenetv3-ssd.py"

model = dict(backbone=dict(attention=dict(type="SAM")))
