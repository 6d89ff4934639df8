"""Parsing and constraining replies, against what every chat template in TRL writes."""

import functools
import itertools
import random

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher, hf

from llm.data.chat.encoder import EncodedRow
from llm.data.chat.prompts import PromptBuilder
from llm.data.chat.templates import stop_tokens
from llm.data.schemas.conversation import Conversation
from llm.serving.replies.call_grammar import CallGrammar
from llm.serving.replies.reply_format import reply_format
from llm.serving.replies.reply_parser import ReplyParser, ReplyParts
from llm.serving.replies.tools import Tool, ToolCall
from llm.serving.vocabulary import Vocabulary
from tests.support.templates import TRL_TEMPLATES, template_tokenizer

# One template of each syntax. `--thorough` runs them all.
SYNTAXES = (
    *("qwen3", "qwen3_5_think", "gemma4_v10", "glm4moe", "gptoss", "llama3_1", "lfm2_2_5_v3"),
    *("deepseekv3", "deepseekv4_1_flash", "mistral_large_4", "muse_spark", "inkling"),
)
TEMPLATES = [
    pytest.param(name, marks=() if name in SYNTAXES else pytest.mark.thorough)
    for name in TRL_TEMPLATES
]
SHORT = {"type": "string", "maxLength": 12}
PLACE = {"type": "object", "properties": {"city": SHORT}, "required": ["city"]}
SEARCH = {
    "type": "object",
    "$defs": {"Place": PLACE | {"additionalProperties": False}},
    "properties": {
        "code": SHORT,
        "count": {"type": "integer", "minimum": -5, "maximum": 99},
        "day": {"type": "string", "format": "date"},
        "exact": {"type": "boolean"},
        "limit": {"anyOf": [{"type": "integer", "minimum": 0, "maximum": 9}, {"type": "null"}]},
        "place": {"$ref": "#/$defs/Place"},
        "query": {"type": "string", "maxLength": 40},
        "tags": {"type": "array", "items": {"enum": ["a", "b c"]}},
        "unit": {"enum": ["km", "miles"]},
        "zone": {"enum": ["all", 1]},
    },
    "required": ["count", "query"],
    "additionalProperties": False,
}
TOOLS = [Tool("search", SEARCH, is_strict=True), Tool("search_all", {})]
ARGUMENTS = {"code": "007", "count": -3, "exact": True, "limit": None, "place": {"city": "Köln"}}
ARGUMENTS |= {"query": "  if a < b:\n    f(x, 雨) {1}", "tags": ["a", "b c"], "unit": "km"}
SEARCH_CALL, EMPTY_CALL = ToolCall("search", ARGUMENTS), ToolCall("search_all", {})
REPLIES = [
    ReplyParts(text="It is 1 < 2,\n\nand <b>so</b>."),
    ReplyParts("Let me\nthink.", "Done."),
    ReplyParts(calls=[SEARCH_CALL]),
    ReplyParts("Let me\nthink.", calls=[EMPTY_CALL]),
    ReplyParts(text="I will look.", calls=[SEARCH_CALL]),
    ReplyParts(calls=[SEARCH_CALL, EMPTY_CALL, ToolCall("search", {"count": 1, "query": "true"})]),
]


class Family:
    def __init__(self, name):
        self.tokenizer = template_tokenizer(name)
        self.form, self.builder = reply_format(self.tokenizer), PromptBuilder(self.tokenizer)
        self.tools = TOOLS if self.form.calls else []

    def trained(self, parts):
        """The prompt's text, and the tokens that training teaches for the reply."""
        reply = {"role": "assistant", "content": parts.text}
        reply |= {"reasoning_content": parts.reasoning} if parts.reasoning else {}
        for number, call in enumerate(parts.calls):
            call = {"id": f"call0000{number}", "type": "function", "function": call._asdict()}
            reply.setdefault("tool_calls", []).append(call)
        chat = [{"role": "user", "content": "x"}, reply]
        rows = [Conversation(chat, {"enable_thinking": is_on}) for is_on in (True, False)]
        accepted = (
            each for each in self.builder.encoder.encode(rows) if isinstance(each, EncodedRow)
        )
        if not (encoded := next(accepted, None)):
            return None
        tokens, is_reply = encoded.sequences[-1]
        prompt = self.tokenizer.decode(tokens[: is_reply.index(True)])
        reply = list(itertools.compress(tokens, is_reply))
        # DeepSeek-R1's template ends the reply after its second call, and then writes the third.
        return None if reply[-1] in reply[:-1] else (prompt, reply)

    def parse(self, text, prompt="", size=10**6):
        parser, whole = ReplyParser(self.form, self.tools, prompt), ReplyParts()
        pieces = [parser.feed(text[at : at + size]) for at in range(0, len(text), size)]
        for new in (*pieces, parser.feed("", is_last=True)):
            whole.add(new)
        return whole

    @functools.cached_property
    def vocabulary(self):
        return hf.from_tokenizer(self.tokenizer, eos_token=stop_tokens(self.tokenizer))

    def matcher(self, kind, allows_many=True):
        special = Vocabulary(self.tokenizer).special_tokens
        grammar = getattr(CallGrammar(self.form, special, TOOLS, allows_many), kind)()
        assert LLMatcher.validate_grammar_with_warnings(grammar, self.vocabulary) == (False, [])
        return LLMatcher(self.vocabulary, grammar, log_level=0)


family_of = functools.cache(Family)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_reply_is_read_back_as_the_template_wrote_it(name):
    family, read = family_of(name), 0
    for parts in REPLIES:
        if not (trained := family.trained(parts)):
            continue
        prompt, text = trained[0], family.tokenizer.decode(trained[1][:-1])
        whole, read = family.parse(text, prompt), read + 1
        assert whole == family.parse(text, prompt, 1) == family.parse(text, prompt, 7)
        whole.text = whole.text.strip()
        if family.form.is_harmony and parts.calls and parts.text:  # it writes that as reasoning
            parts = ReplyParts(parts.text, calls=parts.calls)
        assert whole == parts, text
    assert read >= (3 if family.tools else 1)


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_grammar_allows_what_the_model_was_trained_to_write(name):
    if not (family := family_of(name)).tools:
        assert not family.trained(ReplyParts(calls=[SEARCH_CALL]))
        return
    if name.startswith("qwen3_coder_v2"):
        pytest.skip("it writes objects as Python does, and the grammar asks for JSON")
    start = family.matcher("optional")
    for parts in REPLIES:
        if trained := family.trained(parts):
            tokens, matcher = trained[1][:-1], start.deep_copy()
            allowed = matcher.try_consume_tokens(tokens)
            assert not family.tokenizer.decode(tokens[allowed:]).strip()
            assert matcher.is_accepting()
    tokens = family.trained(ReplyParts(calls=[ToolCall("search", {"count": 100})]))[1][:-1]
    assert start.try_consume_tokens(tokens) < len(tokens)


@pytest.mark.parametrize("name", TEMPLATES)
def test_whatever_the_grammar_allows_is_a_valid_call(name):
    if not (family := family_of(name)).tools:
        pytest.skip("the template has no tool calls")
    rng, ends = random.Random(0), stop_tokens(family.tokenizer)
    for allows_many in (False, True):
        start = family.matcher("required", allows_many)
        for _ in range(2):
            matcher, tokens = start.deep_copy(), []
            while not tokens or tokens[-1] not in ends:
                bias = np.frombuffer(matcher.compute_logit_bias(), np.uint8)
                tokens.append(int(rng.choice(bias.nonzero()[0])))
                assert matcher.consume_token(tokens[-1]), family.tokenizer.decode(tokens)
            parts = family.parse(text := family.tokenizer.decode(tokens[:-1]))
            assert parts.calls and not parts.text.strip(), text
            assert allows_many or len(parts.calls) == 1
            for call in parts.calls:
                jsonschema.validate(
                    call.arguments, SEARCH if call.name == "search" else {"const": {}}
                )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", '<tool_call>{"arguments":{"query":"x"},"name":"search"}</tool_call>'),
        ("qwen3", '<tool_call>\n{"name": "search", "arguments": "{\\"query\\": \\"x\\"}"}'),
        ("qwen3_5_think", "<tool_call><function=search><parameter=query>x</parameter></function>"
         "</tool_call>"),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "search", "parameters": '
         '{"query": "x"}}'),
        ("lfm2_2_5_v3", '<|tool_call_start|>[search(query = "x")]<|tool_call_end|>'),
        ("gptoss", "<|channel|>commentary to=functions.search <|constrain|>json<|message|>"
         '{"query":"x"}'),
    ],
)  # fmt: skip
def test_calls_as_real_models_vary_them(name, text):
    assert family_of(name).parse(text, size=3) == ReplyParts(calls=[("search", {"query": "x"})])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", "Write it between <tool_call> and </tool_call>, like so. "),
        ("qwen3", 'Well.\n<tool_call>\n{"name": "search", "arguments": {"query": "cut o'),
        ("qwen3", '<tool_call>\n{"name": "search", "arguments": {"count": NaN}}\n</tool_call>'),
        ("qwen3_5_think", "<tool_call>\n<function=search>\n<parameter=count>\n1\n</parameter>\n"),
        ("llama3_1", '{"name": "Ada", "born": 1815}'),
        ("qwen3", "  <thin"),
    ],
)
def test_what_is_not_a_whole_call_stays_text(name, text):
    assert family_of(name).parse(text, size=2) == ReplyParts(text=text)
