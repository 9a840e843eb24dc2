_base_ = ["../_base_/models/vgg16-rfb-ssd.py", "../_base_/schedules/crops-large.py"]

input_size = None
keep_ratio = True
