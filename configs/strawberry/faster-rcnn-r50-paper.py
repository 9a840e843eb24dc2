_base_ = ["../_base_/models/faster-rcnn-r50.py", "../_base_/schedules/strawberry-paper.py"]
