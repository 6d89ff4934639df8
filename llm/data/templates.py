"""Chooses the chat template, and finds out how it frames a reply."""

from dataclasses import dataclass
from typing import Any

from llm.arguments.paths import locate
from llm.data.records import Message, RowError
from llm.errors import InputError, first_line

# Stands for a message's content, to show what the template puts around it.
MARK = "QzSculler7Mark"


def set_chat_template(tokenizer: Any, choice: str | None) -> None:
    """Puts the chosen template on the tokenizer, so that it is saved with the result."""
    if choice is None or choice == tokenizer.name_or_path:
        return
    if choice.lower() == "none":
        tokenizer.chat_template = None
        return
    path = locate(choice)
    if path.is_dir():
        from transformers import AutoTokenizer

        try:
            tokenizer.chat_template = (
                (path / "chat_template.jinja").read_text("utf-8-sig")
                if (path / "chat_template.jinja").is_file()
                else AutoTokenizer.from_pretrained(path, trust_remote_code=False).chat_template
            )
        except (OSError, ValueError):
            tokenizer.chat_template = None
        if not tokenizer.chat_template:
            raise InputError(f"chat_template = {choice!r}: that folder holds no Jinja template.")
    elif not path.is_file():
        raise InputError(f"chat_template = {choice!r}: no such file or folder.")
    elif path.suffix == ".json":
        raise InputError(
            f"chat_template = {choice!r}: this version cannot read PaddleNLP's template files "
            "yet. Give a Jinja file."
        )
    else:
        try:
            tokenizer.chat_template = path.read_text("utf-8-sig")
        except UnicodeError:
            raise InputError(f"chat_template = {choice!r}: save the file as UTF-8.") from None


def render(tokenizer: Any, messages: list[Message], variables: dict[str, Any], ask: bool) -> str:
    """The conversation's text. With `ask`, it is the prompt for the next reply."""
    try:
        return tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=ask, **variables
        )
    except Exception as error:  # a template is a program, and may raise anything
        raise RowError(f"the chat template refuses it: {first_line(error)}") from None


@dataclass(frozen=True)
class ReplyFrame:
    """What a template writes around a reply, and the token that ends one."""

    before: str
    after: str
    end_token: int | None
    # What a prompt alone ends with, and so opens the reply for the model, such as `<think>`.
    opened: str


def reply_frame(tokenizer: Any) -> ReplyFrame:
    question = [{"role": "user", "content": "Hello"}]
    try:
        prompt = render(tokenizer, question, {}, ask=True)
        text = render(tokenizer, [*question, {"role": "assistant", "content": MARK}], {}, ask=False)
    except RowError as error:
        raise InputError(f"chat_template: a plain exchange fails, as {error}.") from None
    head, found, after = text.partition(MARK)
    if not found:
        raise InputError("chat_template leaves replies out. Give one that writes `messages`.")
    added = tokenizer.added_tokens_decoder
    closing = tokenizer.encode(after, add_special_tokens=False)
    ends = [token for token in closing if token in added and added[token].content.strip()]
    before = head.removeprefix(prompt) if head.startswith(prompt) else ""
    opened = prompt.removeprefix(head).strip() if prompt.startswith(head) else ""
    return ReplyFrame(before, after, ends[0] if ends else None, opened)


def stop_tokens(tokenizer: Any) -> list[int]:
    """The tokens that end a reply: the template's end of turn, and the tokenizer's own end."""
    end_of_turn = reply_frame(tokenizer).end_token if tokenizer.chat_template else None
    tokens = dict.fromkeys([end_of_turn, tokenizer.eos_token_id])
    return [token for token in tokens if token is not None]
