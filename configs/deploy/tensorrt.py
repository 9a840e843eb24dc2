# Untested: this has not run on a GPU. The range of input shapes is filled in from the model.
_base_ = "./onnxruntime.py"

backend_config = dict(type="tensorrt", common_config=dict(fp16_mode=False, max_workspace_size=1 << 30))
