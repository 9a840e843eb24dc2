_base_ = ["../_base_/models/retinanet-r50.py", "../_base_/schedules/default.py"]

# Its neck and head have no normalization, and are unstable at the other ResNets' learning rate.
# The backbone has normalization, and weights twenty times as large as the head's, so it takes the usual 1e-3.
optim_wrapper = dict(optimizer=dict(lr=1e-4), paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=10))))
