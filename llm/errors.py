"""The errors that a user can fix. Commands print them without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

from llm.display import sanitized

_MOST_FAULTS, _LONGEST_FAULT = 40, 2000


class ScullerError(Exception):
    """One or more faults, each with its cause and how to fix it."""

    exit_code = 1

    def __init__(self, *faults: str) -> None:
        super().__init__(*faults)
        self.faults = faults

    def __str__(self) -> str:
        shown = [_shortened(sanitized(fault)) for fault in self.faults[:_MOST_FAULTS]]
        if len(self.faults) == 1:
            return shown[0]
        if more := len(self.faults) - len(shown):
            shown.append(f"And {more:,} more.")
        return "\n  - ".join([f"{len(self.faults):,} faults:", *shown])


def _shortened(fault: str) -> str:
    """Keeps both ends: the key comes before a long value, and the advice after it."""
    if len(fault) <= _LONGEST_FAULT:
        return fault
    return f"{fault[:300]} ... {fault[-300:]}"


class InputError(ScullerError, ValueError):
    """An argument, a data file, a model or an output folder cannot be used as it is."""

    exit_code = 2


class DivergedError(ScullerError):
    """Training stopped because the loss or the weights are no longer finite."""


class StoppedError(ScullerError):
    """Training saved a checkpoint and stopped, because a signal asked it to."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


class AlreadyReportedError(ScullerError):
    """Another process of this run has already printed the error."""

    def __init__(self, exit_code: int) -> None:
        super().__init__()
        self.exit_code = exit_code


class Faults(list[str]):
    """Gathers the faults of independent checks, so that the user sees them all at once."""

    @contextmanager
    def gather(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.extend(error.faults)

    def raise_any(self) -> None:
        if self:
            raise InputError(*self)


def first_line(error: BaseException) -> str:
    """The first line of another library's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__
