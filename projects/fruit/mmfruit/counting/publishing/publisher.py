"""Numbering events, and handing them to every receiver."""

import time
from collections.abc import Sequence

from mmfruit.counting.counter import Counter, Event
from mmfruit.counting.pipeline import CountingPipeline
from mmfruit.counting.publishing.endpoint import Endpoint
from mmfruit.counting.publishing.receiver import EventMessage, Receiver
from mmfruit.counting.publishing.sender import Sender
from mmfruit.errors import InputError
from mmfruit.utils.logging import logger

# Seconds for which `close` waits for the receivers.
_CLOSE_TIMEOUT = 5


class Publisher:
    """Publishes events and heartbeats in the background, until `close`.

    Args:
        endpoints: The receivers, of which there may be none.
        pipeline: The pipeline that gives the events.
        first_sequence: The sequence number of the first event.

    Raises:
        InputError: If a protocol's library is not installed.
    """

    def __init__(self, endpoints: Sequence[Endpoint], pipeline: CountingPipeline, first_sequence: int = 1) -> None:
        receivers = {endpoint.name: _create_receiver(endpoint, pipeline.counter) for endpoint in endpoints}
        self._senders = [Sender(name, receiver, pipeline, first_sequence) for name, receiver in receivers.items()]
        self._first_sequence = first_sequence
        self._event_count = 0

    @property
    def is_complete(self) -> bool:
        """Whether every receiver has acknowledged every event."""
        return all(sender.acknowledged_count == self._event_count for sender in self._senders)

    def publish_event(self, event: Event) -> None:
        """Queue `event` for each receiver. This never blocks."""
        detection_delay = 0 if event.captured_at is None else max(0, time.time() - event.captured_at)
        message = EventMessage(self._first_sequence + self._event_count, event, time.monotonic(), detection_delay)
        self._event_count += 1
        for sender in self._senders:
            sender.enqueue_message(message)

    def close(self) -> None:
        """Send what is queued within a few seconds, disconnect, and log what each receiver has missed."""
        deadline = time.monotonic() + _CLOSE_TIMEOUT
        for sender in self._senders:
            sender.request_stop()
        for sender in self._senders:
            sender.join_thread(deadline)
            if missed_count := self._event_count - sender.acknowledged_count:
                logger.warning(
                    "%s: %d of %d events were not acknowledged", sender.name, missed_count, self._event_count
                )


def _create_receiver(endpoint: Endpoint, counter: Counter) -> Receiver:
    try:
        if endpoint.scheme == "modbus":
            from mmfruit.counting.publishing.modbus import ModbusReceiver

            return ModbusReceiver(endpoint, counter)
        from mmfruit.counting.publishing.mqtt import MqttReceiver

        return MqttReceiver(endpoint)
    except ModuleNotFoundError:
        library, extra = ("pymodbus", "modbus") if endpoint.scheme == "modbus" else ("paho-mqtt", "mqtt")
        hint = f'needs {library}: in the project\'s directory, run pip install ".[{extra}]"'
        raise InputError(endpoint.name, hint) from None
