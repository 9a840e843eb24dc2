custom_imports = dict(imports=["mmfruit.plugins"])
runner_type = "FruitRunner"
default_scope = "mmdet"

# "cpu", "cuda" or "cuda:N"; None selects a GPU if there is one.
device = None
# float16 on a GPU; bfloat16 on a CPU that supports it.
mixed_precision = True
randomness = dict(seed=0)

default_hooks = dict(
    logger=dict(type="LoggerHook", interval=50),
    checkpoint=dict(type="FruitCheckpointHook"),
    finite_loss=dict(type="FiniteLossHook"),
    progress=dict(type="ProgressHook"),
)
# cuDNN's benchmark is off: it repeats its search for every input shape. On CPUs, gloo replaces NCCL.
env_cfg = dict(cudnn_benchmark=False, dist_cfg=dict(backend="nccl"), mp_cfg=dict(mp_start_method=None))
# The console's level. The log file receives every message.
log_level = "WARNING"
load_from = None
resume = False
