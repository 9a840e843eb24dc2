_base_ = ["../_base_/models/yolov7-tiny.py", "../_base_/schedules/crops-scratch.py"]

input_size = None
