"""Writes the llguidance grammar that enforces `tool_choice` and the tools' schemas.

Calls keep the syntax that the model was trained on, so the grammar only rules out mistakes.
"""

import dataclasses
import itertools
import json
import re
from collections.abc import Callable, Hashable, Mapping, Sequence

from llm.errors import InputError
from llm.inference.json_schema import json_rule
from llm.serving.replies.reply_format import HARMONY_CALL, CallEnding, PairSyntax, ReplyFormat
from llm.serving.replies.tools import (
    ANNOTATIONS,
    Schema,
    Tool,
    is_anything,
    is_plain_string,
    named_types,
)

_ANY = "/(?s:.*)/"
_QUOTES = ("'", '"')
_OBJECT_RULES = {"type", "properties", "required", "additionalProperties"}
# Deeper values are written as JSON, which also ends the recursion of a schema that contains itself.
_MAX_NATIVE_DEPTH = 3


class CallGrammar:
    """Each method that returns a `str` gives an expression in llguidance's Lark dialect."""

    def __init__(
        self,
        form: ReplyFormat,
        special_tokens: Mapping[str, int],
        tools: Sequence[Tool],
        allows_many: bool,
    ) -> None:
        assert form.calls
        self._form, self._syntax, self._special = form, form.calls, special_tokens
        self._tools, self._allows_many = tools, allows_many
        spellings = sorted(special_tokens, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")
        self._rules: list[str] = []
        self._values: dict[Hashable, tuple[str, str]] = {}
        for number, tool in enumerate(tools):
            self._rules.append(f"arguments_{number}: {self._arguments(tool)}")

    def required(self, or_json: Schema | None = None) -> str:
        """The whole grammar of a reply that is only calls, or else JSON that fits `or_json`."""
        reply = self._calls(self._syntax.opening)
        if or_json is not None:
            opening = self._literal("".join(self._form.text_openings[:1]))
            reply += f" | {opening} {self._rule(json_rule(or_json))}"
        # A template puts a line break or two before a tag.
        return self._grammar(rf"/\n{{0,2}}/ ({reply})" if self._syntax.tag else reply)

    def optional(self) -> str:
        """The whole grammar of a reply that may reason and answer freely, and may call tools."""
        form, opening, tag = self._form, self._syntax.opening, self._syntax.tag
        if form.next_message:
            rest = f"{self._until(form.next_message)} start"
            anything = f"{self._text_without(form.next_message)} {self._literal(form.text_closing)}"
            choices = [f"{self._literal(form.reasoning.opening)} {rest}", self._calls(opening)]
            choices += [f"{self._literal(o)} ({anything} | {rest})" for o in form.text_openings]
            return self._grammar(" | ".join(choices))
        if not tag:
            return self._grammar(rf"{self._calls(opening)} | /\s*[^{{\s](?s:.*)/")
        text = self._text_without(tag)
        markers = [self._literal(each) for each in self._splitter.findall("".join(form.reasoning))]
        reasoning = f"({text} ({' | '.join(markers)}))*" if markers else ""
        calls = f"{self._until(tag)} ({self._calls(opening.removeprefix(tag))}) {text}"
        return self._grammar(f"{reasoning} ({text} | {calls})")

    def _grammar(self, start: str) -> str:
        rules = [f"start: {start}", *self._rules]
        if self._allows_many and (gap := self._syntax.ending.next_call) is not None:
            rules.append(f"next_call: {self._calls(gap)}")
            if self._syntax.pairs and (gap := self._syntax.pairs.no_arguments.next_call):
                rules.append(f"next_after_empty: {self._calls(gap)}")
        return "\n".join(rules)

    def _calls(self, before: str) -> str:
        """A call to any tool. The text up to its arguments is one literal, because llguidance's
        lexer does not backtrack."""
        syntax, choices = self._syntax, []
        for number, tool in enumerate(self._tools):
            twice = "" if syntax.between_names is None else syntax.between_names + tool.name
            heads = [before + tool.name + twice + ("" if syntax.pairs else syntax.before_arguments)]
            if self._form.is_harmony:
                heads.append(f"{HARMONY_CALL}functions.{tool.name} <|constrain|>json<|message|>")
            choices += [f"{self._literal(head)} arguments_{number}" for head in heads]
        return " | ".join(choices)

    def _arguments(self, tool: Tool) -> str:
        syntax, pairs = self._syntax, self._syntax.pairs
        ending = self._ending(syntax.ending, "next_call")
        if pairs is None:
            is_open = tool.parameters and "properties" not in tool.parameters
            defaults = {"type": "object"} | ({} if is_open else {"additionalProperties": False})
            return f"{self._json(tool, defaults | tool.parameters)} {ending}"
        others = tool.resolved(tool.parameters).keys() - ANNOTATIONS - _OBJECT_RULES
        if others and tool.is_strict:
            raise InputError(
                f"The tool {tool.name} has {min(others):.40} at the top of its schema, which "
                "cannot be enforced in this model's syntax. Remove it, or set strict to false."
            )

        def pair(before: str, key: str, schema: Schema) -> str:
            values = (self._value(tool, each, pairs, 1) for each in tool.alternatives(schema))
            return " | ".join(
                f"{self._literal(before + key + opening)} {rest}" for opening, rest in values
            )

        filled = self._members(tool, tool.parameters, syntax.before_arguments, pair)
        choices = [f"({filled}) {ending}"] if filled else []
        if not tool.required(tool.parameters):
            choices.append(self._ending(pairs.no_arguments, "next_after_empty"))
        return " | ".join(choices)

    def _ending(self, ending: CallEnding, next_rule: str) -> str:
        last = self._literal(ending.last)
        return f"({last} | {next_rule})" if self._allows_many and ending.next_call else last

    def _members(
        self, tool: Tool, schema: Schema, opening: str, pair: Callable[[str, str, Schema], str]
    ) -> str:
        """One or more of an object's keys with their values, in the order that the model knows."""
        pairs = self._syntax.pairs
        assert pairs
        properties, required = tool.properties(schema), tool.required(schema)
        keys = sorted(properties, key=str.lower) if pairs.sorts_keys else list(properties)
        choices, rest = list[str](), ""
        for key in reversed(keys):
            first = f"({pair(opening, key, properties[key])}) {rest}"
            choices = [first] if key in required else [first, *choices]
            later = f"({pair(pairs.next_key, key, properties[key])})"
            rest = self._rule(f"{later}{'' if key in required else '?'} {rest}")
        return " | ".join(choices)

    def _value(self, tool: Tool, schema: Schema, pairs: PairSyntax, depth: int) -> tuple[str, str]:
        """The text between a key and a value of one type, and the rule for what follows."""
        key = (tool.name, json.dumps(schema), pairs, depth)
        if key not in self._values:  # or nested definitions would multiply
            marks_strings = pairs.before_string != pairs.before_other
            if is_plain_string(schema) or (is_anything(schema) and not marks_strings):
                self._values[key] = pairs.before_string, self._rule(self._string(schema, pairs))
            else:
                value = f"({self._other(tool, schema, pairs, depth)})"
                rule = self._rule(f"{value} {self._literal(pairs.after_other)}")
                self._values[key] = pairs.before_other, rule
        return self._values[key]

    def _other(self, tool: Tool, schema: Schema, pairs: PairSyntax, depth: int) -> str:
        """Any value but a plain string. Many templates spell the constants as Python does."""
        kinds = named_types(schema)
        if schema.keys() - ANNOTATIONS == {"type"} and kinds in ({"boolean"}, {"null"}):
            return '"null" | "None"' if kinds == {"null"} else '"true" | "false" | "True" | "False"'
        may_be_native = pairs.has_literals and depth < _MAX_NATIVE_DEPTH
        native = self._container(tool, schema, pairs, depth) if may_be_native else None
        return native or self._json(tool, schema)

    def _container(self, tool: Tool, schema: Schema, pairs: PairSyntax, depth: int) -> str | None:
        """A plain list with the template's own quotation marks, or such an object of Gemma's."""
        is_python = pairs.after_string in _QUOTES
        styles = [pairs]
        if is_python:
            styles = [
                dataclasses.replace(pairs, before_string=pairs.before_other + q, after_string=q)
                for q in _QUOTES
            ]

        def value(before: str, schema: Schema) -> str:
            choices = itertools.product(tool.alternatives(schema), styles)
            return " | ".join(
                f"{self._literal(before + opening.removeprefix(pairs.before_other))} {rest}"
                for opening, rest in (self._value(tool, *each, depth + 1) for each in choices)
            )

        rules = schema.keys() - ANNOTATIONS
        if schema.get("type") == "array" and rules == {"type", "items"}:
            item = self._rule(value("", tool.resolved(schema["items"])))
            return f'"[" ({item} ("," " "? {item})*)? "]"'
        is_object = schema.get("type") == "object" and rules <= _OBJECT_RULES
        if is_object and schema.get("properties") and not is_python:
            members = self._members(
                tool, schema, "", lambda gap, key, each: value(f"{gap}{key}:", each)
            )
            return f'"{{" ({members}){"" if tool.required(schema) else "?"} "}}"'
        return None

    def _string(self, schema: Schema, pairs: PairSyntax) -> str:
        """Its text and what closes it."""
        closing, is_quoted = pairs.after_string, pairs.after_string in _QUOTES
        if values := [schema["const"]] if "const" in schema else schema.get("enum"):
            texts = [each for each in values if isinstance(each, str)]
            if is_quoted:
                texts = [json.dumps(t, ensure_ascii=False)[1:-1] for t in texts]
                texts = [t.replace("'", r"\'") for t in texts] if closing == "'" else texts
            return f"({' | '.join(self._literal(text + closing) for text in texts)})"
        count = f"{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}}"
        if is_quoted:
            return self._terminal(rf"/([^{closing}\\\x00]|\\[{closing}\\nrt]){count}/", closing)
        return self._until(closing, f"/(?s:.{count})/")

    def _json(self, tool: Tool, schema: Schema) -> str:
        return self._rule(json_rule(tool.definitions | schema, is_lenient=not tool.is_strict))

    def _until(self, closing: str, pattern: str = _ANY) -> str:
        """Text that does not contain `closing`, and then `closing`."""
        return self._terminal(_without(closing.strip(), pattern), closing)

    def _text_without(self, tag: str) -> str:
        return self._terminal(_without(tag), "")

    def _terminal(self, pattern: str, closing: str) -> str:
        """The closing text is a part of the terminal, so that the lexer knows where that ends."""
        text, *_ = self._splitter.split(closing)
        name = f"TEXT_{len(self._rules)}"
        self._rules.append(f"{name}: {pattern} {_quoted(text) if text else ''}")
        return f"{name} {self._literal(closing[len(text) :])}"

    def _rule(self, expression: str) -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}: {expression}")
        return name

    def _literal(self, text: str) -> str:
        """In llguidance, text never matches a special token, so those are given by their ids."""
        pieces = filter(None, self._splitter.split(text))
        written = (f"<[{self._special[p]}]>" if p in self._special else _quoted(p) for p in pieces)
        return " ".join(written) or '""'


def _without(tag: str, pattern: str = _ANY) -> str:
    return f"({pattern} & ~({_ANY} {_quoted(tag)} {_ANY}))"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
