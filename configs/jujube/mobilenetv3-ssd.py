_base_ = ["../_base_/models/mobilenetv3-ssd.py", "../_base_/schedules/crops.py"]

input_size = None
# The finest feature map has stride 16.
input_scale = 1.4
keep_ratio = True
