"""Turns any exception from a hub's client into a short message without the access token."""

from collections.abc import Iterator
from contextlib import contextmanager

from llm.errors import ScullerError, first_line

# The statuses of a hub that is busy or down for a while.
PASSING_FAILURES = (429, 500, 502, 503, 504)
# The statuses for a repository that does not exist, or that the caller may not see.
HIDDEN = (401, 403, 404)
_LONGEST = 300


class HubError(Exception):
    """Why a transfer failed, as a clause for the caller's message."""


class MissingRevisionError(HubError):
    def __init__(self, revision: str) -> None:
        super().__init__(f"it has no branch, tag or commit {revision!r}. Check model_revision")


@contextmanager
def redacting_token(token: str | None) -> Iterator[None]:
    """Both a server's reply and a client's complaint about a header can quote the token."""
    try:
        yield
    except (ScullerError, MissingRevisionError):
        raise
    except Exception as error:  # the clients and their HTTP libraries share no base class
        cause = " ".join(_describe(error).split())
        for word in (token or "").split():
            cause = cause.replace(word, "***")
        raise HubError(cause[:_LONGEST].rstrip(". ")) from None


def _describe(error: BaseException) -> str:
    kinds = {kind.__name__ for kind in type(error).mro()}
    if "OfflineModeIsEnabled" in kinds:
        return "HF_HUB_OFFLINE is set"
    if "LocalEntryNotFoundError" in kinds and error.__cause__:  # that is the request's own error
        return _describe(error.__cause__)
    if kinds & {"ConnectionError", "TransportError", "Timeout"}:
        return "the connection failed. Check the network"
    message = str(getattr(error, "server_message", "") or "")
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in PASSING_FAILURES:
        return f"it answers with HTTP {status}. Try again later"
    return message or first_line(error)
