"""Reading a stream's inputs on a thread, so that a finished result never waits for the next input to arrive."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from contextvars import copy_context

from mmfruit.media.image_io import create_decoder_pool, get_decoder_count
from mmfruit.runtime.inputs import InputItem

# Seconds for which closing waits for a read in progress, since the caller may release its camera next.
_CLOSE_TIMEOUT = 1


class _BackgroundReader[Value]:
    """Iterates over `values`, which a daemon thread reads.

    Args:
        values: The source, which may block indefinitely.
        get_capacity: Maps the value that was read last to the queue length at which reading pauses. With None,
            reading never pauses, and each value replaces the one in the queue.
    """

    def __init__(self, values: Iterable[Value], get_capacity: Callable[[Value], int] | None) -> None:
        self._get_capacity = get_capacity
        self._queue: deque[Value] = deque(maxlen=None if get_capacity else 1)
        self._state_changed = threading.Condition()
        self._is_finished = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._read_values, args=[values], daemon=True, context=copy_context())
        self._thread.start()

    @property
    def has_value(self) -> bool:
        """Whether a value is available without waiting."""
        return bool(self._queue)

    def __iter__(self) -> Iterator[Value]:
        while True:
            with self._state_changed:
                self._state_changed.wait_for(lambda: self._queue or self._is_finished)
                if not self._queue:
                    return
                value = self._queue.popleft()
                self._state_changed.notify()
            yield value

    def raise_error(self) -> None:
        """Raise the exception that ended `values`, if one did."""
        if self._error:
            raise self._error

    def close(self) -> None:
        """Stop reading."""
        # At exit, a daemon thread can be frozen while it holds the lock.
        if not sys.is_finalizing():
            self._finish()
            self._thread.join(_CLOSE_TIMEOUT)

    def _finish(self) -> None:
        with self._state_changed:
            self._is_finished = True
            self._state_changed.notify()

    def _read_values(self, values: Iterable[Value]) -> None:
        try:
            for value in values:
                self._push_value(value)
                if self._is_finished:
                    break
        except BaseException as error:
            self._error = error
        self._finish()

    def _push_value(self, value: Value) -> None:
        with self._state_changed:
            self._queue.append(value)
            self._state_changed.notify()
            # After the push, so that no value ages outside the queue.
            if self._get_capacity:
                capacity = self._get_capacity(value)
                self._state_changed.wait_for(lambda: len(self._queue) < capacity or self._is_finished)


def map_ahead[Result](
    function: Callable[[InputItem], Result], items: Iterable[InputItem], prefetch_count: int, batch_size: int = 1
) -> Iterator[list[Result]]:
    """Apply `function` to every item on the decoder threads.

    Args:
        function: A thread-safe function.
        items: The inputs. Lazy ones are read at most one per thread ahead, and no batch waits for one.
        prefetch_count: The maximum number of items that are read ahead.
        batch_size: The maximum number of results per batch.

    Yields:
        Batches of results, in the order of `items`.
    """
    lazy_prefetch_count = min(prefetch_count, get_decoder_count())

    def get_capacity(task: tuple[Future[Result], bool]) -> int:
        _, is_lazy = task
        return lazy_prefetch_count if is_lazy else prefetch_count

    with create_decoder_pool() as pool:
        tasks = ((pool.submit(function, item), item.is_lazy) for item in items)
        with closing(_BackgroundReader(tasks, get_capacity)) as reader:
            batch = []
            for future, is_lazy in reader:
                batch.append(future.result())
                if len(batch) == batch_size or (is_lazy and not reader.has_value):
                    yield batch
                    batch = []
            if batch:
                yield batch
            reader.raise_error()


def iter_newest[Value](values: Iterable[Value]) -> Iterator[Value]:
    """Read `values` as fast as they arrive, and yield the newest each time. The last one is never skipped."""
    with closing(_BackgroundReader(values, None)) as reader:
        yield from reader
        reader.raise_error()
