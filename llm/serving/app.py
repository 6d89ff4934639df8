"""The server's routes: OpenAI's API under `/v1`, and the chat page."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException

from llm.data.chat.base_templates import saved_prompt_settings
from llm.data.formats.rows import RowError
from llm.errors import ScullerError
from llm.serving.chat import Chat
from llm.serving.completions import Completion
from llm.serving.errors import ApiError, as_api_error
from llm.serving.generation import Generation, Json
from llm.serving.models import ServedModel
from llm.serving.protocol import ChatRequest, CompletionRequest, read_request
from llm.serving.worker import Job, Worker

_PAGE_FOLDER = Path(__file__).with_name("page")
_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/api.js": ("api.js", "text/javascript"),
    "/view.js": ("view.js", "text/javascript"),
}
# The page may run only its own scripts and talk only to this server, and no site may frame it.
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
PUBLIC_PATHS = {*_PAGE_FILES, "/health"}


def build_app(models: Sequence[ServedModel], worker: Worker) -> FastAPI:
    app = FastAPI(openapi_url=None)  # its documentation pages would load scripts from the network
    by_name, started = {model.name: model for model in models}, int(time.time())
    # A long prompt must not stall the streams. There is one thread, since encoders have state.
    tokenizing = ThreadPoolExecutor(1, "prompts")

    def find(name: str | None) -> ServedModel:
        if name and name not in by_name:
            message = f"There is no model {name!r:.80}. The server has {', '.join(by_name)}."
            raise ApiError(message, "model", 404, "model_not_found")
        return by_name[name] if name else models[0]

    async def new_job() -> AsyncIterator[Job]:
        with worker.job() as job:  # it lasts until the whole response is sent
            yield job

    async def answer(kind: Callable[..., Generation], asked: Any, count: int, job: Job) -> Response:
        model = find(asked.model)
        worker.reserve(job, count * asked.n)
        generation = await asyncio.wrap_future(tokenizing.submit(kind, asked, model))
        worker.submit(job, model.engine, generation.choices)
        if not asked.stream:
            return Response(
                json.dumps(await generation.response(job)), media_type="application/json"
            )
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(generation.events(job), 200, headers, "text/event-stream")

    @app.post("/v1/chat/completions")
    async def chat(request: Request, job: Annotated[Job, Depends(new_job)]) -> Response:
        return await answer(Chat, read_request(ChatRequest, await request.body()), 1, job)

    @app.post("/v1/completions")
    async def complete(request: Request, job: Annotated[Job, Depends(new_job)]) -> Response:
        asked = read_request(CompletionRequest, await request.body())
        return await answer(Completion, asked, len(asked.prompts), job)

    @app.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [_described(model, started) for model in models]}

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Json:
        return _described(find(name), started)

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    for path in _PAGE_FILES:
        app.add_route(path, _page_file)
    for kind in (ScullerError, RowError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


def _described(model: ServedModel, created: int) -> Json:
    """OpenAI's fields, two of vLLM's, and what the page needs."""
    return {
        "id": model.name,
        "object": "model",
        "created": created,
        "owned_by": "sculler",
        "parent": model.parent,
        "max_model_len": model.engine.positions,
        "default_system": saved_prompt_settings(model.tokenizer).get("default_system"),
        "can_call_tools": model.reply_format.calls is not None,
        "has_thinking_switch": model.has_thinking_switch,
    }


async def _page_file(request: Request) -> Response:
    name, media_type = _PAGE_FILES[request.scope["path"]]
    return Response((_PAGE_FOLDER / name).read_bytes(), 200, _PAGE_HEADERS, media_type)


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(
            f"{request.method} {request.scope['path']!r:.80} is not supported. The server has GET "
            "/v1/models, POST /v1/chat/completions and POST /v1/completions.",
            status=error.status_code,
        )
    return as_api_error(error).response()
