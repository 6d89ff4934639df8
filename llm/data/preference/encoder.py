"""Tokenizes preference rows. Each reply is tokenized just as supervised tuning would."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

from llm.data.chat.chat_encoder import ChatEncoder
from llm.data.chat.encoder import EncodedRow, Encoder, Preference
from llm.data.formats.rows import RowError
from llm.data.long_texts import Tokens
from llm.data.preference.rows import PreferenceRow


class _Reply(NamedTuple):
    prompt: Tokens
    tokens: Tokens
    supervised: list[bool]

    @property
    def sequence(self) -> tuple[Tokens, list[bool]]:
        return self.prompt + self.tokens, [False] * len(self.prompt) + self.supervised


def encode_preferences(
    encoder: Encoder, rows: Sequence[PreferenceRow]
) -> list[EncodedRow | RowError]:
    """A pair becomes one example: the prompt and the chosen reply, then the same for the other."""
    args = copy.copy(encoder.args)
    args.mask_history = True  # without a template, only this keeps the loss off earlier turns
    plain = Encoder(encoder.tokenizer, args)
    plain.lengths = encoder.lengths

    def encoder_of(row: PreferenceRow) -> Encoder:
        is_text = row.is_plain_text or (args.plain_text_prompts and not row.from_messages)
        return encoder if isinstance(encoder, ChatEncoder) and not is_text else plain

    results = {
        each: iter(
            each.encode([reply for row in rows if encoder_of(row) is each for reply in row.replies])
        )
        for each in (encoder, plain)
    }
    return [_combine(row, [next(results[encoder_of(row)]) for _ in row.replies]) for row in rows]


def _combine(row: PreferenceRow, results: list[EncodedRow | RowError]) -> EncodedRow | RowError:
    sides = [result for result in results if isinstance(result, EncodedRow)]
    if len(sides) < len(results):
        return next(result for result in results if isinstance(result, RowError))
    if any(len(side.sequences) > 1 for side in sides):
        return RowError(
            "its reply has several turns, and the chat template rewrites the earlier ones. Move "
            "those into the prompt"
        )
    combined = EncodedRow([], any(side.truncated for side in sides), sides[0].unread_keys)
    combined.remarks.update(*(side.remarks for side in sides))
    replies = [
        _split(*side.sequences[0]) for side in sides if side.sequences and any(side.sequences[0][1])
    ]
    if len(replies) < len(sides):
        return combined
    if combined.truncated and len(replies) == 2:
        # Both must follow the same prompt. The shorter one has room for either reply as it is.
        prompt = min((reply.prompt for reply in replies), key=len)
        replies = [reply._replace(prompt=prompt) for reply in replies]
        if replies[0].tokens == replies[1].tokens:  # what told them apart was cut off
            return combined
    elif len(replies) == 2 and replies[0].tokens == replies[1].tokens:
        return RowError("its two replies have the same tokens")
    elif len(replies) == 2 and replies[0].prompt != replies[1].prompt:
        return RowError(
            "only one of its replies has reasoning, so the chat template gives them different "
            "prompts. Set enable_thinking"
        )

    if len(row.ratings) == len(replies) or len(replies) == 1:
        combined.sequences = [reply.sequence for reply in replies]
        combined.preferences = [Preference(rating=rating) for rating in row.ratings]
        return combined
    (first, first_flags), (second, second_flags) = (reply.sequence for reply in replies)
    combined.sequences = [(first + second, first_flags + second_flags)]
    rating = row.ratings[0] if row.ratings else 0
    combined.preferences = [Preference(len(first), len(replies[0].prompt), row.margin, rating)]
    return combined


def _split(tokens: Tokens, supervised: list[bool]) -> _Reply:
    start = supervised.index(True)
    return _Reply(tokens[:start], tokens[start:], supervised[start:])
