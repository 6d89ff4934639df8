"""Errors in the shape that OpenAI's clients read."""

from typing import Any

from starlette.responses import JSONResponse

from llm.data.formats.rows import RowError
from llm.errors import InputError, ScullerError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(ScullerError):
    """Clients retry 429 and 5xx, so a request that can never succeed must get another status."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {"message": str(self), "type": _TYPES.get(self.status, usual)}
        return {"error": error | {"param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        return JSONResponse(self.body(), self.status, headers.get(self.status))


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RowError):
        return ApiError(f"The conversation cannot be used: {error}.", "messages")
    if isinstance(error, ScullerError):
        return ApiError(str(error), status=400 if isinstance(error, InputError) else 500)
    return ApiError("The server failed unexpectedly. Its log has the details.", status=500)
