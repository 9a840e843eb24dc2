"""What is sent to a receiver, and the interface of a protocol."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from mmfruit.counting.counter import Event

# Seconds to wait for a connection or an acknowledgment.
RESPONSE_TIMEOUT = 2


class EventMessage(NamedTuple):
    """An event on its way to the receivers.

    Args:
        sequence: The event's number, from 1.
        event: The event.
        enqueue_time: The `time.monotonic()` at which it was counted.
        detection_delay: The seconds from its frame's arrival until then, or 0 for a file.
    """

    sequence: int
    event: Event
    enqueue_time: float
    detection_delay: float

    @property
    def age(self) -> float:
        """The seconds since its frame arrived."""
        return time.monotonic() - self.enqueue_time + self.detection_delay


class StatusMessage(NamedTuple):
    """A heartbeat.

    Args:
        heartbeat: The heartbeat's number, from 1.
        state: "stopped", or what `CountingPipeline.get_state` returns.
        sequence: The number of the latest event that was sent or dropped, or of the one before the first.
        totals: What `CountingPipeline.get_summary` returns.
    """

    heartbeat: int
    state: str
    sequence: int
    totals: dict[str, object]


class Receiver(Protocol):
    """A client of one receiver. Its methods block for a bounded time, and raise if the receiver fails.

    Attributes:
        max_batch_size: The most events that `send_events` takes.
        max_queue_time: The seconds of waiting after which an event is dropped and not sent.
    """

    max_batch_size: int
    max_queue_time: float

    def connect(self) -> None:
        """Open a connection."""

    def check_connection(self) -> None:
        """Raise if the connection is known to be lost, so that no event is sent into it."""

    def send_events(self, messages: Sequence[EventMessage]) -> None:
        """Send `messages` in order, and wait until they are acknowledged."""

    def send_status(self, status: StatusMessage) -> None:
        """Send `status`, and wait until it is acknowledged."""

    def close(self) -> None:
        """Close the connection, if there is one."""
