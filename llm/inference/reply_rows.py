"""The rows that `generate` writes: one for each reply, with the row of data that it answers."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from llm.inference.requests import Reply
from llm.outputs.row_files import Row
from llm.outputs.spool import Spool


def reply_rows(record: Any, replies: Sequence[Reply], reference: str | None = None) -> list[Row]:
    """`replies` are one prompt's samples."""
    rows = []
    for sample, reply in enumerate(replies, 1):
        row = {"input": record, "output": reply.text}
        if len(replies) > 1:
            row["sample"] = sample
        if reference is not None:
            row["tgt"] = reference
        if reply.label_probabilities:
            row["probability"] = reply.label_probabilities[reply.text]
            row["label_probabilities"] = reply.label_probabilities
        if reply.logprobs is not None:
            row["logprob"] = math.fsum(token["logprob"] for token in reply.logprobs)
            row["logprobs"] = reply.logprobs
        row["finish_reason"] = reply.finish_reason
        row["prompt_tokens"] = reply.prompt_tokens
        row["prompt_truncated"] = reply.prompt_truncated
        row["output_tokens"] = len(reply.tokens)
        rows.append(row)
    return rows


def as_table(rows: Iterable[Row]) -> Iterator[Row]:
    """For a spreadsheet: the data's own columns come first, and each label gets a column."""
    pairs, theirs, ours = Spool[tuple[Row, Row]](), Row(), set[str]()
    for row in rows:
        record = row["input"] if isinstance(row["input"], dict) else {"input": row["input"]}
        result = {k: value for k, value in row.items() if k not in ("input", "label_probabilities")}
        result |= {f"p({label})": p for label, p in row.get("label_probabilities", {}).items()}
        pairs.append((record, result))
        theirs |= dict.fromkeys(record)
        ours.update(result)
    taken = ours | theirs.keys()
    names = {key: _unused_name(key, taken) if key in ours else key for key in theirs}
    for record, result in pairs:
        yield {name: record.get(key) for key, name in names.items()} | result


def _unused_name(name: str, taken: Collection[str]) -> str:
    """The data's own `output` column becomes `input_output`."""
    while name in taken:
        name = f"input_{name}"
    return name
