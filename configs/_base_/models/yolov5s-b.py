_base_ = "./yolov5s.py"

model = dict(neck=dict(weighted=True, attention=dict(type="SE")))
