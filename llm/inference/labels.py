"""Classification: scores each label as the whole reply, and chooses the most likely one."""

from collections.abc import Sequence
from typing import Any

import torch

from llm.data.chat.encoder import Tokens
from llm.data.chat.prompts import PromptBuilder
from llm.data.chat.templates import replaced_end
from llm.data.formats.rows import RowError
from llm.errors import InputError
from llm.inference.decoding import Reply, Request
from llm.inference.engine import Engine
from llm.inference.generation import OnDone
from llm.inference.scoring import ScoringRequest, score_continuations


class LabelChooser:
    """A label's tokens are those that training would learn, with the token that ends a reply.

    So a label that another one starts with, such as "1" beside "10", has no advantage.
    """

    def __init__(self, labels: Sequence[str], tokenizer: Any) -> None:
        self.labels, builder = labels, PromptBuilder(tokenizer)
        try:
            self.as_replies = [builder.reply_tokens({"content": label}) for label in labels]
        except RowError as error:
            raise InputError(f"labels: one cannot be written as a reply: {error}.") from None
        if replacement := replaced_end(tokenizer):
            for tokens in self.as_replies:
                tokens[-1] = replacement[1] if tokens[-1] == replacement[0] else tokens[-1]
        # Plain text does not end after its label.
        self.as_text = [builder.encoder.continuation(label) for label in labels]
        self.longest = max(map(len, [*self.as_replies, *self.as_text]))
        if len(set(map(tuple, self.as_replies))) < len(labels):
            raise InputError("labels: two of them have the same tokens. Make them differ more.")

    def choose(self, engine: Engine, requests: Sequence[Request], on_done: OnDone) -> None:
        """Calls `on_done(number, reply)` for each request, with each label's probability."""
        scored = [ScoringRequest(each.prompt.tolist(), self._tokens(each)) for each in requests]
        if too_long := sum(each.length - 1 > engine.positions for each in scored):
            raise InputError(
                f"{too_long:,} prompts leave no room for the longest label in the model's "
                f"{engine.positions:,} tokens. Shorten them, or lower max_length."
            )

        def finish(index: int, log_probabilities: list[float]) -> None:
            probabilities = torch.tensor(log_probabilities, dtype=torch.float64).softmax(0)
            best, request = int(probabilities.argmax()), requests[index]
            reply = Reply(
                self.labels[best],
                self._tokens(request)[best],
                "end",
                len(request.prompt),
                label_probabilities=dict(zip(self.labels, probabilities.tolist(), strict=True)),
            )
            on_done(request.number, reply)

        score_continuations(engine, scored, finish)

    def _tokens(self, request: Request) -> list[Tokens]:
        return self.as_text if request.continues_text else self.as_replies
