_base_ = "./vgg16-ssd.py"

model = dict(neck=dict(rfb=dict(type="LightRFB")))
