"""Rewrites PaddleNLP's `chat_template.json` as one Hugging Face template."""

from typing import Any

from llm.errors import InputError

_FRAME = """\
{%- set is_training = false -%}
{%- set turns = messages -%}
{%- if messages[0].role == 'system' -%}
{%- set system = messages[0].content -%}
{%- set turns = messages[1:] -%}
{%- endif -%}
{%- set length = (turns | length + 1) // 2 %}
@system@
{%- for pair in turns | batch(2) -%}
{%- if pair[0].role != 'user' or (pair[1:] and pair[1].role != 'assistant') -%}
{{- raise_exception('Turns must alternate between user and assistant') -}}
{%- endif -%}
{%- set index, is_first, is_last = loop.index0, loop.first, loop.last -%}
{%- set user, query = pair[0].content, pair[0].content -%}
{%- if pair[1:] -%}
{%- set bot = pair[1].content %}
@user@{% if true %}
@bot@{% endif -%}
{%- else %}
@query@
{%- endif -%}
{%- endfor -%}
"""


def from_paddle(fields: dict[str, Any]) -> str:
    sides = fields.get("conversation")
    if not isinstance(sides, list) or len(sides) != 2:
        raise InputError("`conversation` must be two templates: the user's side, then the reply's.")
    pieces = {
        "system": fields.get("system") or "",
        "user": sides[0],
        "bot": sides[1],
        "query": fields.get("query") or sides[0],
    }
    if not all(isinstance(piece, str) for piece in pieces.values()):
        raise InputError("`system`, `query` and both sides of `conversation` must be text.")
    # The empty expression shields a piece's trailing whitespace from the tag after it.
    parts = _FRAME.split("@")
    parts[1::2] = [pieces[name] + "{{ '' }}" for name in parts[1::2]]
    return "".join(parts)
