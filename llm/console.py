"""What a command does to its process: logging, the allocator, and errors as exit codes."""

import ctypes
import io
import logging
import os
import platform
import sys
from collections.abc import Callable

from llm.arguments.launch import is_first_process
from llm.arguments.parsing.credentials import split_token_flags
from llm.display import sanitized
from llm.errors import ScullerError, first_line

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def run_command(recipe: Callable[[], None]) -> int:
    """Runs a recipe and returns its exit status. Only a bug of ours shows a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # not every terminal can show every text
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.argv[:], _ = split_token_flags(sys.argv)  # experiment trackers record it
    logger = logging.getLogger("llm")
    handler = _Console()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if is_first_process() else logging.ERROR)
    try:
        recipe()
    except ScullerError as error:
        if error.faults:
            print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    except OSError as error:
        print(f"error: {ScullerError(first_line(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    finally:
        logger.removeHandler(handler)
    return 0


def reuse_freed_memory() -> None:
    """For speed. By default each large activation is faulted in anew, page by page."""
    _tune_glibc({_M_MMAP_THRESHOLD: 2**30, _M_TRIM_THRESHOLD: -1})


def return_freed_memory() -> None:
    """For memory. In the heap, a freed tensor's place is too tight to align another of its size.

    So what a layer frees would not serve the next, and recomputing or unpacking would save nothing.
    """
    _tune_glibc({_M_MMAP_THRESHOLD: 2**20})


def _tune_glibc(settings: dict[int, int]) -> None:
    tuned = "GLIBC_TUNABLES" in os.environ or any(key.startswith("MALLOC_") for key in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        for setting in settings.items():
            ctypes.CDLL(None).mallopt(*setting)


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        label = "warning: " if record.levelno >= logging.WARNING else ""
        # Through tqdm, so that progress bars stay whole.
        tqdm.write(label + sanitized(record.getMessage()), file=sys.stderr)
