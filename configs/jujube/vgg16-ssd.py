_base_ = ["../_base_/models/vgg16-ssd.py", "../_base_/schedules/default-large.py"]
