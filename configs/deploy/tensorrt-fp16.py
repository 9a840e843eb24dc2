# Untested: this has not run on a GPU.
_base_ = "./tensorrt.py"

backend_config = dict(common_config=dict(fp16_mode=True))
