"""Replies to tokenized prompts in the form that the arguments ask: free text, a label or JSON."""

from collections.abc import Callable, Sequence
from typing import Any

from llm.arguments import GenerateArgument
from llm.data.chat.encoder import Tokens
from llm.data.chat.prompts import Prompt, PromptBuilder
from llm.inference.decoding import Reply, Request, Sampler
from llm.inference.engine import Engine
from llm.inference.generation import OnDone, generate
from llm.inference.labels import LabelChooser
from llm.inference.reasoning import answer_prefix


class Responder:
    """`generate`, `eval` and a training run all use it, so they give a prompt the same reply."""

    def __init__(self, engine: Engine, tokenizer: Any, args: GenerateArgument) -> None:
        self.engine = engine
        self.chooser = LabelChooser(args.labels, tokenizer) if args.labels else None
        self.sampler = Sampler(engine.runner.model, tokenizer, args, keep_special_tokens=True)
        # A schema leaves no room for reasoning, so the prompt closes it.
        self.reply_start: Tokens = []
        if args.json_schema is not None and (start := answer_prefix(tokenizer).rstrip(" ")):
            self.reply_start = PromptBuilder(tokenizer).encoder.continuation(start)

    @property
    def min_reply_tokens(self) -> int:
        """The positions that a prompt must leave free."""
        return self.chooser.longest if self.chooser else len(self.reply_start) + 1

    def request(self, number: int, prompt: Prompt, max_new_tokens: int) -> Request:
        tokens = [*prompt.tokens, *([] if prompt.continues_text else self.reply_start)]
        limit = max(min(max_new_tokens, self.engine.positions - len(tokens)), 1)
        return Request(number, self.engine.token_ids(tokens), limit, prompt.continues_text)

    def respond(
        self,
        requests: Sequence[Request],
        on_done: OnDone,
        on_text: Callable[[str], None] | None = None,
    ) -> None:
        """Calls `on_done(number, reply)` for each request, and `on_text` as text comes."""

        def on_label(number: int, reply: Reply) -> None:
            if on_text:
                on_text(reply.text)
            on_done(number, reply)

        if self.chooser:
            self.chooser.choose(self.engine, requests, on_label)
        else:
            self.sampler.on_text = on_text
            generate(self.engine, self.sampler, requests, on_done, keep_prefix=bool(on_text))
