"""Chooses the chat template, renders it, and finds out how it frames a reply."""

import inspect
import re
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from llm.arguments.parsing.config_files import read_config, read_text
from llm.arguments.paths import absolute_or_hub_name, looks_like_hub, resolve_path
from llm.data.chat.paddle_template import from_paddle
from llm.data.chat.template_defaults import without_defaults
from llm.data.chat.tokenizer_records import saved_record
from llm.data.formats.rows import RowError
from llm.data.schemas.messages import Message
from llm.errors import InputError, first_line

# Stands in for a message's content, to show what the template puts around it.
PLACEHOLDER = "QzSculler7Mark"

_REPLACED_END, _REPLACED_END_VERSION = "sculler_replaced_end", 1
_CLOCK = re.compile(r"""strftime_now\(\s*(['"])([^'"\\]*)\1\s*\)""")


def set_chat_template(tokenizer: Any, choice: str) -> None:
    """Puts the chosen template on the tokenizer, so that it is saved with the result."""
    if choice.lower() == "none":
        tokenizer.chat_template = None
        return
    path = resolve_path(choice)
    files = (path / "chat_template.json", path / "chat_template.jinja", path)
    try:
        if file := next(filter(Path.is_file, files), None):
            tokenizer.chat_template = _read(file)
        elif choice != tokenizer.name_or_path:
            tokenizer.chat_template = _borrow(choice)
    except InputError as error:
        raise InputError(f"chat_template = {choice!r}: {error}") from None


def _read(file: Path) -> Any:
    if file.suffix.lower() == ".json":
        fields = dict(read_config(str(file)))
        return fields["chat_template"] if "chat_template" in fields else from_paddle(fields)
    text = read_text(str(file))
    if not text.strip():
        raise InputError("the file is empty. For no template, set it to none.")
    return text


def _borrow(name: str) -> Any:
    if not (resolve_path(name).is_dir() or looks_like_hub(name)):
        raise InputError("no such file or folder.")
    from transformers import AutoTokenizer

    try:
        other = AutoTokenizer.from_pretrained(absolute_or_hub_name(name), trust_remote_code=False)
    except Exception as error:  # the hub and tokenizers share no base class
        raise InputError(f"no template or tokenizer is there: {first_line(error)}.") from None
    if not other.chat_template:
        raise InputError("that tokenizer has no template. Choose an instruct model's.")
    return other.chat_template


@dataclass(frozen=True)
class ReplyFrame:
    """What a template writes around a reply, and the token that ends one."""

    before: str
    after: str
    end_token: int | None
    # What a prompt alone ends with, and so opens the reply for the model, such as `<think>`.
    opened: str


class ChatTemplate:
    """The tokenizer's template, with a fixed date so that a resumed run renders the same text."""

    def __init__(self, tokenizer: Any, day: str | None = None) -> None:
        self.tokenizer = tokenizer
        source = str(without_defaults(tokenizer.chat_template))
        self.day = (day or date.today().isoformat()) if "strftime_now" in source else None
        # A row's variables must never be taken as options of apply_chat_template.
        reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"}
        self.names = set(re.findall(r"\w+", source)) - (reserved - {"tools", "documents"})
        self._texts: dict[bool, str] = {}

    def render(self, messages: list[Message], variables: dict[str, Any], ask: bool) -> str:
        """The conversation's text. With `ask`, it is the prompt for the next reply."""
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                chat_template=self._text(variables.get("tools")),
                add_generation_prompt=ask,
                tokenize=False,
                return_dict=False,
                **{name: value for name, value in variables.items() if name in self.names},
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RowError(f"the chat template refuses it: {first_line(error):.200}") from None

    def _text(self, tools: Any) -> str | None:
        if self.day and bool(tools) not in self._texts:
            day = date.fromisoformat(self.day)
            text = self.tokenizer.get_chat_template(tools=tools)
            self._texts[bool(tools)] = _CLOCK.sub(lambda call: repr(day.strftime(call[2])), text)
        return self._texts.get(bool(tools))

    def reply_frame(self, **variables: Any) -> ReplyFrame:
        question = [{"role": "user", "content": "Hello"}]
        try:
            prompt = self.render(question, variables, ask=True)
            text = self.render(
                [*question, {"role": "assistant", "content": PLACEHOLDER}], variables, ask=False
            )
        except RowError as error:
            raise InputError(f"chat_template: a plain exchange fails, as {error}.") from None
        head, found, after = text.partition(PLACEHOLDER)
        if not found:
            raise InputError("chat_template leaves replies out. Give one that writes `messages`.")
        added = self.tokenizer.added_tokens_decoder
        closing = self.tokenizer.encode(after, add_special_tokens=False)
        ends = [token for token in closing if token in added and added[token].content.strip()]
        before = head.removeprefix(prompt) if head.startswith(prompt) else ""
        opened = prompt.removeprefix(head).strip() if prompt.startswith(head) else ""
        return ReplyFrame(before, after, ends[0] if ends else None, opened)


def stop_tokens(tokenizer: Any) -> list[int]:
    """The tokens that end a reply: the end of turn, any replacement, and the tokenizer's EOS."""
    replacement = (replaced_end(tokenizer) or ())[1:]
    tokens = dict.fromkeys([_end_of_turn(tokenizer), *replacement, tokenizer.eos_token_id])
    return [token for token in tokens if token is not None]


def replaced_end(tokenizer: Any) -> tuple[int, int] | None:
    """The end of turn and the token that the model was tuned to write in its place, if it was."""
    if not (saved := saved_record(tokenizer, _REPLACED_END, _REPLACED_END_VERSION)):
        return None
    written, learned = tokenizer.convert_tokens_to_ids([saved["written"], saved["learned"]])
    return (written, learned) if written == _end_of_turn(tokenizer) else None


def save_replaced_end(tokenizer: Any, tokens: tuple[int, int] | None) -> None:
    """Puts them in the tokenizer's config, which is saved with every result."""
    tokenizer.init_kwargs.pop(_REPLACED_END, None)
    if tokens:
        written, learned = tokenizer.convert_ids_to_tokens(list(tokens))
        saved = {"version": _REPLACED_END_VERSION, "written": written, "learned": learned}
        tokenizer.init_kwargs[_REPLACED_END] = saved


def _end_of_turn(tokenizer: Any) -> int | None:
    token = ChatTemplate(tokenizer).reply_frame().end_token if tokenizer.chat_template else None
    return tokenizer.eos_token_id if token is None else token
