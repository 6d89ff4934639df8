"""The rows that `generate` writes: one for each reply, with the row of data that it answers."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from llm.inference.requests import Reply
from llm.outputs.row_files import Row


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


def as_table(rows: Sequence[Row]) -> list[Row]:
    """For a spreadsheet: the data's own columns come first, and each label gets a column."""
    inputs = [
        row["input"] if isinstance(row["input"], dict) else {"input": row["input"]} for row in rows
    ]
    results = [
        {key: value for key, value in row.items() if key not in ("input", "label_probabilities")}
        | {f"p({label})": value for label, value in row.get("label_probabilities", {}).items()}
        for row in rows
    ]
    ours = {key for result in results for key in result}
    theirs = dict.fromkeys(key for record in inputs for key in record)
    taken = ours | theirs.keys()
    names = {key: _unused_name(key, taken) if key in ours else key for key in theirs}
    return [
        {name: record.get(key) for key, name in names.items()} | result
        for record, result in zip(inputs, results, strict=True)
    ]


def _unused_name(name: str, taken: Collection[str]) -> str:
    """The data's own `output` column becomes `input_output`."""
    while name in taken:
        name = f"input_{name}"
    return name
