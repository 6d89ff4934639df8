"""Chat templates in the part of Jinja that llama.cpp runs."""

from collections.abc import Mapping
from contextlib import suppress

import jinja2
from jinja2 import nodes

# What a template that was made from PaddleNLP's has, and the same in llama.cpp's Jinja.
_REWRITES = {
    "(turns | length + 1) // 2": "((turns | length + 1) / 2) | int",
    "{%- for pair in turns | batch(2) -%}": (
        "{%- for first in range(0, turns | length, 2) -%}{%- set pair = turns[first:first + 2] -%}"
    ),
}
# What its build 9222 lacks.
_OPERATORS: dict[type[nodes.Node], str] = {nodes.FloorDiv: "//", nodes.Pow: "**"}
_MISSING_FILTERS = {
    *("attr", "batch", "center", "count", "d", "e", "escape", "filesizeformat", "forceescape"),
    *("format", "groupby", "max", "min", "pprint", "random", "round", "striptags", "sum"),
    *("truncate", "unique", "urlencode", "urlize", "wordcount", "wordwrap", "xmlattr"),
}


def for_llama_cpp(templates: str | Mapping[str, str] | None) -> dict[str, str]:
    """A tokenizer's template, or its several templates, by name."""
    named = {"default": templates} if isinstance(templates, str) else dict(templates or {})
    for old, new in _REWRITES.items():
        named = {name: text.replace(old, new) for name, text in named.items()}
    return named


def unsupported(templates: str | Mapping[str, str] | None) -> str | None:
    """An operator or a filter of the default template that llama.cpp does not have, if any."""
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    with suppress(jinja2.TemplateSyntaxError):  # transformers has a tag of its own
        tree = environment.parse(for_llama_cpp(templates).get("default", ""))
        for kind, operator in _OPERATORS.items():
            if tree.find(kind):
                return f"operator {operator}"
        if missing := _MISSING_FILTERS & {node.name for node in tree.find_all(nodes.Filter)}:
            return f"filter {min(missing)}"
    return None
