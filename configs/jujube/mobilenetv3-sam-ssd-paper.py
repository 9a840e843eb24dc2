_base_ = ["../_base_/models/mobilenetv3-sam-ssd.py", "../_base_/schedules/jujube-paper.py"]
