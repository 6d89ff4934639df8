"""Every tool's spelling of a pair or a rating gives the same tokens. Bad rows are named."""

import json

import pandas as pd
import pytest

from llm.arguments import DataArgument
from llm.data import load_splits
from llm.errors import InputError
from tests.support import tiny
from tests.support.preference import pairs, ratings, text


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def load(rows, stage="dpo", split="train", **keys):
    return load_splits(DataArgument(**keys), tiny.tokenizer(), data=rows, stage=stage)[split]


def texts(example):
    """Each sequence's prompt and supervised reply."""
    decode = tiny.tokenizer().decode
    return [
        (decode(each.tokens[: each.supervised.argmax()]), decode(each.tokens[each.supervised]))
        for each in example.split()
    ]


HISTORY = [user("Hi"), assistant("Hello"), user("Sky?")]
PROMPT = tiny.tokenizer().apply_chat_template(HISTORY, tokenize=False, add_generation_prompt=True)
GOOD, BAD = assistant("Blue."), assistant("Red.")
SHAREGPT = [
    {"from": "human" if m["role"] == "user" else "gpt", "value": m["content"]} for m in HISTORY
]
PAIRS = {
    "trl": {"prompt": HISTORY, "chosen": [GOOD], "rejected": [BAD]},
    "trl without a prompt": {"chosen": [*HISTORY, GOOD], "rejected": [*HISTORY, BAD]},
    "ultrafeedback": {
        "prompt": "Hi",
        "chosen": [*HISTORY, GOOD],
        "rejected": [*HISTORY, BAD],
        "messages": [*HISTORY, GOOD],
    },
    "alpaca": {
        "instruction": "Sky?",
        "history": [["Hi", "Hello"]],
        "chosen": "Blue.",
        "rejected": "Red.",
    },
    "sharegpt": {
        "conversations": SHAREGPT,
        "chosen": {"from": "gpt", "value": "Blue."},
        "rejected": {"from": "gpt", "value": "Red."},
    },
    "paddlenlp": {
        "src": ["Hi", "Sky?"],
        "tgt": ["Hello"],
        "response": ["Red.", "Blue."],
        "sort": [0, 1],
    },
    "ms-swift": {"messages": [*HISTORY, GOOD], "rejected_response": "Red."},
}
RATED = {
    "trl": {"prompt": HISTORY, "completion": [BAD], "label": False},
    "llamafactory": {"messages": [*HISTORY, BAD], "kto_tag": "false"},
    "paddlenlp": {
        "src": ["Hi", "Sky?"],
        "tgt": ["Hello"],
        "response": ["Red.", "Blue."],
        "sort": [0, 1],
    },
}


@pytest.mark.parametrize("tool", PAIRS)
def test_every_spelling_of_a_pair(tool):
    assert texts(load([PAIRS[tool]]).example(0)) == [
        (PROMPT, "Blue.<|im_end|>"),
        (PROMPT, "Red.<|im_end|>"),
    ]


@pytest.mark.parametrize("tool", RATED)
def test_every_spelling_of_a_rating(tool):
    example = load([RATED[tool]], "kto").example(0)
    assert (texts(example), example.rating) == ([(PROMPT, "Red.<|im_end|>")], -1)
    assert tool != "paddlenlp" or texts(example.mismatched) == [(PROMPT, "Blue.<|im_end|>")]


def test_kto_takes_a_pair_as_two_ratings():
    examples = load([PAIRS["trl"]], "kto")
    assert [examples.example(n).rating for n in range(len(examples))] == [1, -1]


def test_whole_texts_are_split_where_they_differ():
    row = {
        "chosen": "\n\nHuman: Sky?\n\nAssistant: Blue.",
        "rejected": "\n\nHuman: Sky?\n\nAssistant: Black.",
    }
    (prompt, chosen), (_, rejected) = texts(load([row]).example(0))
    assert (
        prompt.endswith("Sky?\n\nAssistant:")
        and chosen.startswith(" Blue.")
        and rejected.startswith(" Black.")
    )


def test_a_table_and_a_catalog_with_their_own_columns(tmp_path):
    pd.DataFrame([{"Q": "Sky?", "Good": "Blue.", "Bad": "Red."}]).to_csv(
        file := tmp_path / "a.csv", index=False
    )
    columns = {"prompt": "Q", "chosen": "Good", "rejected": "Bad"}
    (tmp_path / "dataset_info.json").write_text(
        json.dumps({"mine": {"file_name": "a.csv", "ranking": True, "columns": columns}})
    )
    expected = load([{"prompt": "Sky?", "chosen": "Blue.", "rejected": "Red."}]).fingerprint()
    assert load(None, dataset_name_or_path=str(file), columns=columns).fingerprint() == expected
    assert load(None, dataset=["mine"], dataset_dir=str(tmp_path)).fingerprint() == expected
    with pytest.raises(InputError, match="Set stage to dpo"):
        load(None, "sft", dataset=["mine"], dataset_dir=str(tmp_path))


@pytest.mark.parametrize(
    ("stage", "row", "message"),
    [
        ("dpo", {"prompt": "a", "chosen": "b", "rejected": "b"}, "its two replies are the same"),
        ("dpo", {"prompt": "a", "chosen": "b", "rejected": " "}, "its rejected reply is empty"),
        ("dpo", {"prompt": "a", "completion": "b"}, "needs `chosen` and `rejected`"),
        ("dpo", {"prompt": "a", "completion": "b", "label": True}, "Set stage to kto"),
        (
            "dpo",
            {"chosen": [user("a"), GOOD], "rejected": [user("b"), BAD]},
            "must have the same prompt",
        ),
        ("dpo", PAIRS["paddlenlp"] | {"sort": [1, 1]}, "ranks its two replies the same"),
        ("rm", PAIRS["trl"] | {"margin": "big"}, "`margin` must be a number"),
        ("kto", {"prompt": "a", "completion": "b", "label": 3}, "must be true or false"),
        ("kto", {"prompt": "a", "completion": "", "label": True}, "its reply is empty"),
    ],
)
def test_a_bad_row_is_named_or_counted(stage, row, message):
    rows = [*(ratings(1) if stage == "kto" else pairs(1)), row]
    with pytest.raises(InputError, match=f"row 2: .*{message}"):
        load(rows, stage)
    assert load(rows, stage, skip_bad_rows=True).account.dropped == {"bad": 1}


@pytest.mark.parametrize("template", [None, "none"])
@pytest.mark.parametrize("long_rows", ["truncate", "balance", "drop", None])
def test_a_long_pair_is_cut_to_one_prompt_and_two_replies_or_counted(long_rows, template):
    long = {"prompt": text(0, 200), "chosen": text(1, 3), "rejected": text(2, 30)}
    alike = {"prompt": "a", "chosen": text(3, 200) + " late", "rejected": text(3, 200) + " lamp"}
    keys = {"max_length": 80, "long_rows": long_rows, "chat_template": template}
    if long_rows is None:
        with pytest.raises(InputError, match="2 of 3 rows do not fit"):
            load([*pairs(1), long, alike], **keys)
        return
    examples = load([*pairs(1), long, alike], **keys)
    if long_rows == "drop":
        assert examples.account.dropped == {"too long": 2}
        return
    assert (
        examples.account.dropped == {"without room for a reply": 1}
        and examples.account.truncated == 1
    )
    (prompt, chosen), (same, rejected) = texts(examples.example(1))
    assert prompt == same and chosen.startswith(long["chosen"]) and rejected
    assert max(map(len, examples.example(1).split())) <= 80


def test_no_row_is_its_own_kto_baseline():
    """Neighbours here have the same prompt, or the same reply."""
    rows = [
        {"prompt": f"q{n // 2}", "completion": f"a{(n + 1) // 2}", "label": True} for n in range(7)
    ]
    examples = load(rows, "kto")
    for example in map(examples.example, range(len(rows))):
        [(prompt, reply)], [(same, other)] = texts(example), texts(example.mismatched)
        assert prompt == same and reply != other
    assert load(rows[:1], "kto").example(0).mismatched is None


def test_val_size_holds_out_whole_prompts():
    rows = [{"prompt": f"q{n // 5}", "chosen": f"a{n}", "rejected": "b"} for n in range(40)]
    splits = load_splits(DataArgument(val_size=7), tiny.tokenizer(), data=rows, stage="dpo")
    train, dev = ({texts(s.example(n))[0][0] for n in range(len(s))} for s in splits.values())
    assert (len(train), len(dev)) == (6, 2)
