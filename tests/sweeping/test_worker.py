"""The sweep stops a job through its pipe, which works on Windows too."""

import signal
import subprocess
import sys

from tests.conftest import ROOT

JOB = """
import signal, sys, time
from llm.sweeping import worker
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
worker.receive_command()
while True:
    time.sleep(0.01)
"""


def test_a_byte_after_the_command_is_raised_as_a_signal():
    with subprocess.Popen([sys.executable, "-c", JOB], stdin=subprocess.PIPE, cwd=ROOT) as job:
        job.stdin.write(b'["finetune"]\n' + bytes([signal.SIGTERM]))
        job.stdin.flush()
        assert job.wait(120) == 7
