"""The `.meta` file beside a `.bin` and `.idx`, which says what their token ids stand for."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from llm.stored import read_versioned

META_SUFFIX = ".meta"
FORMAT, VERSION = "sculler-corpus", 1


class Provenance(NamedTuple):
    # The CRC-32 of the `.bin`, since another tool may write that anew and leave this file.
    checksum: int
    tokenizer: str
    # The names of the files that it was made from.
    sources: list[str]
    # Each id that the corpus has, and its token.
    ids: list[int]
    tokens: list[str]

    def difference(self, tokenizer: Any) -> str | None:
        """A token that this tokenizer reads otherwise. It may have any others besides."""
        vocabulary = tokenizer.get_vocab()
        for number, token in zip(self.ids, self.tokens, strict=True):
            if vocabulary.get(token) != number:
                here = next((repr(t) for t, n in vocabulary.items() if n == number), "missing")
                return f"its token {number} is {token!r:.40}, and this tokenizer's is {here:.40}"
        return None


def write_provenance(
    prefix: Path, checksum: int, tokenizer: Any, files: Iterable[Path], ids: list[int]
) -> None:
    name, sources = Path(getattr(tokenizer, "name_or_path", "")).name, {file.name for file in files}
    made = Provenance(checksum, name, sorted(sources), ids, tokenizer.convert_ids_to_tokens(ids))
    content = {"format": FORMAT, "version": VERSION, **made._asdict()}
    Path(f"{prefix}{META_SUFFIX}").write_text(json.dumps(content), "utf-8")


def read_provenance(prefix: Path) -> Provenance | None:
    """None for another tool's corpus."""
    content = read_versioned(Path(f"{prefix}{META_SUFFIX}"), FORMAT, VERSION)
    return Provenance(*(content[name] for name in Provenance._fields)) if content else None
