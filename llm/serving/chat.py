"""`/v1/chat/completions`: replies to a conversation, with reasoning, tool calls or JSON."""

import json
import secrets
import string
from collections.abc import Iterator
from typing import Any

from llm.inference.requests import StepOutput, TokenLogprob
from llm.serving.chat_prompt import chat_prompt
from llm.serving.generation import Generation, Json, finish_reason
from llm.serving.models import ServedModel
from llm.serving.protocol import ChatRequest
from llm.serving.replies.reply_parser import ReplyParser
from llm.serving.replies.tools import ToolCall
from llm.serving.vocabulary import finite

# A reply may fill the context. This limit ends it in a model whose context is longer, or endless.
_DEFAULT_MAX_TOKENS = 32_768
# Mistral's templates refuse a call's id unless it has exactly nine letters or digits.
_ID_CHARACTERS, _ID_LENGTH = string.ascii_letters + string.digits, 9


class Chat(Generation):
    id_prefix, object_name, chunk_name = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, request: ChatRequest, model: ServedModel) -> None:
        super().__init__(request, model)
        prompt, self._has_logprobs = chat_prompt(request, model), request.logprobs
        self.add_prompt(
            prompt.tokens,
            request.max_completion_tokens or request.max_tokens,
            _DEFAULT_MAX_TOKENS,
            logprobs=request.top_logprobs if request.logprobs else None,
            **prompt.constraints,
        )
        ending = model.tokenizer.decode(prompt.tokens[-64:])
        self._parsers = [
            ReplyParser(model.reply_format, prompt.tools, ending) for _ in self.choices
        ]
        self._has_role: set[int] = set()

    def deltas(self, index: int, output: StepOutput) -> Iterator[Json]:
        if index not in self._has_role:
            self._has_role.add(index)
            yield {"delta": {"role": "assistant", "content": ""}}
        new = self._parsers[index].feed(output.text, is_last=output.finished)
        calls = [{"index": number} | _call(call) for number, call in enumerate(new.calls)]
        fields = {"reasoning_content": new.reasoning, "content": new.text, "tool_calls": calls}
        delta = {key: value for key, value in fields.items() if value}
        has_end_token = output.reply and output.reply.finish_reason == "end"
        if entries := output.logprobs[:-1] if has_end_token else output.logprobs:
            yield {"delta": delta, "logprobs": {"content": list(map(self._logprob, entries))}}
        elif delta:
            yield {"delta": delta}
        if output.reply:
            reason = finish_reason(output.reply)
            reason = "tool_calls" if calls and reason == "stop" else reason
            yield {"delta": {}, "finish_reason": reason}

    def whole(self, index: int, deltas: list[Json]) -> Json:
        def pieces(key: str) -> list[Any]:
            return [each["delta"][key] for each in deltas if key in each["delta"]]

        message: Json = {"role": "assistant", "content": "".join(pieces("content"))}
        if reasoning := "".join(pieces("reasoning_content")):
            message["reasoning_content"] = reasoning
        if calls := [call for piece in pieces("tool_calls") for call in piece]:
            message["tool_calls"] = [{k: v for k, v in c.items() if k != "index"} for c in calls]
            message["content"] = message["content"] or None
        entries = [
            entry for each in deltas if each["logprobs"] for entry in each["logprobs"]["content"]
        ]
        return {
            "index": index,
            "message": message,
            "logprobs": {"content": entries} if self._has_logprobs else None,
            "finish_reason": deltas[-1]["finish_reason"],
        }

    def _logprob(self, entry: TokenLogprob) -> Json:
        def described(token: int, logprob: float) -> Json:
            text, data = self.model.vocabulary.text_of(token), self.model.vocabulary.bytes_of(token)
            return {"token": text, "logprob": finite(logprob), "bytes": list(data)}

        top = [described(*each) for each in entry.top]
        return described(entry.token, entry.logprob) | {"top_logprobs": top}


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    name = "".join(secrets.choice(_ID_CHARACTERS) for _ in range(_ID_LENGTH))
    return {"id": name, "type": "function", "function": function}
