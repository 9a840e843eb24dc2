_base_ = ["../_base_/models/mobilenetv3-sam-ssd.py", "../_base_/schedules/crops.py"]

input_size = None
keep_ratio = True
