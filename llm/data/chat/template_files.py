"""Reads the chat template that `chat_template` names: a file, a folder or another model."""

from pathlib import Path
from typing import Any

from llm.arguments.parsing.config_files import read_config, read_text
from llm.arguments.paths import looks_like_hub, resolve_path
from llm.data.chat.paddle_template import from_paddle
from llm.data.tokenizer_files import open_tokenizer
from llm.errors import InputError, first_line
from llm.hub.huggingface import HuggingFaceRepo
from llm.hub.snapshots import pin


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
    try:
        folder = resolve_path(name)
        if not folder.is_dir():
            (snapshot := pin(HuggingFaceRepo(name))).download_settings()
            folder = snapshot.folder
        other = open_tokenizer(str(folder))
    except Exception as error:  # the hub and tokenizers share no base class
        raise InputError(f"no template or tokenizer is there: {first_line(error)}.") from None
    if not other.chat_template:
        raise InputError("that tokenizer has no template. Choose an instruct model's.")
    return other.chat_template
