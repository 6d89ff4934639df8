"""Classification: scores each label as the whole reply, and chooses the most likely one."""

from collections.abc import Sequence
from typing import Any

import torch

from llm.data.chat.encoder import Tokens
from llm.data.chat.prompts import PromptBuilder
from llm.data.chat.templates import replaced_end
from llm.data.formats.rows import RowError
from llm.errors import InputError
from llm.inference.requests import Reply, Request
from llm.inference.scoring import ScoringRequest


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

    def scoring_request(self, request: Request) -> ScoringRequest:
        return ScoringRequest(request.prompt.tolist(), self.tokens(request.params.continues_text))

    def reply(self, request: Request, log_probabilities: list[float]) -> Reply:
        probabilities = torch.tensor(log_probabilities, dtype=torch.float64).softmax(0)
        best = int(probabilities.argmax())
        return Reply(
            self.labels[best],
            self.tokens(request.params.continues_text)[best],
            "end",
            len(request.prompt),
            label_probabilities=dict(zip(self.labels, probabilities.tolist(), strict=True)),
        )

    def tokens(self, continues_text: bool) -> list[Tokens]:
        return self.as_text if continues_text else self.as_replies
