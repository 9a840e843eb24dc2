_base_ = ["../_base_/models/yolov5s-bqc.py", "../_base_/schedules/default-scratch.py"]
