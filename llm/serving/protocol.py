"""The requests of OpenAI's API. A parameter that is not declared here is an error."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from llm.arguments.limits import MAX_DEPTH, MAX_FACTOR, is_too_deep
from llm.errors import first_line
from llm.serving.errors import ApiError

_MAX_TOP_LOGPROBS = 20

_Penalty = Annotated[float, Field(ge=-2, le=2)]
_TopLogprobs = Annotated[int, Field(ge=0, le=_MAX_TOP_LOGPROBS)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """Clients write null for a field that they do not set."""
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None}


class StreamOptions(_Object):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class GenerationRequest(_Object):
    """What the chat and completion endpoints have in common."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=128)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[list[_Stop], Field(max_length=32)] | _Stop = []
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] = {}
    # These four are vLLM's additions.
    top_k: int = Field(0, ge=-1, lt=2**31)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=1 / MAX_FACTOR, le=MAX_FACTOR)
    ignore_eos: bool = False
    # These only label a request for the provider's records, and we keep none.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, Any] | None = None
    store: Literal[False] = False


class CompletionRequest(GenerationRequest):
    prompt: str | list[str] | list[int] | list[list[int]]
    max_tokens: int | None = Field(None, ge=0)
    logprobs: _TopLogprobs | None = None
    echo: bool = False
    best_of: int | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.prompt == []:
            raise ValueError("prompt is an empty list")
        if self.best_of not in (None, 1, self.n):
            raise ValueError(
                "best_of is not supported. Ask for n replies with logprobs, and choose"
            )
        return self

    @property
    def prompts(self) -> list[Any]:
        """Each is a text or a list of token ids."""
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)


class TextPart(_Object):
    type: Literal["text"]
    text: str


class Message(_Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[TextPart] | str = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    # The SDK adds these to a reply, which a program then sends back as it is.
    annotations: list[Any] | None = Field(None, exclude=True, max_length=0)
    parsed: Any = Field(None, exclude=True)


class Function(_Object):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class FunctionTool(_Object):
    type: Literal["function"]
    function: Function


class JsonSchema(_Object):
    # Only the schema is enforced. The model sees none of this.
    name: str | None = None
    description: str | None = None
    strict: bool = True
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('type "json_schema" and the field json_schema need each other')
        return self


class ChatRequest(GenerationRequest):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0
    tools: list[FunctionTool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | FunctionTool = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ. Keep one")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        names = [tool.function.name for tool in self.tools]
        if len(set(names)) < len(names):
            raise ValueError("two tools have the same name")
        if self.tool_choice == "required" and not names:
            raise ValueError('tool_choice is "required", but there are no tools')
        if not isinstance(self.tool_choice, str) and self.tool_choice.function.name not in names:
            raise ValueError("tool_choice names a function that is not in tools")
        return self


Request = TypeVar("Request", bound=GenerationRequest)


def read_request(kind: type[Request], body: bytes) -> Request:
    try:
        given = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {first_line(error)}.") from None
    if not isinstance(given, dict) or is_too_deep(given):
        raise ApiError(f"The body must be a JSON object, at most {MAX_DEPTH} levels deep.")
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        raise _explained(error, given) from None


def _explained(error: ValidationError, given: Any) -> ApiError:
    """Names one fault. Of a union's alternatives, that which fitted the furthest says the most."""
    faults = [(_path(fault["loc"], given), fault) for fault in error.errors(include_url=False)]
    path, fault = max(faults, key=lambda each: len(each[0]))
    is_part = path[:1] == ["messages"] and "content" in path[:-1]
    param = "".join(f"[{key}]" if isinstance(key, int) else f".{key:.60}" for key in path)[1:]
    if is_part:
        return ApiError(f'{param}: only parts like {{"type": "text", ...}} are supported.', param)
    if fault["type"] == "extra_forbidden":
        return ApiError(f"{param} is not supported. Remove it.", param, code="unknown_parameter")
    if fault["type"] == "missing":
        param = f"{param}.{fault['loc'][-1]}".lstrip(".")
        return ApiError(f"{param} is required.", param)
    message = fault["msg"].removeprefix("Value error, ")
    return ApiError(f"{param}: {message}." if param else f"{message}.", param or None)


def _path(location: tuple[int | str, ...], given: Any) -> list[int | str]:
    """The keys in an error's location, without the names of a union's alternatives."""
    path = []
    for key in location:
        if key in given if isinstance(given, dict) else isinstance(key, int):
            path.append(key)
            given = given[key]
    return path
