"""Replies in a terminal, shown as they come: to one prompt, or in a chat."""

import logging
import sys
from contextlib import suppress
from typing import Any

from llm.data.formats.rows import MAX_CHARACTERS
from llm.display import without_escapes
from llm.errors import InputError
from llm.inference.predictor import Predictor
from llm.inference.requests import Reply

logger = logging.getLogger(__name__)


def stream_reply(predictor: Predictor, prompt: Any) -> Reply:
    try:
        reply = predictor.stream(prompt, _show)
    finally:
        print(flush=True)
    if reply.finish_reason == "length":
        logger.warning(f"The reply is cut at {len(reply.tokens)} tokens. See max_new_tokens.")
    if reply.label_probabilities:
        ranked = sorted(reply.label_probabilities.items(), key=lambda item: -item[1])
        logger.info(", ".join(f"{label} {probability:.3f}" for label, probability in ranked))
    return reply


def chat(predictor: Predictor) -> None:
    """Each line of standard input is a turn."""
    if is_interactive := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` editing and a history)
        logger.info("/clear starts a new chat, /exit or Ctrl-D ends, and Ctrl-C drops a reply.")
    history: list[list[str]] = []
    while True:
        try:
            line = input("> ") if is_interactive else _piped_line()
        except EOFError:
            return
        except UnicodeError:
            raise InputError("The input is not valid text. Give it as UTF-8.") from None
        if line.strip() == "/exit":
            return
        if line.strip() == "/clear":
            history.clear()
        elif line.strip():
            try:
                history.append(
                    [line, stream_reply(predictor, {"prompt": line, "history": history}).text]
                )
            except (KeyboardInterrupt, InputError) as error:
                if not is_interactive:
                    raise
                logger.warning(f"{error} That turn is dropped.".lstrip())


def _piped_line() -> str:
    """Like `input`, but a line past the limit is never held whole."""
    if not (line := sys.stdin.readline(MAX_CHARACTERS + 1)):
        raise EOFError
    return line.removesuffix("\n")


def _show(text: str) -> None:
    """In a terminal, control characters are shown as escapes so that it does not act on them."""
    print(without_escapes(text) if sys.stdout.isatty() else text, end="", flush=True)
