"""Chooses each row's next token, and tells where its reply ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from llm.arguments import GenerateArgument
from llm.data.chat.templates import stop_tokens
from llm.inference.engine import NotFiniteError, TokenIds


@dataclass(frozen=True)
class Reply:
    text: str
    # With any end token or stop string, which `text` leaves out.
    tokens: list[int]
    # `end` for an end token, `stop` for a stop string, or `length`.
    finish_reason: str
    prompt_tokens: int
    prompt_truncated: bool = False


@dataclass(eq=False)
class Request:
    """A reply in the making. `number` seeds it, so no other row changes what it draws."""

    number: int
    prompt: TokenIds
    room: int
    continues_text: bool = False
    tokens: list[int] = field(default_factory=list)
    reply: Reply | None = None
    shown: int = 0
    random: np.random.Generator | None = None
    # Which of the vocabulary is in its text, under a repetition penalty.
    present: Tensor | None = None


class Sampler:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        args: GenerateArgument,
        on_text: Callable[[str], None] | None = None,
        keep_special_tokens: bool = False,
    ) -> None:
        self.keep_special_tokens = keep_special_tokens
        self.tokenizer, self.args, self.on_text = tokenizer, args, on_text
        own = model.generation_config
        self.penalty = args.repetition_penalty or own.repetition_penalty or 1.0
        self.stops = args.stop_strings or []
        known = own.eos_token_id if isinstance(own.eos_token_id, list) else [own.eos_token_id]
        # Text may not show a special token, so one that is a stop string must be told by its id.
        added = tokenizer.added_tokens_decoder.items()
        named = [number for number, token in added if token.special and token.content in self.stops]
        self.ends = {*stop_tokens(tokenizer), *known, *named}
        self.warpers = []
        if not args.is_greedy:
            self.warpers.append(TemperatureLogitsWarper(float(args.temperature)))
            self.warpers += [TopKLogitsWarper(args.top_k)] if args.top_k else []
            self.warpers += [TopPLogitsWarper(args.top_p)] if args.top_p < 1 else []

    def advance(self, drafts: Sequence[Request], logits: Tensor) -> None:
        """Gives each draft a token, and its reply if that was the last."""
        for draft, token in zip(drafts, self._choose(drafts, logits.float()), strict=True):
            if token < 0:
                raise NotFiniteError
            draft.tokens.append(token)
            is_full = len(draft.tokens) == draft.room
            reason = "end" if token in self.ends else "length" if is_full else None
            if reason or self.stops or self.on_text:
                self._read(draft, reason)

    def _choose(self, drafts: Sequence[Request], logits: Tensor) -> list[int]:
        """A row whose logits are not finite gets -1."""
        if self.penalty != 1:
            present = torch.stack([self._present(draft, logits) for draft in drafts])
            penalised = torch.where(logits < 0, logits * self.penalty, logits / self.penalty)
            logits = torch.where(present, penalised, logits)
        best, tokens = logits.max(-1)
        if self.warpers:
            logits = logits - best[:, None]  # or a tiny temperature would make them infinite
            for warp in self.warpers:
                logits = warp(None, logits)
            # CUDA sums in parallel, so in fp32 a removed token could gain a rounding error.
            sums = logits.softmax(-1).cumsum(-1, dtype=torch.float64 if logits.is_cuda else None)
            draws = torch.tensor([[self._draw(draft)] for draft in drafts]).to(sums)
            tokens = torch.searchsorted(sums, draws * sums[:, -1:]).flatten()
        return torch.where(best.isfinite(), tokens, -1).tolist()

    def _draw(self, draft: Request) -> float:
        draft.random = draft.random or np.random.default_rng([self.args.seed, draft.number])
        return 1 - draft.random.random()  # never 0, which would pick a token without a chance

    def _present(self, draft: Request, logits: Tensor) -> Tensor:
        if draft.present is None:
            draft.present = torch.zeros_like(logits[0], dtype=torch.bool)
        draft.present[draft.tokens[-1:] or draft.prompt.tolist()] = True
        return draft.present

    def _read(self, draft: Request, reason: str | None) -> None:
        spoken = draft.tokens[:-1] if reason == "end" else draft.tokens
        text = decode(self.tokenizer, spoken, self.keep_special_tokens)
        if draft.continues_text:  # alone, SentencePiece would drop the space that it starts with
            anchor = draft.prompt[-4:].tolist()
            before, both = (decode(self.tokenizer, t, True) for t in (anchor, anchor + spoken))
            text = both.removeprefix(before) if both.startswith(before) else text
        if stops := [text.index(stop) for stop in self.stops if stop in text]:
            text, reason = text[: min(stops)], "stop"
        if reason:
            draft.reply, draft.present = Reply(text, draft.tokens, reason, len(draft.prompt)), None
        if self.on_text and len(sure := text if reason else self._sure(text)) > draft.shown:
            self.on_text(sure[draft.shown :])
            draft.shown = len(sure)

    def _sure(self, text: str) -> str:
        """Without half a character, or what may be the start of a stop string."""
        text = text.rstrip("\ufffd")
        begun = (n for stop in self.stops for n in range(len(stop)) if text.endswith(stop[:n]))
        return text[: len(text) - max(begun, default=0)]


def decode(tokenizer: Any, tokens: Sequence[int], special: bool = False) -> str:
    options = {"skip_special_tokens": not special, "clean_up_tokenization_spaces": False}
    return tokenizer.decode(tokens, **options)
