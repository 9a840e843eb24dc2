"""The thread that serves one receiver, so that counting never waits for it."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from math import inf

from mmfruit.counting.pipeline import CountingPipeline
from mmfruit.counting.publishing.receiver import EventMessage, Receiver, StatusMessage
from mmfruit.utils.logging import logger

# The number of events that wait for a receiver: 3 minutes at 55 a second. The oldest is dropped first.
_QUEUE_LENGTH = 10_000
# Seconds between heartbeats.
_HEARTBEAT_INTERVAL = 1.0
# Seconds between attempts to connect.
_RETRY_INTERVAL = 0.5
# Seconds between warnings about dropped events.
_DROP_WARNING_INTERVAL = 10


class Sender:
    """Sends events in order and at most once, sends heartbeats, and reconnects. It starts at once.

    Args:
        name: The receiver's name in messages.
        receiver: The receiver's client.
        pipeline: The pipeline whose state the heartbeats report.
        first_sequence: The sequence number of the first event.

    Attributes:
        acknowledged_count: The number of events that the receiver has acknowledged.
    """

    def __init__(self, name: str, receiver: Receiver, pipeline: CountingPipeline, first_sequence: int) -> None:
        self.name = name
        self.acknowledged_count = 0
        self._receiver = receiver
        self._pipeline = pipeline
        self._sequence = first_sequence - 1
        self._heartbeat = 0
        self._dropped_count = 0
        self._reported_drop_count = 0
        self._drop_warning_time = -inf
        self._failure: str | None = None
        self._queue: deque[EventMessage] = deque(maxlen=_QUEUE_LENGTH)
        self._is_stopping = False
        self._state_changed = threading.Condition()
        self._thread = threading.Thread(target=self._run_connections, name=name, daemon=True)
        self._thread.start()

    def enqueue_message(self, message: EventMessage) -> None:
        """Queue `message`, without waiting for the receiver."""
        with self._state_changed:
            self._queue.append(message)
            self._state_changed.notify()

    def request_stop(self) -> None:
        """Make the thread end when the queue is sent, or when one more connection has failed."""
        with self._state_changed:
            self._is_stopping = True
            self._state_changed.notify()

    def join_thread(self, deadline: float) -> None:
        """Wait for the thread until the `time.monotonic()` of `deadline`, and drop what is still queued."""
        self._thread.join(max(0, deadline - time.monotonic()))
        with self._state_changed:
            self._queue.clear()

    def _run_connections(self) -> None:
        while True:
            is_last_attempt = self._is_stopping
            try:
                with closing(self._receiver):
                    self._run_connection()
                return
            # A library may raise anything when the peer speaks another protocol.
            except Exception as error:
                self._report_failure(getattr(error, "strerror", None) or str(error) or type(error).__name__)
            if is_last_attempt:
                return
            self._wait_until(lambda: self._is_stopping, time.monotonic() + _RETRY_INTERVAL)

    def _run_connection(self) -> None:
        self._receiver.connect()
        self._send_heartbeat(self._pipeline.get_state())
        if self._failure:
            logger.warning("%s: connected at %s", self.name, time.strftime("%F %T"))
            self._failure = None
        heartbeat_time = time.monotonic() + _HEARTBEAT_INTERVAL
        while not self._is_stopping or self._queue:
            self._wait_until(lambda: self._queue or self._is_stopping, heartbeat_time)
            self._receiver.check_connection()
            # A batch that fails is not sent again: the receiver may have acted on it.
            if messages := self._pop_messages():
                self._receiver.send_events(messages)
                self.acknowledged_count += len(messages)
            self._report_drops()
            if time.monotonic() >= heartbeat_time:
                heartbeat_time = time.monotonic() + _HEARTBEAT_INTERVAL
                self._send_heartbeat(self._pipeline.get_state())
        self._send_heartbeat("stopped")

    def _wait_until(self, predicate: Callable[[], object], deadline: float) -> None:
        with self._state_changed:
            self._state_changed.wait_for(predicate, deadline - time.monotonic())

    def _pop_messages(self) -> list[EventMessage]:
        messages: list[EventMessage] = []
        with self._state_changed:
            while self._queue and len(messages) < self._receiver.max_batch_size:
                message = self._queue.popleft()
                # Those that overflowed the queue.
                self._dropped_count += message.sequence - self._sequence - 1
                self._sequence = message.sequence
                if time.monotonic() - message.enqueue_time <= self._receiver.max_queue_time:
                    messages.append(message)
                else:
                    self._dropped_count += 1
        return messages

    def _send_heartbeat(self, state: str) -> None:
        self._heartbeat += 1
        self._receiver.send_status(StatusMessage(self._heartbeat, state, self._sequence, self._pipeline.get_summary()))

    def _report_drops(self) -> None:
        is_warning_due = time.monotonic() - self._drop_warning_time >= _DROP_WARNING_INTERVAL
        if self._dropped_count > self._reported_drop_count and is_warning_due:
            logger.warning("%s: too slow or down; %d events were dropped so far", self.name, self._dropped_count)
            self._reported_drop_count = self._dropped_count
            self._drop_warning_time = time.monotonic()

    def _report_failure(self, cause: str) -> None:
        if cause != self._failure:
            logger.warning("%s: %s at %s; counting continues", self.name, cause, time.strftime("%F %T"))
        self._failure = cause
