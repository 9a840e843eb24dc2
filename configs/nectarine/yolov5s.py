_base_ = ["../_base_/models/yolov5s.py", "../_base_/schedules/crops-scratch.py"]

input_size = None
