"""Writing a verified export."""

from collections.abc import Sequence
from pathlib import Path

from mmengine import Config

from mmfruit.apis.inference import TorchDetector
from mmfruit.data.dataset import AnnotatedDataset
from mmfruit.errors import InputError
from mmfruit.export.quantization import quantize_and_validate, validate_quantizer
from mmfruit.export.tracing import build_export_metadata, trace_model
from mmfruit.export.verification import verify_export
from mmfruit.media.image_io import DecodedImage
from mmfruit.runtime.onnx_metadata import write_export
from mmfruit.utils.atomic_write import atomic_write


def export_detector(
    detector: TorchDetector,
    source: object,
    output_path: Path,
    deploy_cfg: Config,
    extra_images: Sequence[DecodedImage] = (),
    int8_dataset: AnnotatedDataset | None = None,
) -> None:
    """Export a detector to ONNX. If its output differs from the detector's, raise `InputError` and write nothing.

    Args:
        detector: The checkpoint's detector.
        source: The checkpoint's name, for error messages.
        output_path: The ONNX file to write.
        deploy_cfg: An MMDeploy config.
        extra_images: Images to verify on, besides the synthetic ones.
        int8_dataset: Quantize to INT8, calibrating on this dataset's train split and validating on its val split.
    """
    if int8_dataset:
        validate_quantizer()
    metadata = build_export_metadata(detector, source)
    try:
        model = trace_model(detector, deploy_cfg)
    except Exception as error:  # Tracing runs the model's own code, which can raise anything.
        raise InputError(source, f"MMDeploy cannot export it: {type(error).__name__}: {error}") from error
    with atomic_write(output_path) as temporary_path:
        write_export(model, metadata, temporary_path)
        verify_export(detector, temporary_path, source, extra_images)
        if int8_dataset:
            quantize_and_validate(temporary_path, int8_dataset, source)
