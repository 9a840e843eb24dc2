# The default recipe for ResNet and VGG, whose wide 3x3 heads are unstable at the default learning rate.
_base_ = "./default.py"

optim_wrapper = dict(optimizer=dict(lr=4e-4))
