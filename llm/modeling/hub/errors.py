"""Turns any exception from a hub's client into a short message without the access token."""

from collections.abc import Iterator
from contextlib import contextmanager

from llm.errors import ScullerError, first_line

_LONGEST = 300


class HubError(Exception):
    """Why a transfer failed, as a clause for the caller's message."""


@contextmanager
def redacting_token(token: str | None) -> Iterator[None]:
    """Both a server's reply and a client's complaint about a header can quote the token."""
    try:
        yield
    except ScullerError:
        raise
    except Exception as error:  # the clients and their HTTP libraries share no base class
        cause = " ".join(str(getattr(error, "server_message", "") or first_line(error)).split())
        if any(kind.__name__ in ("ConnectionError", "ConnectError") for kind in type(error).mro()):
            cause = "the connection failed. Check the network"
        for word in (token or "").split():
            cause = cause.replace(word, "***")
        raise HubError(cause[:_LONGEST].rstrip(". ")) from None
