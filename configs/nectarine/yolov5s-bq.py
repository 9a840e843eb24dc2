_base_ = ["../_base_/models/yolov5s-bq.py", "../_base_/schedules/crops-scratch.py"]

input_size = None
