"""Drawing the results of a stream in other threads, while the detector goes on."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from mmfruit.errors import InputError
from mmfruit.media.image_io import create_decoder_pool, get_decoder_count
from mmfruit.structures.detections import Detections
from mmfruit.visualization.boxes import draw_detections

type _Result = Detections | InputError


def draw_results(results: Iterable[_Result], annotated_paths: Mapping[Path, Path]) -> Iterator[_Result]:
    """Write an annotated copy of each image. Decoding, encoding and `fsync` release the GIL.

    Args:
        results: What `Detector.stream` yields for image files.
        annotated_paths: The file to write, by image path.

    Yields:
        Each of `results` in order, once its copy is written.
    """
    # An image that two sources name is drawn once, or two threads would write the same temporary file.
    pending_paths = {output_path: output_path for output_path in annotated_paths.values()}

    def draw_result(result: _Result) -> _Result:
        if isinstance(result, InputError) or result.path is None:
            return result
        if output_path := pending_paths.pop(annotated_paths[result.path], None):
            draw_detections(result.path, result, output_path)
        return result

    with create_decoder_pool() as pool:
        yield from pool.map(draw_result, results, buffersize=2 * get_decoder_count())
