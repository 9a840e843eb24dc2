"""Exit statuses and error reporting."""

import argparse
import logging
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from io import TextIOWrapper
from typing import TYPE_CHECKING, override

from mmfruit.errors import InputError
from mmfruit.utils.logging import hide_upstream_warnings, logger
from mmfruit.utils.threads import limit_opencv_threads, set_thread_count
from mmfruit.utils.user_modules import import_user_modules

if TYPE_CHECKING:
    from mmfruit.data.issues import DatasetIssue

EXIT_SUCCESS = 0
# Some inputs failed, and the rest were processed.
EXIT_PARTIAL_FAILURE = 1
# The input cannot be used.
EXIT_INPUT_ERROR = 2
# The shell's convention for SIGINT.
EXIT_INTERRUPTED = 130
# The modules that the `all` extra installs for training.
_TRAINING_DEPENDENCIES = {
    "filelock",
    "torch",
    "torchcam",
    "torchvision",
    "mmcv",
    "mmdet",
    "mmengine",
    "mmpretrain",
    "timm",
    "aenum",
    "prettytable",
}


def get_exit_status(issues: Iterable[DatasetIssue]) -> int:
    """Return the status of a command that finished. Any of `issues` above a note means that an input was not used."""
    return EXIT_PARTIAL_FAILURE if any(issue.level for issue in issues) else EXIT_SUCCESS


def print_message(message: object) -> None:
    """Print `message` on standard error, after the program's name."""
    print(f"mmfruit: {message}", file=sys.stderr)


class _MessageHandler(logging.Handler):
    """Prints each distinct message once, and counts its repeats until `print_repeat_counts`."""

    def __init__(self) -> None:
        super().__init__()
        self._message_counts: Counter[str] = Counter()

    @override
    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        self._message_counts[message] += 1
        if self._message_counts[message] == 1:
            print_message(message)

    def print_repeat_counts(self) -> None:
        for message, count in self._message_counts.items():
            if count > 1:
                print_message(f"{message} ({count} times)")
        self._message_counts.clear()


def run_command(command: Callable[[argparse.Namespace], int], args: argparse.Namespace) -> int:
    """Run a command, and report an error that the user can correct in one line instead of a traceback.

    Args:
        command: The command's function, which returns its exit status.
        args: Its parsed arguments, including those of `add_common_arguments`.

    Returns:
        The exit status.
    """
    message_handler = _MessageHandler()
    _configure_output(message_handler)
    try:
        if args.threads:
            set_thread_count(args.threads)
        limit_opencv_threads()
        import_user_modules(args.imports)
        return command(args)
    except InputError as error:
        print_message(error)
    except BrokenPipeError:
        # As under `| head`. Python would report the error again when it flushes standard output at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_PARTIAL_FAILURE
    except OSError as error:
        print_message(InputError(error.filename or "system", error.strerror or str(error)))
    except ImportError as error:
        if not (hint := _get_install_hint(error)):
            raise
        print_message(hint)
    except KeyboardInterrupt:
        print_message("interrupted")
        return EXIT_INTERRUPTED
    finally:
        message_handler.print_repeat_counts()
    return EXIT_INPUT_ERROR


def _configure_output(message_handler: logging.Handler) -> None:
    logger.handlers = [message_handler]
    logger.propagate = False
    # On a full disk, each log record would print a traceback.
    logging.raiseExceptions = False
    hide_upstream_warnings()
    for stream in (sys.stdout, sys.stderr):
        # A name that the terminal cannot encode must not fail the command.
        if isinstance(stream, TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _get_install_hint(error: ImportError) -> str | None:
    """Return how to install the dependency that `error` is about, or None if it is not an optional one."""
    if "libGL" in str(error) or "libgthread" in str(error):
        return "OpenCV needs system libraries that are missing: apt-get install libgl1 libglib2.0-0"
    if error.name == "mmdeploy":
        return "export needs MMDeploy: pip install --no-deps mmdeploy==1.3.1"
    if error.name in _TRAINING_DEPENDENCIES:
        return f'this needs {error.name}: in the project\'s directory, run pip install ".[all]"'
    return None
