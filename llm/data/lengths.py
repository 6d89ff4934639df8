"""How long an example may be, and what it means when many rows are longer."""

from dataclasses import dataclass
from typing import Any, Self

from llm.arguments import DataArgument
from llm.data.account import TOO_LONG, RowAccount, first_places
from llm.display import printable
from llm.errors import InputError

NO_LIMIT = 2**30
_MAX_LEFT_OUT = 0.01


@dataclass(frozen=True)
class LengthLimits:
    # The most tokens in an example, and in a window of plain text.
    example: int
    window: int
    # The fewest tokens that a prompt keeps under `long_rows: truncate`.
    prompt: int
    long_rows: str | None = None

    @classmethod
    def of(cls, args: DataArgument, tokenizer: Any, positions: int | None = None) -> Self:
        """`positions` is the model's context length. Without it, the tokenizer's is used."""
        own = int(min(positions or tokenizer.model_max_length, NO_LIMIT))
        example = args.max_length if args.is_set("max_length") else own
        prompt = args.src_length if args.is_set("src_length") else example // 2
        return cls(example, min(args.max_length, example), prompt, args.long_rows)

    @property
    def cuts(self) -> bool:
        """Whether a question or a reply may be cut."""
        return self.long_rows in ("truncate", "balance")

    def prompt_room(self, reply: int) -> int:
        """A prompt's length under `truncate`: its share, or all that the reply does not need."""
        return max(self.prompt, self.example - reply)

    def check_few_left_out(self, account: RowAccount, label: str) -> None:
        """Stops a run that would leave more than a few rows out, unless the user chose that."""
        left_out = account.dropped.get(TOO_LONG, 0)
        if self.long_rows or left_out <= _MAX_LEFT_OUT * (rows := account.kept + left_out):
            return
        places = first_places(account.places[TOO_LONG], left_out).replace(f"{label}, ", "")
        raise InputError(
            f"{label}: {left_out:,} of {rows:,} rows do not fit in {self.example:,} tokens "
            f"({printable(places)}). Set long_rows to drop to "
            "leave them out, or to truncate to cut them; or raise max_length, with rope_scaling "
            "if that is past the model's own length."
        )
