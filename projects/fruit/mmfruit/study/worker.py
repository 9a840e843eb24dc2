"""Running a study's jobs in a worker process, so that a job that fails or runs out of memory ends only itself."""

import logging
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib import import_module
from typing import TYPE_CHECKING, Self

from mmfruit.errors import InputError
from mmfruit.utils.logging import hide_upstream_warnings, logger
from mmfruit.utils.user_modules import import_user_modules

if TYPE_CHECKING:
    from mmfruit.study.runner import Job


class JobWorker:
    """A context manager for one worker process. It starts importing PyTorch at once, in parallel with the caller.

    Args:
        user_modules: The `--import` arguments, which the process imports before its first job.
    """

    def __init__(self, user_modules: Sequence[str] = ()) -> None:
        self._user_modules = list(user_modules)
        self._executor = self._start_process()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_details: object) -> None:
        if exception_type:
            self._executor.kill_workers()
        self._executor.shutdown()

    def run_jobs[Output](
        self, function: Callable[[Job], Output], jobs: Sequence[Job], name_suffix: str = ""
    ) -> Iterator[tuple[Job, Output | InputError]]:
        """Call `function(job)` in the worker process for each job in turn.

        Args:
            function: A picklable function.
            jobs: The jobs.
            name_suffix: Follows each job's name in messages.

        Returns:
            Each job with the function's return value, or with the error if it failed.
        """
        for job_number, job in enumerate(jobs, 1):
            job_name = job.name + name_suffix
            logger.warning("%d of %d: %s", job_number, len(jobs), job_name)
            output: Output | InputError
            try:
                output = self._executor.submit(function, job).result()
            except BrokenProcessPool:
                output = InputError(job_name, "its worker process was killed, possibly for lack of memory")
                self._executor = self._start_process()
            except Exception as error:
                prefix = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
                output = InputError(job_name, f"failed: {prefix}{' '.join(str(error).split())}")
            yield job, output

    def _start_process(self) -> ProcessPoolExecutor:
        context = multiprocessing.get_context("spawn")
        executor = ProcessPoolExecutor(1, context, _initialize_process, (self._user_modules,))
        executor.submit(_import_runner)
        return executor


def _import_runner() -> None:
    import_module("mmfruit.study.runner")


def _initialize_process(user_modules: Sequence[str]) -> None:
    # The parent process has already reported the dataset's issues.
    logger.setLevel(logging.ERROR)
    hide_upstream_warnings()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    import_user_modules(user_modules)


def _exit_with_parent() -> None:
    """Prevent the worker of a killed study from writing into a run that the next study resumes."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
