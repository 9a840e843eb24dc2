_base_ = "./mobilenetv3-sam-ssd.py"

model = dict(neck=dict(rfb=dict(type="LightRFB")))
