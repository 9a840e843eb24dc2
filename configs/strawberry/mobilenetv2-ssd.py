_base_ = ["../_base_/models/mobilenetv2-ssd.py", "../_base_/schedules/default.py"]
