_base_ = ["../_base_/models/fruitnet.py", "../_base_/schedules/default-crops.py"]

model = dict(
    backbone=dict(_delete_=True, type="ImageNetEfficientNetB0"),
    neck=dict(in_channels=[40, 112, 320], out_channels=96),
    bbox_head=dict(in_channels=96, layers=2),
)
