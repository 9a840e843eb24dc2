# The recipe on crops for the YOLOs, which have no ImageNet weights: Muon, one learning rate for all layers, EMA.
_base_ = "./crops.py"

train_dataloader = dict(batch_size=16)
optim_wrapper = dict(
    optimizer=dict(type="CholeskyMuon", lr=4e-3), paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=1)))
)
auto_scale_lr = dict(base_batch_size=16)
custom_hooks = [dict(type="EMAHook", ema_type="ExpMomentumEMA", momentum=0.02, gamma=100, update_buffers=True)]
