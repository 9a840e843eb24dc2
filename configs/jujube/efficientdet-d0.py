_base_ = ["../_base_/models/efficientdet-d0.py", "../_base_/schedules/default.py"]
