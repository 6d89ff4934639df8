"""Tells a reasoning model's answer from the reasoning that comes before it."""

from typing import Any

from llm.data.chat.base_templates import saved_prompt_settings
from llm.data.chat.reasoning import OTHER_TAGS, THINK, ReasoningTags
from llm.data.chat.templates import ChatTemplate

# gpt-oss writes its reasoning and its answer as two messages.
_CHANNELS = ReasoningTags("<|channel|>analysis<|message|>", "<|channel|>final<|message|>")


def without_reasoning(reply: str, prompt_end: str = "") -> str:
    """The whole answer, which is empty if the reply was cut off while still reasoning.

    `prompt_end` is the end of the prompt's text, since some templates open the reasoning there.
    """
    for tags in (THINK, *OTHER_TAGS, _CHANNELS):
        _, closing, answer = reply.partition(tags.closing.strip())
        if closing or tags.opens(prompt_end) or reply.lstrip().startswith(tags.opening.strip()):
            return answer.lstrip()
    return reply


def answer_prefix(tokenizer: Any) -> str:
    """The text that the template puts between a prompt and its answer, such as empty reasoning."""
    if not tokenizer.chat_template:
        return ""
    return ChatTemplate(tokenizer).reply_frame(**saved_prompt_settings(tokenizer)).before
