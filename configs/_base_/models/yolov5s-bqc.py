_base_ = "./yolov5s-bq.py"

model = dict(test_cfg=dict(nms=dict(type="ciou_nms")))
