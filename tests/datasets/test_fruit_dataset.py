from mmfruit.datasets import FruitBatchSampler, FruitDataset


def test_dataset_labels_follow_class_order_and_background_images_stay(synthetic_dataset):
    dataset = FruitDataset(synthetic_dataset, "train", classes=["ripe", "unripe"])
    reversed_dataset = FruitDataset(synthetic_dataset, "train", classes=["unripe", "ripe"])
    assert len(dataset) == 17
    assert any(not record.boxes for record in dataset.records)
    for index in range(len(dataset)):
        assert (dataset[index]["gt_bboxes_labels"] == 1 - reversed_dataset[index]["gt_bboxes_labels"]).all()


def test_batch_sampler_repeats_index_of_single_image_batch():
    assert list(FruitBatchSampler(range(5), batch_size=2)) == [[0, 1], [2, 3], [4, 4]]
