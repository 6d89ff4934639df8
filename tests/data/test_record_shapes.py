"""Each record shape gives the conversation that it stands for."""

import json

import pytest

from llm.arguments import DataArgument, ModelArgument
from llm.data.formats.rows import RowError
from llm.data.schemas.row_schema import RowSchema
from llm.errors import InputError
from llm.modeling import load_tokenizer
from tests.conftest import SMOLLM, shared_file
from tests.support.rows import chat, load_path

FUNCTION = {"name": "weather", "parameters": {"type": "object"}}
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
AS_TEXT = CALL | {"arguments": json.dumps(CALL["arguments"])}


def sharegpt(*turns):
    return {"conversations": [{"from": role, "value": text} for role, text in turns]}


def openai(*turns):
    return {
        "messages": [{"role": role, "content": text, **dict(rest)} for role, text, *rest in turns]
    }


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"src": ["a", "c"], "tgt": ["b", "d"], "context": {"system": "s"}},
            chat(*"abcd", system="s"),
        ),
        ({"instruction": "a", "input": "", "output": "b", "text": "a b"}, chat(*"ab")),
        ({"instruction": "", "input": "a", "output": "b", "history": []}, chat(*"ab")),
        (
            {
                "instruction": "c",
                "input": "i",
                "output": "d",
                "system": "s",
                "history": [["a", "b"]],
            },
            chat("a", "b", "c\ni", "d", system="s"),
        ),
        (
            {"instruction": "a", "context": "p", "response": "b", "category": "x"},
            chat("a\n\np", "b"),
        ),
        (sharegpt(("system", "s"), ("human", "a"), ("gpt", "b")), chat(*"ab", system="s")),
        ({"prompt": "a", "completion": "b"}, chat(*"ab")),
        ({"question": "a", "answer": "b", "messages": None}, chat(*"ab")),
        ({"prompt": "ignored", "messages": json.dumps(chat(*"ab")["messages"])}, chat(*"ab")),
        (
            openai(("user", [{"type": "text", "text": t} for t in "xy"]), ("assistant", "b")),
            chat("xy", "b"),
        ),
    ],
)
def test_shapes(row, expected):
    assert RowSchema().read(row).messages == expected["messages"]


def test_only_the_completion_of_a_conversational_prompt_is_learned():
    messages = chat(*"abcd")["messages"]
    read = RowSchema().read({"prompt": messages[:3], "completion": messages[3:]}).messages
    assert [m.get("weight") for m in read if m["role"] == "assistant"] == [0, None]


@pytest.mark.parametrize(
    "row",
    [
        openai(
            ("user", "q"),
            ("assistant", None, ("tool_calls", [{"function": AS_TEXT}])),
            ("tool", "9"),
            ("assistant", "a"),
        )
        | {"tools": [{"type": "function", "function": FUNCTION}]},
        openai(
            ("user", "q"),
            ("assistant", None, ("function_call", AS_TEXT)),
            ("function", 9),
            ("assistant", "a"),
        )
        | {"functions": [FUNCTION]},
        sharegpt(
            ("human", "q"),
            ("tool_call", {"name": "weather", "args": CALL["arguments"]}),
            ("tool", "9"),
            ("gpt", "a"),
        )
        | {"tools": [FUNCTION]},
        sharegpt(
            ("human", "q"), ("function_call", json.dumps(CALL)), ("observation", "9"), ("gpt", "a")
        )
        | {"tools": json.dumps([FUNCTION])},
    ],
)
def test_tool_calls_reach_the_template_in_one_form(row):
    read = RowSchema().read(row)
    assert read.variables == {"tools": [{"type": "function", "function": FUNCTION}]}
    calls = ("tool_calls", [{"type": "function", "function": CALL}])
    expected = openai(("user", "q"), ("assistant", "", calls), ("tool", "9"), ("assistant", "a"))
    assert read.messages == expected["messages"]


def test_a_column_map():
    def read(row, **columns):
        return RowSchema(DataArgument(columns=columns).columns).read(row)

    row = {"Frage ": "a", "best answer": "b", "question": "other", "answer": "worse"}
    assert read(row, src="frage", tgt="Best Answer").messages == chat(*"ab")["messages"]
    assert read(row, response="best answer").messages == chat("other", "b")["messages"]
    assert read(row, text="answer").text == "worse"
    with pytest.raises(RowError, match="`best`, which `columns` names"):
        read(row, response="best")
    with pytest.raises(InputError, match="'frage' is not a part of a row"):
        read(row, frage="prompt")


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "rows"),
    [("dolly", 3000), ("oasst_zh/oaast_sft_zh.json", 689), ("gsm8k", 2000)],
)
@pytest.mark.thorough
def test_public_data_loads_as_it_is(name, rows):
    tokenizer = load_tokenizer(ModelArgument(model_name_or_path=SMOLLM))
    summary = load_path(shared_file(f"data/{name}"), tokenizer).summary()
    assert summary["rows_read"] == rows
    assert summary["rows_dropped"] == ({"too long": 1} if "oasst" in name else {})
