"""The real launcher, with ranks that are forked from it and so need no imports."""

import logging
import os
import signal
import sys
import time
import traceback
from pathlib import Path

import psutil
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

from llm import cli
from tests.support.processes import Process

_TIMEOUT_SECONDS = 120


class Launcher(Process):
    """Runs a command, after calling `prepare(*args)`. The ranks inherit what that changes."""

    def __init__(self, words, prepare=None, *args, **variables):
        super().__init__(_launch, words, prepare, args, **variables)

    def send(self, number):
        os.kill(self.process.pid, number)

    def assert_no_process_is_left(self):
        """Every process of the run has its output in one file, and holds that open."""
        end, printed = time.monotonic() + _TIMEOUT_SECONDS, str(self.folder / "printed")
        while left := [each for each in psutil.process_iter() if _output_of(each) == printed]:
            if time.monotonic() > end:
                for each in left:
                    each.kill()
                raise AssertionError(f"{left} outlived the launcher:\n{self.printed}")
            time.sleep(0.1)


def _output_of(process):
    try:
        return str(Path(f"/proc/{process.pid}/fd/2").readlink())
    except OSError:
        return None


def _launch(words, prepare, args):
    SubprocessHandler._popen = lambda _, command, environment: _Forked(command, environment)
    if prepare:
        prepare(*args)
    return cli.main(words)


class _Forked:
    """What torchrun needs of a Popen."""

    def __init__(self, command, environment):
        self.returncode, self.pid = None, os.fork()
        if self.pid:
            return
        status = 1
        try:
            _as_after_exec(environment)
            status = cli.main(command[command.index("llm.cli") + 1 :])
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            os._exit(status)

    def poll(self):
        if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self, timeout=None):
        while self.poll() is None:
            time.sleep(0.02)


def _as_after_exec(environment):
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        if signal.getsignal(number) != signal.SIG_IGN:
            is_interrupt = number == signal.SIGINT
            signal.signal(number, signal.default_int_handler if is_interrupt else signal.SIG_DFL)
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    logging.disable(logging.NOTSET)
    logging.getLogger("llm").handlers.clear()
