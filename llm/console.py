"""Sets up a command's process: its `main`, logging, the allocator, and errors as exit codes."""

import ctypes
import io
import logging
import os
import platform
import sys
from collections.abc import Callable, Sequence

from llm.arguments.commands.reference import usage
from llm.arguments.commands.table import COMMANDS
from llm.arguments.launch import is_first_process
from llm.arguments.parsing.credentials import split_token_flags
from llm.arguments.parsing.help_text import help_text
from llm.arguments.paths import PACKAGE_DIR, SHIPPED_PREFIX
from llm.display import sanitized
from llm.errors import ScullerError, first_line
from llm.hub.snapshots import forget_commits

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def command_main(name: str, start: Callable[[Sequence[str]], None]) -> Callable[..., int]:
    """Makes the `main(argv=None)` of a row of `COMMANDS`, which returns the exit status.

    It prints the usage or the help, or else calls `start` with the words of the command line.
    """

    def main(argv: Sequence[str] | None = None) -> int:
        words = list(sys.argv[1:] if argv is None else argv)
        if words and {"-h", "--help"}.isdisjoint(words):
            return run_command(lambda: start(words))
        text = help_text(usage(name), COMMANDS[name].classes) if words else usage(name)
        try:
            print(text, flush=True)
        except BrokenPipeError:  # the pager was closed, and Python would flush again on exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0

    return main


def run_command(recipe: Callable[[], None]) -> int:
    """Calls `recipe` and returns its exit status. Only a bug in Sculler shows a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # not every terminal can show every text
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.argv[:], _ = split_token_flags(sys.argv)  # experiment trackers record it
    forget_commits()  # an earlier command in this process may have pinned some
    logger = logging.getLogger("llm")
    handler = _ConsoleHandler()
    logger.addHandler(handler)
    try:
        logger.setLevel(logging.INFO if is_first_process() else logging.ERROR)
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


def set_progress_bars(hidden: bool) -> None:
    """Hides the bars of transformers and the hub, if asked to or if they would go to a file.

    Call it once the arguments are checked.
    """
    from transformers.utils.logging import disable_progress_bar

    if hidden or not sys.stderr.isatty():
        disable_progress_bar()


def reuse_freed_memory() -> None:
    """Makes glibc keep freed memory, for speed.

    By default it returns large blocks to the system, so every activation page-faults again.
    """
    _tune_glibc({_M_MMAP_THRESHOLD: 2**30, _M_TRIM_THRESHOLD: -1})


def return_freed_memory() -> None:
    """Makes glibc return large freed blocks to the system, for a lower peak memory.

    In the heap, the gap that a freed tensor leaves is too small for an aligned tensor of the same
    size. The next layer could not reuse it, so gradient checkpointing and QLoRA would save nothing.
    """
    _tune_glibc({_M_MMAP_THRESHOLD: 2**20})


def _tune_glibc(settings: dict[int, int]) -> None:
    tuned = "GLIBC_TUNABLES" in os.environ or any(key.startswith("MALLOC_") for key in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        for setting in settings.items():
            ctypes.CDLL(None).mallopt(*setting)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        label = "warning: " if record.levelno >= logging.WARNING else ""
        # A shipped sample is shown as the user named it, without the long path of the package.
        text = record.getMessage().replace(str(PACKAGE_DIR / "samples"), f"{SHIPPED_PREFIX}samples")
        # Through tqdm, so that a message does not break a progress bar.
        tqdm.write(label + sanitized(text), file=sys.stderr)
