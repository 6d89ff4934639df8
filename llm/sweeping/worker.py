"""What a sweep's job does first, in its own process: it ties its life to the sweep's."""

import json
import os
import sys
import threading
from contextlib import suppress

import psutil


def receive_command() -> list[str]:
    """The words come through a pipe, since they may hold a token. The sweep keeps it open."""
    words = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_the_sweep, daemon=True).start()
    return words


def _end_with_the_sweep() -> None:
    """The pipe closes when the sweep ends, even by SIGKILL. A rerun resumes this job."""
    os.read(sys.stdin.fileno(), 1)  # nothing more is sent, so this waits for the pipe to close
    job = psutil.Process()
    for process in (*job.children(recursive=True), job):  # its ranks and tokenizing workers too
        with suppress(psutil.NoSuchProcess):
            process.kill()
