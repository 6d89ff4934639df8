"""Turns a chat request into the prompt that training would build, and the rules for its reply."""

from typing import Any, NamedTuple

from llm.arguments.json_schema import read_json_schema
from llm.arguments.limits import LimitError
from llm.data.chat.base_templates import saved_prompt_settings
from llm.data.chat.chat_encoder import ChatEncoder
from llm.data.formats.rows import RowError
from llm.data.schemas.conversation import Conversation
from llm.data.schemas.messages import read_messages
from llm.data.schemas.transforms import THINKING_SWITCH
from llm.errors import InputError
from llm.inference.json_schema import schema_grammar
from llm.serving.errors import ApiError
from llm.serving.models import ServedModel
from llm.serving.protocol import ChatRequest, ResponseFormat
from llm.serving.replies.call_grammar import CallGrammar
from llm.serving.replies.tools import Schema, Tool

_EFFORT = "reasoning_effort"
_BANNED = -100.0


class ChatPrompt(NamedTuple):
    tokens: list[int]
    # The tools that the reply may call.
    tools: list[Tool]
    # Fields of `SamplingParams`.
    constraints: dict[str, Any]


def chat_prompt(request: ChatRequest, model: ServedModel) -> ChatPrompt:
    encoder, form = model.prompt_builder.encoder, model.reply_format
    tools, schema = _callable_tools(request, model), _reply_schema(request.response_format)
    known = encoder.template.names if isinstance(encoder, ChatEncoder) else set()
    variables = _variables(request, known)
    tokens = _prompt_tokens(request, model, variables | (_tool_variables(request) if tools else {}))

    must_call = request.tool_choice not in ("auto", "none")
    # A call or JSON that is enforced leaves no room for reasoning, so the prompt closes it.
    is_direct = must_call or schema is not None
    if is_direct and not (tools and form.next_message):
        tokens += _answer_start(model, variables, tokens)

    constraints: dict[str, Any] = {}
    allows_many = request.parallel_tool_calls and isinstance(request.tool_choice, str)
    if tools and (is_direct or not allows_many or any(tool.is_strict for tool in tools)):
        grammar = CallGrammar(form, model.vocabulary.special_tokens, tools, allows_many)
        answer = None if must_call else schema
        constraints["grammar"] = grammar.required(answer) if is_direct else grammar.optional()
    elif schema is not None:
        constraints["json_schema"] = schema
    elif request.tool_choice == "none" and form.calls:
        # The prompt shows no tools, but earlier calls might still tempt the model.
        tag = model.vocabulary.special_tokens.get(form.calls.tag or "")
        constraints["logit_bias"] = {} if tag is None else {tag: _BANNED}
    return ChatPrompt(tokens, tools, constraints)


def _prompt_tokens(
    request: ChatRequest, model: ServedModel, variables: dict[str, Any]
) -> list[int]:
    given = [message.model_dump(exclude_none=True) for message in request.messages]
    # The builder leaves a last reply for the model to write, so a client's own must not be last.
    messages = [*read_messages(given, "`messages`", {}), {"role": "assistant", "content": ""}]
    roles = [message["role"] for message in messages]
    if not model.tokenizer.chat_template and roles != ["user", "assistant"] * (len(roles) // 2):
        raise ApiError(
            f"{model.name} has no chat template, so it takes only turns of the user and the "
            "assistant, and no system prompt. Start the server with chat_template.",
            "messages",
        )
    (prompt,) = model.prompt_builder.build([Conversation(messages, variables)])
    if isinstance(prompt, RowError):
        raise prompt
    return prompt.tokens


def _answer_start(model: ServedModel, variables: dict[str, Any], prompt: list[int]) -> list[int]:
    """What the template puts between this prompt and an answer, such as empty reasoning."""
    encoder, tags = model.prompt_builder.encoder, model.reply_format.reasoning
    if not isinstance(encoder, ChatEncoder):
        return []
    start = encoder.template.reply_frame(
        **saved_prompt_settings(model.tokenizer) | variables
    ).before
    # Some templates open the reasoning after a user's turn, but not after a tool's result.
    only_closes = tags.closing.strip() in start and tags.opening.strip() not in start
    if only_closes and not tags.opens(model.tokenizer.decode(prompt[-64:])):
        return []
    return encoder.continuation(start.rstrip(" "))


def _variables(request: ChatRequest, known: set[str]) -> dict[str, Any]:
    """What the request sets in the chat template, which mentions the names in `known`."""
    variables = dict(request.chat_template_kwargs)
    for name in variables.keys() - (known - {"tools"}):
        message = f"chat_template_kwargs has {name!r:.60}, which the chat template does not take."
        raise ApiError(message, "chat_template_kwargs")
    if (effort := request.reasoning_effort) == "none" and THINKING_SWITCH in known:
        variables[THINKING_SWITCH] = False
    elif effort and _EFFORT in known:
        variables[_EFFORT] = effort
    elif effort:
        advice = "Remove it"
        if THINKING_SWITCH in known:
            advice = f'Use "none", or set {THINKING_SWITCH} in chat_template_kwargs'
        raise ApiError(f"The chat template has no levels of {_EFFORT}. {advice}.", _EFFORT)
    return variables


def _tool_variables(request: ChatRequest) -> dict[str, Any]:
    """Templates expect every tool to have a description and parameters."""
    empty = {"type": "object", "properties": {}}
    functions = [
        {"name": f.name, "description": f.description, "parameters": f.parameters or empty}
        for f in (tool.function for tool in request.tools)
    ]
    return {"tools": [{"type": "function", "function": function} for function in functions]}


def _callable_tools(request: ChatRequest, model: ServedModel) -> list[Tool]:
    choice, tools = request.tool_choice, []
    if not request.tools or choice == "none":
        return []
    if not model.reply_format.calls:
        raise ApiError(
            f"{model.name} cannot call tools, because its chat template does not write tool calls. "
            "Remove tools, or start the server with a chat_template that does.",
            "tools",
        )
    for number, function in enumerate(tool.function for tool in request.tools):
        param = f"tools[{number}].function.parameters"
        _checked({"type": "object"} | function.parameters, param, function.strict)
        if isinstance(choice, str) or choice.function.name == function.name:
            tools.append(Tool(function.name, function.parameters, function.strict))
    return tools


def _reply_schema(wanted: ResponseFormat) -> Schema | None:
    if wanted.json_schema:
        return _checked(wanted.json_schema.definition, "response_format.json_schema.schema")
    return {"type": "object"} if wanted.type == "json_object" else None


def _checked(schema: Schema, param: str, is_enforced: bool = True) -> Schema:
    try:
        schema = read_json_schema(schema)
        if is_enforced:
            schema_grammar(schema)
    except LimitError as error:
        raise ApiError(f"{param} {error}.", param) from None
    except InputError as error:
        raise ApiError(str(error).replace("json_schema", param, 1), param) from None
    return schema
