"""What a sweep's job does first, in its own process: it ties its life to the sweep's."""

import json
import os
import signal
import sys
import threading
from contextlib import suppress

import psutil


def receive_command() -> list[str]:
    """The words come through a pipe, since they may hold a token. The sweep keeps it open."""
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as pipe:  # reads no further
        words = json.loads(pipe.readline())
    threading.Thread(target=_obey_the_sweep, daemon=True).start()
    return words


def _obey_the_sweep() -> None:
    """Each further byte is a signal to raise here, since Windows cannot send one to a process.

    The pipe closes when the sweep ends, even by SIGKILL. A rerun resumes this job.
    """
    while received := os.read(sys.stdin.fileno(), 1):
        signal.raise_signal(received[0])
    job = psutil.Process()
    for process in (*job.children(recursive=True), job):  # its ranks and tokenizing workers too
        with suppress(psutil.NoSuchProcess):
            process.kill()
