"""An annotated dataset, in any supported format, as an MMEngine dataset."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, override

import numpy as np
from mmcv.transforms import LoadAnnotations, LoadImageFromFile
from mmdet.registry import DATASETS
from mmdet.structures.bbox import HorizontalBoxes
from mmengine.dataset import BaseDataset, force_full_init

from mmfruit.data.dataset import AnnotatedDataset
from mmfruit.data.merging import load_sources
from mmfruit.data.splits import split_for_training
from mmfruit.datasets.box_statistics import allocate_crops
from mmfruit.datasets.transforms.loading import LoadPhoto, Sample
from mmfruit.errors import InputError
from mmfruit.structures.annotations import ImageRecord


@DATASETS.register_module()
class FruitDataset(BaseDataset):
    """One split of an annotated dataset, including its images without objects.

    A sample has its `gt_bboxes` before the pipeline runs. So in a pipeline with `LoadPhoto`, the dataset skips
    `LoadImageFromFile` and `LoadAnnotations`, whose results `LoadPhoto` would replace.

    Args:
        data_root: The dataset's directory.
        split: "train", "val" or "test".
        pipeline: The transforms' configs.
        classes: The class names, in label order. By default those of `metainfo`, or else of the dataset.
        test_mode: As in `BaseDataset`.
        folder: The split dataset, if `data_root` has been read already.
        crops: The mean number of samples per image in an epoch. An image with more objects gives more.
        split_file: A run's `split.json`, which lists the split's images.
        metainfo: As in `BaseDataset`.
        lazy_init: Defer reading `data_root` until the first sample is needed.
        sources: Several datasets below `data_root`, as `load_sources` takes them.
    """

    def __init__(
        self,
        data_root: str,
        split: str,
        pipeline: Sequence[dict[str, Any]] = (),
        classes: Sequence[str] | None = None,
        test_mode: bool = False,
        folder: AnnotatedDataset | None = None,
        crops: int | None = None,
        split_file: str | None = None,
        metainfo: Mapping[str, Any] | None = None,
        lazy_init: bool = False,
        sources: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        metainfo = dict(metainfo or {})
        metainfo["classes"] = tuple(classes or metainfo.get("classes", ()))
        super().__init__(
            metainfo=metainfo, pipeline=list(pipeline), test_mode=test_mode, serialize_data=False, lazy_init=True
        )
        self.data_root = data_root
        self.sources = sources
        self.split = split
        self.crops = crops
        self.split_file = split_file
        self._annotated_dataset = folder
        transforms = self.pipeline.transforms
        self.loaders = [transform for transform in transforms if isinstance(transform, LoadPhoto)]
        if self.loaders:
            redundant_types = (LoadImageFromFile, LoadAnnotations)
            self.pipeline.transforms = [step for step in transforms if not isinstance(step, redundant_types)]
        if not lazy_init:
            self.full_init()

    @property
    def classes(self) -> tuple[str, ...]:
        return self._metainfo["classes"]

    @override
    def load_data_list(self) -> list[ImageRecord]:
        dataset = self._annotated_dataset or load_sources(self.data_root, self.sources, self.classes)
        self._metainfo["classes"] = self.classes or dataset.classes
        dataset.validate_classes(self.classes)
        if self._annotated_dataset:
            self.records = dataset.select_split(self.split)
        elif self.split_file:
            self.records = self._select_listed_records(dataset, Path(self.split_file))
        else:
            self.records = split_for_training(dataset).select_split(self.split)
        for loader in self.loaders:
            loader.preload([record.path for record in self.records])
        sample_counts = allocate_crops(self.records, self.crops) if self.crops else [1] * len(self.records)
        return [record for record, count in zip(self.records, sample_counts, strict=True) for _ in range(count)]

    def _select_listed_records(self, dataset: AnnotatedDataset, split_file: Path) -> list[ImageRecord]:
        records_by_path = {record.path: record for record in dataset.records}
        image_paths = [dataset.root / name for name in json.loads(split_file.read_bytes())[self.split]]
        for image_path in image_paths:
            if image_path not in records_by_path:
                raise InputError(split_file, f"lists {image_path}, which is not in the dataset; set split_file=None")
        return [records_by_path[image_path] for image_path in image_paths]

    def _load_random_sample(self) -> Sample:
        """Return a random sample with its image loaded, for a mosaic."""
        return self.loaders[0](self.get_data_info(np.random.randint(len(self))))

    @override
    @force_full_init
    def get_data_info(self, idx: int) -> Sample:
        record = self.data_list[idx]
        gt_bboxes = record.get_xyxy()
        gt_labels = record.get_labels(self.classes)
        ignore_flags = record.get_ignore_flags()
        # MMDetection's form of the annotations, which `LoadAnnotations` and the analysis tools read.
        instances = [
            {"bbox": bbox, "bbox_label": label, "ignore_flag": int(is_ignored)}
            for bbox, label, is_ignored in zip(
                gt_bboxes.tolist(), gt_labels.tolist(), ignore_flags.tolist(), strict=True
            )
        ]
        sample = {
            "img_id": idx,
            "record": record,
            "img_path": str(record.path),
            "width": record.width,
            "height": record.height,
            "instances": instances,
            "gt_bboxes": HorizontalBoxes(gt_bboxes),
            "gt_bboxes_labels": gt_labels,
            "gt_ignore_flags": ignore_flags,
        }
        if self.loaders:
            sample["load_random_sample"] = self._load_random_sample
        return sample
