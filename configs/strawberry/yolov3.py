_base_ = ["../_base_/models/yolov3.py", "../_base_/schedules/default-scratch.py"]
