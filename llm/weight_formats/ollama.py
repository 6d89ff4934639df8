"""Writes Ollama's `Modelfile`: the chat template in Go's syntax, the stop tokens and the sampling.

Ollama does not run Jinja. So the template is rendered around stand-ins for the messages, and the
text between them becomes the Go template.
"""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateError

from llm.outputs.inventory import MODELFILE

logger = logging.getLogger(__name__)

_SYSTEM, *_TURNS = (f"\ue000{number}\ue001" for number in range(6))


class _Frame(NamedTuple):
    """The text that a template puts around and between the messages."""

    start: str
    before_system: str
    after_system: str
    before_reply: str
    after_reply: str
    ask: str

    def render(self, has_system: bool, turns: Sequence[str]) -> str:
        text = self.before_system + _SYSTEM + self.after_system if has_system else self.start
        for number, turn in enumerate(turns):
            text += self.before_reply + turn + self.after_reply if number % 2 else turn
        return text + self.ask

    def in_go(self) -> str:
        start, before_system, after_system, before_reply, after_reply, ask = map(_go_text, self)
        return (
            f"{{{{ if .System }}}}{before_system}{{{{ .System }}}}{after_system}\n"
            f"{{{{- else }}}}{start}{{{{ end }}}}\n"
            '{{- $last := "" }}{{ range .Messages }}{{ if ne .Role "system" }}\n'
            f'{{{{- if eq .Role "assistant" }}}}{before_reply}\n'
            f'{{{{- else if eq $last "assistant" }}}}{after_reply}{{{{ end }}}}\n'
            "{{- .Content }}{{ $last = .Role }}{{ end }}{{ end }}\n"
            f'{{{{- if ne $last "assistant" }}}}{ask}{{{{ end }}}}'
        )


def has_go_form(tokenizer: Any) -> bool:
    """Whether the chat template, if there is one, treats every turn alike, as a Modelfile must."""
    return not tokenizer.chat_template or _frame(tokenizer) is not None


def write_modelfile(
    source: str, tokenizer: Any, stops: Sequence[int], generation: Any, folder: Path, adds_bos: bool
) -> None:
    """`source` is the model's path from `folder`. Without a Go form, nothing is written.

    `adds_bos` is whether the model's files tell Ollama to start each prompt with BOS.
    """
    lines = [f"FROM {source}"]
    if frame := _frame(tokenizer):
        bos = (tokenizer.bos_token or "") if adds_bos else ""
        start, before_system = (text.removeprefix(bos) for text in frame[:2])
        frame = frame._replace(start=start, before_system=before_system)
        lines.append(f'TEMPLATE """{frame.in_go()}"""')
    elif tokenizer.chat_template:
        return
    for token in tokenizer.convert_ids_to_tokens([n for n in stops if 0 <= n < len(tokenizer)]):
        if token and token.isprintable() and '"' not in token:  # a Modelfile has no escapes
            lines.append(f'PARAMETER stop "{token}"')
    lines += [f"PARAMETER {name} {value}" for name, value in _sampling(generation)]
    (folder / MODELFILE).write_text("\n".join(lines) + "\n", "utf-8", newline="\n")


def _sampling(generation: Any) -> Iterator[tuple[str, float]]:
    # Ollama would penalize repeats even in a greedy reply.
    settings = {"repeat_penalty": generation.repetition_penalty or 1.0}
    for name in ("temperature", "top_k", "top_p", "min_p") if generation.do_sample else ():
        settings[name] = getattr(generation, name)
    for name, value in settings.items():
        if isinstance(value, int | float):
            yield name, int(value) if name == "top_k" else float(value)
        elif value is not None:
            logger.warning(f"The Modelfile has no {name}, since the model's own is not a number.")


def _frame(tokenizer: Any) -> _Frame | None:
    try:
        return _find_frame(tokenizer) if tokenizer.chat_template else None
    except Exception:  # a template may raise anything, and a model is saved all the same
        return None


def _find_frame(tokenizer: Any) -> _Frame | None:
    user, reply, next_user = _TURNS[:3]
    start, _, rest = _render(tokenizer, False, _TURNS[:3]).partition(user)
    before_reply, _, rest = rest.partition(reply)
    after_reply, _, ask = rest.partition(next_user)
    try:
        head = _render(tokenizer, True, [user]).partition(user)[0]
    except TemplateError:
        head = ""
    # Where the template has no place for a system prompt, it opens the first message.
    before_system, has_system, after_system = head.partition(_SYSTEM)
    system = (before_system, after_system) if has_system else (start, "\n\n")
    frame = _Frame(start, *system, before_reply, after_reply, ask)
    cases = [(with_system, _TURNS[:n]) for with_system in {False, bool(has_system)} for n in (1, 5)]
    return (
        frame if all(frame.render(*case) == _render(tokenizer, *case) for case in cases) else None
    )


def _render(tokenizer: Any, has_system: bool, turns: Sequence[str]) -> str:
    messages = [{"role": "system", "content": _SYSTEM}] if has_system else []
    roles = ("user", "assistant")
    messages += [{"role": roles[number % 2], "content": turn} for number, turn in enumerate(turns)]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def _go_text(text: str) -> str:
    """A Go string with no bare quote, so that no text can end the action or the Modelfile's value.

    Ollama drops characters that are not printable, such as a no-break space, so those are escaped.
    """
    return '{{ "' + "".join(map(_escaped, text)) + '" }}' if text else ""


def _escaped(character: str) -> str:
    if character in "\\\n":
        return json.dumps(character)[1:-1]
    if character.isprintable() and character != '"':
        return character
    code = ord(character)
    return f"\\u{code:04x}" if code < 2**16 else f"\\U{code:08x}"
