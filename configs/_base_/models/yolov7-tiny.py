_base_ = "./yolov5s.py"

model = dict(backbone=dict(type="YOLOv7TinyBackbone"), neck=dict(type="YOLOv7TinyNeck"))
