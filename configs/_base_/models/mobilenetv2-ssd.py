_base_ = "./mobilenetv3-ssd.py"

input_size = 320
paper_input = dict(input_size=input_size)
model = dict(backbone=dict(type="SSDMobileNetV2"), neck=dict(out_channels=(576, 1280, 512, 256, 256, 128)))
