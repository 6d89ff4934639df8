"""Keeps the spelling of a control token, such as `<|im_end|>`, from becoming that token.

A tokenizer finds such tokens anywhere in a text, and a template's text holds both its own and the
user's. So the user's text is escaped first: each spelling gets a `BREAK` in its middle. The
template passes that on like any word, and the text is then tokenized apart at each break.
"""

import functools
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from llm.data.chat.base_templates import TEMPLATE_FAMILIES
from llm.data.chat.template_defaults import without_defaults
from llm.data.chat.templates import ChatTemplate
from llm.data.formats.rows import RowError
from llm.data.long_texts import Encode, Tokens

# Letters and digits alone, so that a template's `tojson` or `trim` leaves it as it is.
BREAK = "QzSculler7Break"

_NAMED = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token")
_BRACKETED = re.compile(r"[<\[].+[>\]]")
_REPLY_TAG = re.compile(
    r'think|thought|reason|tool|function|channel|python_tag|\barg|call_id|<\|"\|>', re.IGNORECASE
)
# Tokenizers split where letters end, so a break there changes no token of the text around it.
_FIRST_WORD = re.compile(r".*?[^\W\d_](?=[\W_])|.", re.DOTALL)
_ROLES = ("system", "user", "assistant", "user")


class ControlTokens:
    """A tokenizer's control tokens. With `already_templated`, text is meant to spell them."""

    def __init__(self, tokenizer: Any, already_templated: bool | None = False) -> None:
        self.already_templated = bool(already_templated)
        controls, reply_tags = _classify(tokenizer)
        self._anywhere, self._in_replies = _pattern(controls | reply_tags), _pattern(controls)
        self._openers, self._end = tuple(controls), tokenizer.eos_token or ""

    def opens(self, text: str) -> bool:
        """Whether the text starts with a control token, as a rendered conversation does."""
        return text.startswith(self._openers)

    def escape(self, value: Any, is_reply: bool = False) -> Any:
        """Every string in the value. A reply keeps its reasoning and tool tags."""
        if self.already_templated:
            return value
        if isinstance(value, str):
            return (self._in_replies if is_reply else self._anywhere).sub(rf"\g<0>{BREAK}", value)
        if isinstance(value, dict):
            return {self.escape(k, is_reply): self.escape(v, is_reply) for k, v in value.items()}
        if isinstance(value, list):
            return [self.escape(item, is_reply) for item in value]
        return value

    def without_end(self, document: str) -> str:
        """Removes a final EOS spelling from a document, since the real token will be appended."""
        return document.removesuffix(self._end) or document

    def is_escaped(self, text: str) -> bool:
        return BREAK in text and not self.already_templated


def encode_escaped(encode: Encode, text: str) -> Tokens:
    """The tokens of an escaped text. They decode to the text as it was before."""
    first, *rest = text.split(BREAK)
    tokens, following = list(encode(first)), functools.cache(lambda p: continuation(encode, p))
    for piece in rest:
        tokens += following(piece)
    return tokens


def continuation(encode: Encode, text: str) -> Tokens:
    """Its tokens, without the space that SentencePiece puts at the start of a text."""
    anchor, both = encode("\n"), encode("\n" + text)
    return both[len(anchor) :] if both[: len(anchor)] == anchor else encode(text)


def _classify(tokenizer: Any) -> tuple[set[str], set[str]]:
    """The tokens that no text may spell, and those that only a reply may."""
    named = {str(token) for name in _NAMED if (token := getattr(tokenizer, name, None))}
    written = _template_text(tokenizer)
    markers = {token for family in TEMPLATE_FAMILIES.values() for token in family.tokens}
    # A token past the base vocabulary may be the user's own, unless the template writes it.
    sanitizes = getattr(tokenizer, "sanitize_control_tokens", False)
    own = len(tokenizer) if sanitizes else tokenizer.vocab_size
    controls, reply_tags = set(named), set[str]()
    for number, token in tokenizer.added_tokens_decoder.items():
        text = token.content
        if token.special and (number < own or text in markers or text in written):
            (reply_tags if _REPLY_TAG.search(text) else controls).add(text)
        elif _BRACKETED.fullmatch(text) and text in written and not _REPLY_TAG.search(text):
            controls.add(text)  # DeepSeek's role markers are not flagged as special
    return controls, reply_tags


def _template_text(tokenizer: Any) -> str:
    """Its source, and some of its output, since it may build a marker from a role's name."""
    if not tokenizer.chat_template:
        return ""
    source, template = str(without_defaults(tokenizer.chat_template)), ChatTemplate(tokenizer)
    messages = [{"role": role, "content": "x"} for role in _ROLES]
    for chat in (messages, messages[1:]):  # not every template takes a system prompt
        with suppress(RowError):
            return source + template.render(chat, {}, ask=True)
    return source


def _pattern(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches each spelling up to its break. A token of one character cannot be broken."""
    branches = []
    # A break that is in the text itself is broken too. Of two with one start, the shorter counts.
    for text in sorted({BREAK, *spellings}, key=lambda text: (len(text), text)):
        if text.strip() and len(text) > 1 and (head := _FIRST_WORD.match(text)):
            branches.append(f"{re.escape(head[0])}(?={re.escape(text[head.end() :])})")
    return re.compile("|".join(branches))
