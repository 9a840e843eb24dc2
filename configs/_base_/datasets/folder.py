# Any annotated dataset. FruitRunner propagates `data_root`, `classes`, `input_size` and the two pipelines
# to each dataset and transform that does not set its own.
data_root = None
# None takes the class names from the dataset.
classes = None
# "folder" keeps each subdirectory in one split, if the dataset has no splits of its own.
group_by = None

test_pipeline = [dict(type="LoadPhoto"), dict(type="ResizePhoto"), dict(type="PackDetInputs")]

# `num_workers=None` is 0 on a CPU, where workers would compete with the network for cores, and several with a GPU.
train_dataloader = dict(
    num_workers=None,
    sampler=dict(type="DefaultSampler", shuffle=True),
    batch_sampler=dict(type="FruitBatchSampler"),
    dataset=dict(type="FruitDataset", split="train"),
)
val_dataloader = dict(
    batch_size=None,
    num_workers=0,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(type="FruitDataset", split="val", test_mode=True),
)
test_dataloader = val_dataloader | dict(dataset=dict(type="FruitDataset", split="test", test_mode=True))

val_evaluator = dict(type="FruitMetric")
test_evaluator = dict(type="FruitMetric")
val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")
