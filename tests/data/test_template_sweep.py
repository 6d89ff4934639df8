"""Every chat template that TRL ships, with every kind of reply: each is right, or is refused.

The reference is transformers' own rendering, in whichever spelling of a message it accepts.
"""

import functools
import itertools
import json
from collections import Counter
from contextlib import suppress

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from llm.arguments import DataArgument
from llm.data.chat.chat_encoder import ChatEncoder
from llm.data.chat.templates import stop_tokens
from llm.data.formats.rows import RowError
from llm.data.schemas.row_schema import RowSchema
from tests.support.rows import spans
from tests.support.templates import TRL_TEMPLATES, template_tokenizer

# One of each way to write reasoning, calls or the end of a reply. --thorough takes all.
SAMPLE = """
    cohere2 deepseek_r1_distill deepseekv3_v3 deepseekv3_v5 gemma4_v6 gemma4_v10 glm4_7 gptoss
    idefics3 inkling laguna_v3 llama3_1 mistral_medium_3_5 muse_spark nemotron_3_nano olmo3_think
    phi4_mini qwen2_5 qwen3 qwen3_5_nothink
""".split()  # noqa: SIM905
TAGS = {"<think>": "</think>", "<|channel>thought": "<channel|>", "[THINK]": "[/THINK]"}


def user(text):
    return {"role": "user", "content": text}


def reply(text="", reasoning=None, cities=()):
    message = {"role": "assistant", "content": text}
    if reasoning:
        message["reasoning_content"] = reasoning
    if cities:
        functions = [{"name": "weather", "arguments": {"city": city}} for city in cities]
        message["tool_calls"] = [
            {"id": f"abcdefgh{number}", "type": "function", "function": function}
            for number, function in enumerate(functions)
        ]
    return message


RESULT = {"role": "tool", "content": "Drizzle", "tool_call_id": "abcdefgh0", "name": "weather"}
ROWS = {
    "plain": [user("Rain today?"), reply("Take a coat.")],
    "reasoning": [user("Rain today?"), reply("Take a coat.", "Clouds are low.")],
    "call": [user("Rain today?"), reply(cities=["Oslo"])],
    "call with text": [user("Rain today?"), reply("Let me look.", cities=["Oslo"])],
    "call with reasoning": [user("Rain today?"), reply("", "Look it up.", ["Oslo"])],
    "parallel calls": [user("Rain today?"), reply(cities=["Oslo", "Bergen"])],
    "turns": [user("Rain today?"), reply("Take a coat."), user("And boots?"), reply("No need.")],
    "turns with reasoning": [
        *(user("Rain today?"), reply("Take a coat.", "Clouds are low.")),
        *(user("And boots?"), reply("No need.", "It is light.")),
    ],
    "turns with a call": [user("Rain?"), reply(cities=["Oslo"]), RESULT, reply("Take a coat.")],
}


def parts_of(message):
    cities = [call["function"]["arguments"]["city"] for call in message.get("tool_calls", ())]
    return [
        part for part in (message.get("reasoning_content"), message["content"], *cities) if part
    ]


def respelled(message, as_json, no_text, as_parts, inline):
    message = json.loads(json.dumps(message))
    if thought := message.pop("reasoning_content", None):
        if inline:
            message["content"] = f"<think>\n{thought}\n</think>\n\n{message['content']}"
        else:
            message |= {"reasoning_content": thought, "thinking": thought}
    for call in message.get("tool_calls", ()):
        if as_json:
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        message["content"] = message["content"] or no_text
    if as_parts:
        message["content"] = [{"type": "text", "text": message["content"]}]
    return message


def own_texts(tokenizer, messages, ask):
    """What the tokenizer writes for each spelling of the messages, with reasoning on or not."""
    forms = itertools.product((False, True), ("", None), (False, True), (False, True))
    spellings = {json.dumps([respelled(m, *form) for m in messages]): None for form in forms}
    for chat, switch in itertools.product(
        spellings, ({}, {"enable_thinking": True, "thinking": True})
    ):
        # This is what apply_chat_template calls, but a null `content` reaches the template.
        options = {
            "chat_template": tokenizer.chat_template,
            **tokenizer.special_tokens_map,
            **switch,
        }
        with suppress(Exception):
            yield render_jinja_template([json.loads(chat)], add_generation_prompt=ask, **options)[
                0
            ][0]


def can_express(tokenizer, messages):
    """Whether the template writes every message, in some spelling. Reasoning is not asked of it."""
    for end, message in enumerate(messages, 1):
        parts = parts_of(message | {"reasoning_content": None})
        texts = own_texts(tokenizer, messages[:end], ask=message["role"] != "assistant")
        if not any(all(part in text for part in parts) for text in texts):
            return False
    return True


def check_reply(tokenizer, messages, before, learned):
    prompt, message, stops = tokenizer.decode(before), messages[-1], stop_tokens(tokenizer)
    assert prompt in own_texts(tokenizer, messages[:-1], ask=True)
    assert all(learned.count(part) == 1 for part in parts_of(message))
    tokens = tokenizer.encode(learned, add_special_tokens=False)
    assert [token in stops for token in tokens].index(True) == len(tokens) - 1

    # Reasoning lies inside one block, which is closed before the answer.
    answer = parts_of(message | {"reasoning_content": None})[0]
    head = learned[: learned.index(answer)]
    for opening, closing in TAGS.items():
        if opened := prompt.rstrip().endswith(opening) + head.count(opening):
            assert opened == 1 == head.count(closing)
            assert message.get("reasoning_content", "") in head.partition(closing)[0]
        elif "reasoning_content" in message:
            assert not prompt.rstrip().endswith(closing)

    # Where the template's own text has all of the reply after that prompt, it is what is learned.
    own = [
        text[len(prompt) :]
        for text in own_texts(tokenizer, messages, False)
        if text.startswith(prompt)
    ]
    is_open = prompt.rstrip().endswith(tuple(TAGS))
    whole = [text for text in own if all(part in text for part in parts_of(message))]
    if whole and not is_open and "reasoning_content" not in message:
        assert any(text.startswith(tokenizer.decode(tokens[:-1])) for text in whole)


@functools.cache
def outcomes(name):
    """`right`, `refused` or `not expressible` for each kind of row. A wrong one fails."""
    tokenizer = template_tokenizer(name)
    encoder = ChatEncoder(tokenizer, DataArgument(max_length=10**6, chat_template=name))
    results = encoder.encode([RowSchema().read({"messages": row}) for row in ROWS.values()])
    found = {}
    for (kind, messages), encoded in zip(ROWS.items(), results, strict=True):
        if isinstance(encoded, RowError):
            assert "chat template" in str(encoded)
            found[kind] = "refused" if can_express(tokenizer, messages) else "not expressible"
            continue
        examples = [
            {
                "input_ids": ids,
                "labels": [t if on else -100 for t, on in zip(ids, flags, strict=True)],
            }
            for ids, flags in encoded.sequences
        ]
        learned = [span for example in examples for span in spans(example, tokenizer)]
        ends = [end for end, m in enumerate(messages, 1) if m["role"] == "assistant"]
        for end, (before, text) in zip(ends, learned, strict=True):
            check_reply(tokenizer, messages[:end], before, text)
        found[kind] = "right"
    return found


@pytest.mark.parametrize(
    "name",
    [n if n in SAMPLE else pytest.param(n, marks=pytest.mark.thorough) for n in TRL_TEMPLATES],
)
def test_each_kind_of_row_is_right_or_refused(name):
    found = outcomes(name)
    assert [found[kind] for kind in ROWS if "call" not in kind] == ["right"] * 4


@pytest.mark.parametrize(
    "names",
    [SAMPLE, pytest.param(TRL_TEMPLATES, marks=pytest.mark.thorough)],
    ids=["sample", "all"],
)
def test_nine_in_ten_of_the_cases_that_a_template_can_express_are_right(names):
    counts = Counter(outcome for name in names for outcome in outcomes(name).values())
    refused = [(n, kind) for n in names for kind, how in outcomes(n).items() if how == "refused"]
    print(f"{len(names)} templates: {dict(counts)}; refused: {refused}")
    assert counts["right"] >= 0.9 * (counts["right"] + counts["refused"])
