# default-large.py, on crops.
_base_ = "./crops.py"

optim_wrapper = dict(optimizer=dict(lr=4e-4))
