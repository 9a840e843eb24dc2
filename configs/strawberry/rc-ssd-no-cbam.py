_base_ = ["../_base_/models/rc-ssd-no-cbam.py", "../_base_/schedules/crops-large.py"]

input_size = None
keep_ratio = True
