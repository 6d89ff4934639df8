"""Replies to tokenized prompts in the form that the arguments ask: free text, a label or JSON."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from llm.arguments import GenerateArgument
from llm.data.chat.encoder import Tokens
from llm.data.chat.prompts import Prompt, PromptBuilder
from llm.inference.engine import Engine
from llm.inference.labels import LabelChooser
from llm.inference.reasoning import answer_prefix
from llm.inference.requests import SamplingParams

OnDone = Callable[[int, Any], None]
NumberedRequest = tuple[int, Tokens, SamplingParams]


class Responder:
    """`generate`, `eval` and a training run all use it, so they give a prompt the same reply."""

    def __init__(self, engine: Engine, args: GenerateArgument) -> None:
        self.args, tokenizer = args, engine.tokenizer
        # A schema leaves no room for reasoning, so the prompt closes it.
        self.reply_start: Tokens = []
        if args.json_schema is not None and (start := answer_prefix(tokenizer).rstrip(" ")):
            self.reply_start = PromptBuilder(tokenizer).encoder.continuation(start)
        # The positions that a prompt must leave free.
        self.min_reply_tokens = len(self.reply_start) + 1
        if args.labels:
            self.min_reply_tokens = LabelChooser(args.labels, tokenizer).longest
        else:
            engine.check([0], SamplingParams.of(args))

    def request(self, number: int, prompt: Prompt, max_new_tokens: int) -> NumberedRequest:
        """`number` seeds the request's sampling, whatever else is batched."""
        params = SamplingParams.of(
            self.args,
            max_new_tokens=max(max_new_tokens, 1),
            seed=(self.args.seed, number),
            keep_special_tokens=True,
            continues_text=prompt.continues_text,
        )
        return (
            number,
            [*prompt.tokens, *([] if prompt.continues_text else self.reply_start)],
            params,
        )


def respond(
    engine: Engine,
    requests: Sequence[NumberedRequest],
    on_done: OnDone,
    on_text: Callable[[str], None] | None = None,
) -> None:
    """Calls `on_done(number, reply)` as each request finishes, and `on_text` as text comes."""
    # Longest first: similar lengths waste little attention, and a lack of memory shows early.
    with closing(engine.stream(sorted(requests, key=lambda each: -len(each[1])))) as outputs:
        for output in outputs:
            if on_text and output.text:
                on_text(output.text)
            if output.reply:
                on_done(output.id, output.reply)
