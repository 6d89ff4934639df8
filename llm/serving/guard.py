"""Decides which requests reach the application, and cancels those whose client has left."""

import asyncio
import hmac
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llm.arguments.commands.serve import ServeArgument, is_loopback
from llm.serving.errors import ApiError

_BODY_SECONDS = 60


class Guard:
    """ASGI middleware. Anyone may get the `public_paths`, which hold nothing of the user's."""

    def __init__(self, app: ASGIApp, args: ServeArgument, public_paths: set[str]) -> None:
        self._app, self._args, self._public_paths = app, args, public_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            if not (request.method == "GET" and scope["path"] in self._public_paths):
                _check_site(request.headers, has_key=bool(self._args.api_key))
                self._check_key(request.headers)
            body = await self._read_body(request)
        except ApiError as error:
            await error.response()(scope, receive, send)
        except ClientDisconnect:
            pass
        else:
            await self._run_while_connected(scope, body, receive, send)

    def _check_key(self, headers: Headers) -> None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if (wanted := self._args.api_key) and not (
            scheme.lower() == "bearer" and hmac.compare_digest(key.encode(), wanted.encode())
        ):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(message, status=401, code="invalid_api_key")

    async def _read_body(self, request: Request) -> bytes:
        body, limit = bytearray(), self._args.max_request_bytes
        too_large = ApiError(
            f"The body has more than {limit:,} bytes. Shorten it, or raise max_request_bytes.",
            code="request_too_large",
        )
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > limit:
                        raise too_large
        except TimeoutError:
            raise ApiError(f"The body did not arrive in {_BODY_SECONDS} s.", status=408) from None
        return bytes(body)

    async def _run_while_connected(
        self, scope: Scope, body: bytes, receive: Receive, send: Send
    ) -> None:
        """A request that waits sends nothing, so it would not notice by itself."""
        messages = asyncio.Queue[Message]()
        messages.put_nowait({"type": "http.request", "body": body})
        answering = asyncio.ensure_future(self._app(scope, messages.get, send))
        leaving = asyncio.ensure_future(receive())  # after the body, only a disconnection comes
        leaving.add_done_callback(lambda _: answering.cancel())
        try:
            await asyncio.wait([answering])
        finally:
            leaving.cancel()
        if not answering.cancelled():
            answering.result()


def _check_site(headers: Headers, has_key: bool) -> None:
    """Keeps other web sites from calling the server through the user's browser."""
    host, origin = headers.get("host", ""), headers.get("origin")
    # A site can point its own name at 127.0.0.1, and so become the server's origin.
    if not (has_key or is_loopback(_host_name(host))):
        raise ApiError(
            "Without an API key, the server answers only under the names localhost and 127.0.0.1. "
            "To use another name, start it with api_key.",
            status=403,
        )
    if site := headers.get("sec-fetch-site"):  # it stays right behind a proxy, unlike Host
        is_foreign = site not in ("same-origin", "none")
    else:
        is_foreign = origin is not None and origin.partition("://")[2] != host
    if is_foreign:
        raise ApiError("Other web sites may not call this server.", status=403)


def _host_name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
