"""Applies `default_system`, `enable_thinking` and `mask_history` to a conversation."""

import dataclasses
import re

from llm.arguments import DataArgument
from llm.data.schemas.conversation import Conversation
from llm.data.schemas.messages import Message, is_supervised

THINKING_SWITCH = "enable_thinking"
_REASONING = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)


def apply_prompt_settings(
    row: Conversation, args: DataArgument, has_thinking_switch: bool
) -> Conversation:
    """`can_think` is whether the template has the switch. A row's own setting of it stands."""
    if not row.messages:
        return row
    messages, variables, remarks = row.messages, row.variables, row.remarks
    if args.default_system and messages[0]["role"] not in ("system", "developer"):
        messages = [{"role": "system", "content": args.default_system}, *messages]
    if has_thinking_switch and args.enable_thinking is not None:
        variables = {THINKING_SWITCH: args.enable_thinking} | variables
        if not (args.enable_thinking or variables[THINKING_SWITCH]):
            if any(map(_has_reasoning, messages)):
                remarks |= {f"a reply's reasoning is left out, since {THINKING_SWITCH} is false"}
            messages = [_without_reasoning(message) for message in messages]
    if args.mask_history:
        messages = supervise_last_reply_only(messages)
    return dataclasses.replace(row, messages=messages, variables=variables, remarks=remarks)


def supervise_last_reply_only(messages: list[Message]) -> list[Message]:
    """The same messages, with no loss on the replies before the last."""
    last = max((i for i, message in enumerate(messages) if is_supervised(message)), default=0)
    return [
        message | {"weight": 0} if i < last and is_supervised(message) else message
        for i, message in enumerate(messages)
    ]


def _has_reasoning(message: Message) -> bool:
    block = _REASONING.match(message["content"])
    reasoning = message.get("reasoning_content") or (block and block[1].strip())
    return message["role"] == "assistant" and bool(reasoning)


def _without_reasoning(message: Message) -> Message:
    if message["role"] != "assistant":
        return message
    block = _REASONING.match(message["content"])
    content = message["content"][block.end() if block else 0 :]
    return {k: v for k, v in message.items() if k != "reasoning_content"} | {"content": content}
