"""The tags that models write around their reasoning, and a reply's parts without them."""

import functools
import re
from typing import NamedTuple

from llm.data.schemas.messages import Message


class ReasoningTags(NamedTuple):
    """With the whitespace that models write around them."""

    opening: str
    closing: str

    def opens(self, prompt: str) -> bool:
        """Whether the prompt ends inside the reasoning."""
        return prompt[-64:].rstrip().endswith(self.opening.strip())

    def closes(self, prompt: str) -> bool:
        """Whether the prompt ends after the reasoning, so that the model can write none."""
        return prompt[-64:].rstrip().endswith(self.closing.strip())


THINK = ReasoningTags("<think>\n", "\n</think>\n\n")
OTHER_TAGS = (
    ReasoningTags("<|channel>thought\n", "\n<channel|>"),
    ReasoningTags("[THINK]", "[/THINK]"),
    ReasoningTags("<seed:think>", "</seed:think>"),
)


class SplitReply(NamedTuple):
    reasoning: str
    answer: str
    # The reasoning with its tags, exactly as the content had it, if those are the template's tags.
    block: str = ""


def tags_in(template: str) -> ReasoningTags | None:
    """The tags that a template's source mentions, if any."""
    return next((tags for tags in (THINK, *OTHER_TAGS) if tags.closing.strip() in template), None)


def split_reasoning(message: Message, own: ReasoningTags | None = None) -> SplitReply:
    """Takes the reasoning from its field, and from a block at the start of the content.

    A template's `own` opening tag may be missing, since its prompt often ends with that tag.
    """
    content, given = message["content"], message.get("reasoning_content", "")
    for tags in filter(None, (own, THINK)):
        if tags.closing.strip() in content and (block := _block(tags, tags == own).match(content)):
            inner, answer = block[1].strip("\n"), content[block.end() :]
            if given.strip() in inner:
                is_own = tags == (own or THINK)
                return SplitReply(
                    inner if inner.strip() else "", answer, block[0] if is_own else ""
                )
            return SplitReply(f"{given}\n{inner}".strip("\n"), answer)
    return SplitReply(given, content)


@functools.cache
def _block(tags: ReasoningTags, may_lack_opening: bool) -> re.Pattern[str]:
    opening, closing = (re.escape(tag.strip()) for tag in tags)
    # Text before an opening tag is not reasoning, and a reply that has any is left as it is.
    start = rf"\s*{opening}|(?!.*{opening})" if may_lack_opening else rf"\s*{opening}"
    return re.compile(rf"(?:{start})(.*?){closing}\n*", re.DOTALL)
