"""Runs a function in a process that cannot use much more memory or processor time."""

import os
import traceback

import psutil
import pytest

from llm import cli
from tests.support.processes import Process

MEMORY, SECONDS = 2**30, 100


def _call_with_limits(function, args, memory):
    import resource

    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # each thread reserves memory
    most = psutil.Process().memory_info().data + memory
    resource.setrlimit(resource.RLIMIT_DATA, (most, most))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    try:
        return True, function(*args)
    except BaseException:
        return False, traceback.format_exc()


def run_with_limits(function, *args, memory=MEMORY):
    """What the function returned, and all that it printed."""
    if not psutil.LINUX:
        pytest.skip("needs Linux's resource limits")
    child = Process(_call_with_limits, function, args, memory)
    try:
        result = child.result()
    finally:
        child.process.kill()
    assert isinstance(result, tuple), f"It ended with {result}:\n{child.printed[-2000:]}"
    has_returned, value = result
    assert has_returned, value
    return value, child.printed


def refusal_message(*words):
    """The short error with which `sculler` refuses these words."""
    status, printed = run_with_limits(cli.main, list(map(str, words)))
    assert status == 2 and len(printed) < 1000, printed
    return printed
