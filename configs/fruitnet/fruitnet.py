_base_ = ["../_base_/models/fruitnet.py", "../_base_/schedules/default-finetune.py"]

model = dict(
    neck=dict(bottom_up=True),
    bbox_head=dict(refiner_channels=32, refiner_steps=2, loss_label=dict(type="CrossEntropyLoss")),
)
