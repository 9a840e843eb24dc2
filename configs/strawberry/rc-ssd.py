_base_ = ["../_base_/models/rc-ssd.py", "../_base_/schedules/crops-large.py"]

input_size = None
keep_ratio = True
