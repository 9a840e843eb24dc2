"""Images that exist only inside an annotation file. They are extracted outside the dataset, which may be read-only."""

import os
from base64 import b64decode
from functools import cache
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from mmfruit.errors import InputError
from mmfruit.utils.atomic_write import atomic_write


def extract_embedded_image(base64_data: str, file: Path, root: Path) -> Path:
    """Write an embedded image to a temporary directory that is removed when the process exits.

    Args:
        base64_data: The encoded image file.
        file: The annotation file, whose stem and directories the image gets.
        root: The dataset's directory.

    Returns:
        The image's path. Like that of any record it starts with `root`, and it continues with `..`.
    """
    try:
        content = b64decode(base64_data)
        with Image.open(BytesIO(content)) as image:
            suffix = ".jpg" if image.format in {"JPEG", "MPO"} else f".{image.format}".lower()
    except OSError, ValueError, Image.DecompressionBombError:
        raise InputError(file, "its image is missing, and imageData is not a base64-encoded image") from None
    real_root = root.resolve()
    image_path = Path(_create_temporary_directory(real_root).name).resolve() / file.relative_to(root).with_suffix(
        suffix
    )
    if image_path.anchor != real_root.anchor:
        raise InputError(file, f"to read its embedded image, set TMP to a directory on the drive {real_root.anchor}")
    with atomic_write(image_path) as temporary_path:
        temporary_path.write_bytes(content)
    return root / os.path.relpath(image_path, real_root)


@cache
def _create_temporary_directory(_root: Path) -> TemporaryDirectory[str]:
    """The cache holds one directory per dataset, and keeps it from being finalized before exit."""
    return TemporaryDirectory(prefix="mmfruit-")
