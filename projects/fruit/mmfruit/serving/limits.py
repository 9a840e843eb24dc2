"""The bounds on what clients can make the service hold in memory."""

from typing import NamedTuple


class Limits(NamedTuple):
    """The service's limits. Each has the meaning of the flag of its name.

    Args:
        max_upload_mb: The size of a request's body, in millions of bytes.
        max_megapixels: The size of an uploaded image, in millions of pixels.
        max_queue: The number of images that are waiting or being processed.
    """

    max_upload_mb: float = 50
    max_megapixels: float = 100
    max_queue: int = 32
