_base_ = ["../_base_/models/yolox-s.py", "../_base_/schedules/nectarine-paper.py"]
