"""What is learned is the whole reply, as the model writes it, and it ends where the model stops."""

import json

import pytest

from llm.arguments import DataArgument
from llm.data import load_splits
from llm.data.chat.templates import stop_tokens
from llm.data.formats.rows import RowError
from llm.data.schemas.row_schema import RowSchema
from llm.errors import InputError
from tests.support import tiny
from tests.support.rows import chat, replies, spans
from tests.support.templates import template_tokenizer

ASK = {"role": "user", "content": "Rain today?"}
FUNCTION = {"name": "wx", "arguments": {"city": "Oslo"}}
CALL = {"type": "function", "function": FUNCTION}
# Each name occurs by chance in the text of the calls before it.
SHORT_CALLS = [{"function": {"name": name, "arguments": {}}} for name in "fun"]
THOUGHT = "<think>\nClouds are low.\n</think>\n\n"
END = "<\uff5cend\u2581of\u2581sentence\uff5c>"


def answer(content="Take a coat.", **keys):
    return {"messages": [ASK, {"role": "assistant", "content": content, **keys}]}


def load(rows, tokenizer, **options):
    return load_splits(DataArgument(**options), tokenizer, data=rows)["train"]


def learned(row, name, eos="<eos>", **options):
    """The inference prompt of the row's only reply, and what is learned after it."""
    tokenizer = template_tokenizer(name, eos)
    ((before, text),) = spans(load([row], tokenizer, **options)[0], tokenizer)
    return tokenizer.decode(before), text


@pytest.mark.parametrize(
    "row", [answer(THOUGHT + "Take a coat."), answer(reasoning="Clouds are low.")]
)
@pytest.mark.parametrize(
    ("name", "prompt_end", "text"),
    [
        ("deepseekv3_v2", "Assistant\uff5c>", THOUGHT + "Take a coat." + END),
        ("deepseek_r1_distill", "<think>\n", "Clouds are low.\n</think>\n\nTake a coat." + END),
        ("deepseekv3_v5", "<think>", "Clouds are low.\n</think>\n\nTake a coat." + END),
        ("qwen2_5", "assistant\n", THOUGHT + "Take a coat.<|im_end|>"),
        ("mistral_medium_3_5", "[/INST]", "[THINK]Clouds are low.[/THINK]Take a coat.<eos>"),
        (
            "gemma4_v6",
            "model\n",
            "<|channel>thought\nClouds are low.\n<channel|>Take a coat.<turn|>",
        ),
    ],
)
def test_reasoning_is_learned_in_the_models_own_form(row, name, prompt_end, text):
    prompt, reply = learned(row, name)
    assert prompt.endswith(prompt_end) and reply == text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("glm4_7", "</think>Take a coat.<|user|>"),
        ("nemotron_3_ultra", "</think>Take a coat.<|im_end|>"),
        ("deepseek_r1_distill", "\n</think>\n\nTake a coat." + END),
    ],
)
def test_a_plain_answer_closes_the_reasoning_that_the_prompt_opened(name, text):
    prompt, reply = learned(answer(), name)
    assert prompt.rstrip().endswith("<think>") and reply == text


def test_reasoning_turns_on_a_switch_that_is_off_by_default():
    tokenizer, thinking = template_tokenizer("qwen3_5_nothink"), answer(reasoning="Low sky.")
    examples = load([thinking, answer()], tokenizer)
    assert replies(examples, tokenizer) == [
        "Low sky.\n</think>\n\nTake a coat.<|im_end|>",
        "Take a coat.<|im_end|>",
    ]
    assert "enable_thinking on" in examples.fallbacks[0]
    with pytest.raises(InputError, match=r"leaves out its reasoning. Set enable_thinking"):
        load([thinking | {"chat_template_kwargs": {"enable_thinking": False}}], tokenizer)


def test_deepseeks_switch_follows_enable_thinking_and_is_saved_as_the_default():
    tokenizer = template_tokenizer("deepseekv3_v5")
    tokenizer = load([answer()], tokenizer, enable_thinking=True).tokenizer
    asked = tokenizer.apply_chat_template([ASK], add_generation_prompt=True, tokenize=False)
    assert asked.endswith("<think>")


@pytest.mark.parametrize(
    "arguments", [{"city": "Oslo"}, '{"city": "Oslo"}'], ids=["object", "text"]
)
@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("deepseekv3_v3", END),
        ("deepseekv3_v5", END),
        ("glm4_7", "</tool_call><|observation|>"),
        ("nemotron_3_nano", "</tool_call>\n<|im_end|>"),
        ("gemma4_v10", "<tool_call|><|tool_response>"),
        ("gptoss", "<|call|>"),
    ],
)
def test_a_tool_call_is_learned_and_ends_in_a_stop_token(name, end, arguments):
    row = answer(None, tool_calls=[{"function": FUNCTION | {"arguments": arguments}}])
    tokenizer = template_tokenizer(name)
    (text,) = replies(load([row], tokenizer), tokenizer)
    assert "Oslo" in text and text.endswith(end) and "\\" not in text
    assert tokenizer.encode(text)[-1] in stop_tokens(tokenizer)


@pytest.mark.parametrize(
    ("name", "eos", "stops"),
    [
        ("inkling", "<|content_model_end_sampling|>", ["<|content_model_end_sampling|>"]),
        ("glm5", "<eos>", ["<|user|>", "<eos>", "<|observation|>"]),
        ("gptoss", "<|return|>", ["<|return|>", "<|call|>"]),
        ("cohere2", "<|END_OF_TURN_TOKEN|>", ["<|END_OF_TURN_TOKEN|>"]),
        ("phi4_mini", "<eos>", ["<|end|>", "<eos>"]),
    ],
)
def test_the_stop_tokens_are_those_that_end_a_whole_reply(name, eos, stops):
    tokenizer = template_tokenizer(name, eos)
    assert tokenizer.convert_ids_to_tokens(stop_tokens(tokenizer)) == stops


def test_glms_turns_stay_one_example():
    tokenizer = template_tokenizer("glm4moe")
    (example,) = load([chat("q1", "one", "q2", "two")], tokenizer)
    assert [text[-11:] for text in replies([example], tokenizer)] == ["one<|user|>", "two<|user|>"]


@pytest.mark.parametrize(
    ("name", "row", "part"),
    [
        ("llama3_1", answer("a", tool_calls=[CALL]), "the text beside its tool call"),
        ("gptoss", answer("", tool_calls=[CALL, CALL]), "tool call 2 of 2 in one turn"),
        ("deepseekv3_v3", answer("", tool_calls=SHORT_CALLS), "tool call 3 of 3 in one turn"),
        ("deepseekv3_v3", answer("I look.", tool_calls=[CALL]), "its tool call"),
    ],
)
def test_a_part_that_the_template_cannot_write_is_a_bad_row(name, row, part):
    tokenizer = template_tokenizer(name)
    tokenizer.name_or_path = "some/model"
    with pytest.raises(
        InputError, match=f"row 1: the chat template of some/model leaves out {part}"
    ):
        load([row], tokenizer)
    assert load([row, answer()], tokenizer, skip_bad_rows=True).account.dropped == {"bad": 1}


def test_a_reply_cannot_hold_a_token_at_which_the_model_stops():
    with pytest.raises(InputError, match="holds a token at which the model stops"):
        load([answer("Write <|tool_response> next.")], template_tokenizer("gemma4_v10"))


def test_escaped_arguments_count_as_written():
    function = FUNCTION | {"arguments": {"code": 'print("é\\n")\n\tdone', "n": [1.5, None, True]}}
    for name in ("qwen2_5", "lfm2_2_5"):
        assert "done" in learned(answer("", tool_calls=[function]), name)[1]


ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief."}],
    "tools": [{"name": "wx", "input_schema": {"type": "object"}}],
    "messages": [
        ASK,
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Look it up.", "signature": "x"},
                {"type": "tool_use", "name": "wx", "input": {"city": "Oslo"}},
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "content": [{"type": "text", "text": "wet"}]}],
        },
        {"role": "assistant", "content": [{"type": "text", "text": "Yes."}]},
    ],
}
SHAREGPT = {
    "system": "Be brief.",
    "tools": json.dumps([{"name": "wx", "parameters": {"type": "object"}}]),
    "conversations": [
        {"from": "human", "value": "Rain today?"},
        {
            "from": "function_call",
            "value": f"<think>\nLook it up.\n</think>\n\n{json.dumps(FUNCTION)}",
        },
        {"from": "observation", "value": "wet"},
        {"from": "gpt", "value": "Yes."},
    ],
}
LLAMAFACTORY_V1 = {
    "tools": [{"type": "function", "function": {"name": "wx", "parameters": {"type": "object"}}}],
    "messages": [
        {"role": "system", "content": [{"type": "text", "value": "Be brief."}]},
        {"role": "user", "content": [{"type": "text", "value": "Rain today?"}]},
        {
            "role": "assistant",
            "content": [
                {"type": "reasoning", "value": "Look it up."},
                {"type": "tool_call", "value": json.dumps(FUNCTION)},
            ],
            "loss_weight": 1.0,
        },
        {"role": "tool", "content": [{"type": "text", "value": "wet"}]},
        {"role": "assistant", "content": [{"type": "text", "value": "Yes."}]},
    ],
}
GEMINI = {
    "systemInstruction": {"parts": [{"text": "Be brief."}]},
    "tools": [{"functionDeclarations": [{"name": "wx", "parameters": {"type": "object"}}]}],
    "contents": [
        {"role": "user", "parts": [{"text": "Rain today?"}]},
        {
            "role": "model",
            "parts": [
                {"text": "Look it up.", "thought": True},
                {"functionCall": {"name": "wx", "args": {"city": "Oslo"}}},
            ],
        },
        {"role": "user", "parts": [{"functionResponse": {"response": "wet"}}]},
        {"role": "model", "parts": [{"text": "Yes."}]},
    ],
}


@pytest.mark.parametrize("row", [ANTHROPIC, SHAREGPT, LLAMAFACTORY_V1, GEMINI], ids=range(4))
def test_each_spelling_of_an_agents_turns_gives_the_templates_own_tokens(row):
    tokenizer = template_tokenizer("qwen3")
    messages = [
        {"role": "system", "content": "Be brief."},
        ASK,
        {
            "role": "assistant",
            "content": "",
            "reasoning_content": "Look it up.",
            "tool_calls": [CALL],
        },
        {"role": "tool", "content": "wet"},
        {"role": "assistant", "content": "Yes."},
    ]
    expected = tokenizer.apply_chat_template(messages, tools=LLAMAFACTORY_V1["tools"])["input_ids"]
    (example,) = examples = load([row], tokenizer)
    assert example["input_ids"] == expected and len(replies(examples, tokenizer)) == 2


@pytest.mark.parametrize(
    "flag",
    [{"train": False}, {"loss": False}, {"weight": 0}, {"loss_weight": 0.0}, {"masked": True}],
    ids=str,
)
def test_a_turn_that_is_flagged_is_not_learned(flag):
    tokenizer, row = tiny.tokenizer(), chat("q1", "one", "q2", "two")
    row["messages"][1] |= flag
    assert replies(load([row], tokenizer), tokenizer) == ["two<|im_end|>"]


@pytest.mark.parametrize("flag", [{"weight": 0.5}, {"loss_scale": 2}, {"train": "some"}], ids=str)
def test_a_weight_between_0_and_1_is_refused(flag):
    with pytest.raises(RowError, match=f"`{next(iter(flag))}` must be 0 or 1"):
        RowSchema().read(answer(**flag))


def test_paddlenlps_label_chooses_the_turns():
    tokenizer, row = tiny.tokenizer(), {"src": ["a", "c"], "tgt": ["b", "d"], "label": [0, 1]}
    assert replies(load([row], tokenizer), tokenizer) == ["d<|im_end|>"]
    assert replies(load([row], tokenizer, chat_template="none"), tokenizer) == ["d<|endoftext|>"]


HISTORY = [{"from": role, "value": "x"} for role in ("human", "gpt", "human")]
SIDES = {"chosen": {"from": "gpt", "value": "4"}, "rejected": {"from": "gpt", "value": "5"}}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "2+2?", "completion": "5", "label": False}, "Set stage to kto"),
        (chat("2+2?", "5") | {"kto_tag": "False"}, "Set stage to kto"),
        ({"conversations": HISTORY, **SIDES}, "Set stage to dpo"),
        ({"prompt": "2+2?", "chosen": "4", "rejected": "5"}, "Set stage to dpo"),
        (chat("2+2?", "4") | {"rejected_response": "5"}, "Set stage to dpo"),
        ({"text": "awful", "label": 0}, '--columns \'{"prompt": "text", "response": "label"}\''),
    ],
)
def test_preference_and_classification_rows_are_not_learned_as_replies(row, message):
    with pytest.raises(InputError, match=message):
        load([row], tiny.tokenizer())


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"prompt": "2+2?", "completion": "4", "label": True}, None),
        ({"prompt": "2+2?", "completion": "4", "label": 0}, {"label": None}),
        ({"text": "2+2?", "label": 0, "name": "4"}, {"prompt": "text", "response": "name"}),
        ({"text": "2+2?", "label": 4}, {"prompt": "text", "response": "label"}),
        ({"prompt": "2+2?", "chosen": "4", "rejected": "5"}, {"response": "chosen"}),
        ({"conversations": HISTORY, **SIDES}, {"response": "chosen"}),
        ({"prompt": "2+2?", "chosen": chat("2+2?", "4")["messages"]}, {"response": "chosen"}),
    ],
)
def test_the_good_reply_of_such_a_row_can_be_chosen(row, columns):
    tokenizer = tiny.tokenizer()
    assert replies(load([row], tokenizer, columns=columns), tokenizer) == ["4<|im_end|>"]
