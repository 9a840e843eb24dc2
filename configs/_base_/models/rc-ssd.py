_base_ = "./rc-ssd-no-cbam.py"

model = dict(neck=dict(attention=dict(type="CBAM")))
