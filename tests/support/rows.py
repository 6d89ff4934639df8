"""Builds rows, loads them, and reads their examples back as text."""

from llm.arguments import DataArgument
from llm.data.splits import read_splits


def load_path(path, tokenizer, **options):
    """As a command does it, which puts the chosen template on `tokenizer`."""
    return read_splits(DataArgument(dataset_name_or_path=path, **options), tokenizer, None)["train"]


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


def spans(row, tokenizer):
    """Each supervised span's text, with the tokens that come before it."""
    tokens, on = row["input_ids"], [False, *(label != -100 for label in row["labels"]), False]
    edges = [i for i in range(len(tokens) + 1) if on[i] != on[i + 1]]
    pairs = zip(edges[::2], edges[1::2], strict=True)
    return [(tokens[:start], tokenizer.decode(tokens[start:end])) for start, end in pairs]


def replies(examples, tokenizer):
    return [text for row in examples for _, text in spans(row, tokenizer)]


def prompt(messages, tokenizer):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
