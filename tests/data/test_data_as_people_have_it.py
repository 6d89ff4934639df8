"""Tables in memory, workbooks, folders of documents, and the shapes of public data sets."""

import datetime
import json
import shlex

import numpy as np
import openpyxl
import pandas as pd
import pyarrow
import pytest

from llm.arguments import DataArgument
from llm.data import load_splits
from llm.data.formats.rows import RowError
from llm.data.schemas.row_schema import RowSchema
from llm.errors import InputError
from tests.support import tiny
from tests.support.rows import chat, load_path, replies

TOKENIZER = tiny.tokenizer()
ROWS = [{"prompt": f"q{n}", "completion": f"a{n}"} for n in range(6)]


def load(data, **options):
    return load_splits(DataArgument(**options), TOKENIZER, data=data)


def texts(examples):
    return [TOKENIZER.decode(example["input_ids"]) for example in examples]


def answers(examples):
    return [text.removesuffix("<|im_end|>") for text in replies(examples, TOKENIZER)]


def as_dataset(rows):
    return pytest.importorskip("datasets").Dataset.from_list(rows)


@pytest.mark.parametrize("table", [list, iter, pd.DataFrame, as_dataset])
def test_rows_in_memory_give_the_examples_of_a_file(table, tmp_path):
    path = tiny.write_rows(tmp_path / "rows.json", ROWS)
    expected = load_splits(DataArgument(dataset_name_or_path=path, val_size=2), TOKENIZER)
    splits = load(table(ROWS), val_size=2)
    assert {name: list(split) for name, split in splits.items()} == {
        name: list(split) for name, split in expected.items()
    }


def test_splits_in_memory_stay_apart():
    splits = load({"train": ROWS[:4], "validation": pd.DataFrame(ROWS[3:])})
    assert answers(splits["dev"]) == ["a4", "a5"] and len(splits["train"]) == 4
    assert not splits["train"].fallbacks


def test_a_dataframes_values_are_learned_as_they_look():
    frame = pd.DataFrame({"prompt": ["a", "b", "c"], "completion": [3, None, 4]})
    assert answers(load(frame, skip_bad_rows=True)["train"]) == ["3", "4"]
    with pytest.raises(InputError, match="data, row 2: `completion` is missing"):
        load(frame)
    values = [np.array(["x", "y"]), {"city": None, "n": np.int64(2)}]
    frame = pd.DataFrame({"prompt": ["a", "b"], "completion": values}).set_index("prompt")
    assert answers(load(frame)["train"]) == ['["x", "y"]', '{"city": null, "n": 2}']


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("rows.csv", {}, "type str.*dataset_name_or_path"),
        ({"prompt": ["a"], "completion": ["b"]}, {}, "'prompt' is not a split"),
        (ROWS, {"dataset_name_or_path": "rows.csv"}, "Keep one"),
        ([], {}, "has no rows"),
        ([{"prompt": "a", "completion": {"n": float("inf")}}], {}, "infinite number"),
    ],
)
def test_what_is_not_a_table_is_refused(data, options, message):
    with pytest.raises(InputError, match=message):
        load(data, **options)


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_is_read_as_excel_shows_it(tmp_path, caplog):
    values = ["二", 3, 0.1 + 0.2, True, datetime.datetime(2027, 1, 31), "a_x000D_\nb"]
    rows = [["Tickets, May"], [], ["Prompt", "Completion"], *(["q", value] for value in values)]
    path = workbook(tmp_path / "a.xlsx", Notes=[["Ask Kim."]], May=rows)
    assert answers(load_path(path, TOKENIZER)) == ["二", "3", "0.3", "true", "2027-01-31", "a\nb"]
    assert "'Notes' has no known header" in caplog.text and "above the header" in caplog.text
    path = workbook(tmp_path / "b.xlsx", Notes=[["Ask Kim."]], May=[*rows, ["q", "#N/A"]])
    with pytest.raises(InputError, match=r"b.xlsx, sheet 2, row 10: `completion` is missing"):
        load_path(path, TOKENIZER)


def test_a_formula_without_a_saved_value_is_refused_only_where_it_is_read(tmp_path):
    path = workbook(tmp_path / "a.xlsx", May=[["prompt", "completion", "sum"], ["q", "a", "=1+1"]])
    assert answers(load_path(path, TOKENIZER)) == ["a"]
    for columns in ({"response": "sum"}, {"prompt": "{prompt} {sum}"}):
        with pytest.raises(InputError, match=r"row 2: .* is the formula '=1\+1'"):
            load_path(path, TOKENIZER, columns=columns)


def test_metadata_that_ends_like_a_preference_key_is_ordinary():
    rows = [{"prompt": "q", "completion": "a", "date_rejected": "2027-01-31"}]
    assert answers(load_splits(DataArgument(), TOKENIZER, data=rows)["train"]) == ["a"]


def test_a_workbooks_sheets_are_all_read_and_test_sheets_held_out(tmp_path):
    sheets = {name: [["prompt", "completion"], ["q", name]] for name in ("May", "June", "Test")}
    path = workbook(tmp_path / "a.xlsx", **sheets)
    splits = load_splits(DataArgument(dataset_name_or_path=path), TOKENIZER)
    assert answers(splits["train"]) == ["May", "June"] and answers(splits["test"]) == ["Test"]
    assert answers(load_path(path, TOKENIZER, task_name="June")) == ["June"]
    with pytest.raises(InputError, match=r"no such sheet. Choose from May, June, Test"):
        load_path(path, TOKENIZER, task_name="July")
    with pytest.raises(InputError, match="sheets for several splits"):
        load_path(tmp_path, TOKENIZER)


@pytest.mark.parametrize("name", ["a.xlsx", "a.csv", "a.jsonl"])
def test_the_mapping_in_the_error_can_be_copied(name, tmp_path):
    frame, path = (
        pd.DataFrame({"id": ["1"], "Kunde's text": ["hi"], "team": ["sales"]}),
        tmp_path / name,
    )
    if name == "a.jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        (frame.to_csv if name == "a.csv" else frame.to_excel)(path, index=False)
    with pytest.raises(InputError) as raised:
        load_path(path, TOKENIZER)
    (flag,) = shlex.split(str(raised.value).split("--columns ")[1].split("\n")[0].rstrip("."))
    assert answers(load_path(path, TOKENIZER, columns=json.loads(flag))) == ["sales"]


def test_a_prompt_is_built_from_several_columns(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "Subject,Body,context,team\nHi,{team},x,sales\nYo,,x,it\n"
    )
    columns = {"prompt": '{Subject}: {body} {{as}} {"a": 1}', "response": "team"}
    expected = [chat('Hi: {team} {as} {"a": 1}', "sales"), chat('Yo:  {as} {"a": 1}', "it")]
    assert list(load_path(path, TOKENIZER, columns=columns)) == list(load(expected)["train"])
    row = {"translation": {"en": "Hello", "zh": "你好"}}
    schema = RowSchema({"prompt": "In Chinese: {translation.en}", "response": "{translation.zh}"})
    assert schema.read(row).messages == chat("In Chinese: Hello", "你好")["messages"]
    with pytest.raises(RowError, match="has no 'zh'"):
        schema.read({"translation": {"en": "Hello"}})
    with pytest.raises(RowError, match=r"field \{bdy\}, and the row has no such key"):
        RowSchema({"prompt": "{bdy}", "response": "team"}).read({"body": "a", "team": "b"})
    asking = RowSchema({"prompt": "{a} {b}", "response": "{c}!"}, needs_reply=False)
    assert asking.read({"a": 1, "b": "x"}).messages == chat("1 x")["messages"]


def test_a_folder_of_documents_has_an_example_for_each_file(tmp_path):
    pages = {
        "README.md": "# Start\n\nHere.",
        "guide/a.md": "text\n\n| a | b |",
        "b.txt": "One.\n\nTwo.",
    }
    for name, text in (pages | {"guide/_category_.json": '{"position": 1}', "a.png": "x"}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    found = texts(load_path(tmp_path, TOKENIZER))
    assert sorted(found) == sorted(f"{text}<|endoftext|>" for text in pages.values())
    (tmp_path / "scan.pdf").write_text("x")
    with pytest.raises(InputError, match=r"scan.pdf cannot be read"):
        load_path(tmp_path, TOKENIZER)


@pytest.mark.parametrize("gap", ["\n\n", "\n"], ids=["paragraphs", "lines"])
def test_a_book_is_learned_whole_and_some_of_it_can_be_held_out(gap, tmp_path):
    lines = [f"Line {number} goes on{', and on' * (number % 7)}." for number in range(2500)]
    (path := tmp_path / "book.txt").write_text(gap.join(["Contents", *lines]))
    args = DataArgument(dataset_name_or_path=path, val_size=0.3, max_length=10**5)
    train, dev = map(texts, load_splits(args, TOKENIZER).values())
    found = "\n".join([*train, *dev]).replace("<|endoftext|>", "").split("\n")
    assert dev and sorted(filter(None, found)) == sorted(["Contents", *lines])


def test_a_table_in_a_txt_file_is_not_learned_as_prose(tmp_path):
    (path := tmp_path / "a.txt").write_text("q\ta\nhi\tho\n")
    with pytest.raises(InputError, match="--columns"):
        load_path(path, TOKENIZER)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"labels": [-100, -100, 7, 8]}, [([5, 6, 7, 8], [-100, -100, 7, 8])]),
        ({"completion_mask": [0, 0, 1, 0]}, [([5, 6, 7, 8], [-100, -100, 7, -100])]),
        ({"attention_mask": [1, 1, 1, 0]}, [([5, 6, 7], [-100, 6, 7])]),
        ({"position_ids": [0, 1, 0, 1]}, [([5, 6], [-100, 6]), ([7, 8], [-100, 8])]),
        ({"seq_lengths": [2, 2]}, [([5, 6], [-100, 6]), ([7, 8], [-100, 8])]),
    ],
)
def test_tokenized_rows_are_learned_as_they_are(keys, expected, tmp_path):
    path = tiny.write_rows(tmp_path / "a.json", [{"input_ids": [5, 6, 7, 8], **keys}])
    assert [tuple(example.values()) for example in load_path(path, TOKENIZER)] == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"labels": [6, 7, -100]}, "Do not shift"),
        ({"labels": [5]}, "1 items for 3 tokens"),
        ({"labels": 1}, "list of whole numbers"),
        ({"labels": [-100] * 3}, "has a label to learn"),
        ({"input_ids": [5, -1]}, "not a token id"),
    ],
)
def test_bad_tokenized_rows_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        load([{"input_ids": [5, 6, 7], **keys}])


SHAPES = {
    "a bare list": chat("q", "a")["messages"],
    "AdvertiseGen": {"content": "q", "summary": "a"},
    "Firefly": {"kind": "NLI", "input": "q", "target": "a"},
    "FLAN": {"inputs": "q", "targets": "a", "task": "t"},
    "MATH": {"problem": "q", "solution": "a", "answer": "4", "level": 1},
    "HumanEval": {"task_id": "0", "prompt": "q", "canonical_solution": "a"},
    "CNN/DailyMail": {"article": "q", "highlights": "a"},
    "XSum": {"document": "q", "summary": "a"},
    "SAMSum": {"dialogue": "q", "summary": "a"},
    "SQuAD": {"question": "q", "answers": {"text": ["a", "the a"], "answer_start": [4, 0]}},
    "LIMA": {"conversations": ["q", "a"], "source": "s"},
    "UltraChat": {"id": "0", "data": ["q", "a"]},
    "XTuner": {"conversation": [{"system": "", "input": "q", "output": "a"}]},
    "Firefly's chats": {"conversation": [{"human": "q", "assistant": "a"}]},
    "UltraFeedback's SFT split": chat("q", "a")
    | {"chosen": chat("q", "a")["messages"], "rejected": "b"},
    "blank tools": chat("q", "a") | {"tools": " "},
    "a reasoning switch": {"input": chat("q")["messages"], "output": "a", "reasoning": "off"},
}


@pytest.mark.parametrize("name", SHAPES)
def test_public_shapes(name):
    messages = RowSchema().read(SHAPES[name]).messages
    assert [(m["role"], m["content"], m.get("reasoning_content")) for m in messages] == [
        ("user", "q", None),
        ("assistant", "a", None),
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"Question": "q", "Complex_CoT": "hm", "Response": "a"},
        {"input": "q", "reasoning_content": "hm", "content": "a"},
    ],
)
def test_a_column_of_reasoning_is_learned(row):
    assert answers(load([row])["train"]) == ["<think>\nhm\n</think>\n\na"]
    assert answers(load([row], columns={"reasoning": None})["train"]) == ["a"]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "pretrain", "content": "Once."}]},
        {"messages": [{"role": "assistant", "content": "Once."}]},
        {"conversation": [{"input": "", "output": "Once."}]},
    ],
)
def test_other_trainers_spellings_of_plain_text(row):
    assert RowSchema().read(row).text == "Once."


def test_rows_with_answers_that_are_not_learned_are_counted():
    lists = [["a", "b"], ["c", "c", " ", None], [{"text": "d"}, {"text": 4}]]
    rows = [{"question": f"q{n}", "answers": each} for n, each in enumerate(lists)]
    assert [RowSchema().read(row).other_answers for row in rows] == [("b",), (), ("4",)]
    train = load(rows)["train"]
    assert answers(train) == ["a", "c", "d"]
    assert train.account.remarks == {
        "of several `answers`, training learns only the first, and scores accept any": 2
    }


def test_answers_mean_the_same_beside_a_prompt_of_messages():
    prompt, call = [{"role": "user", "content": "q"}], {"name": "f", "arguments": {"n": 1}}
    read = RowSchema().read({"prompt": prompt, "answers": ["a", "b"]})
    assert (read.messages[-1]["content"], read.other_answers) == ("a", ("b",))
    reply = {"role": "assistant", "content": "a"}
    assert RowSchema().read({"prompt": prompt, "answers": [reply]}).messages[-1] == reply
    row = {"answers": [call], "tools": [{"name": "f"}]}
    chat, text = (RowSchema().read(row | {"prompt": each}) for each in (prompt, "q"))
    assert chat.messages[-1] == text.messages[-1] and chat.messages[-1]["tool_calls"]


def test_xlams_answers_are_tool_calls():
    call = {"name": "f", "arguments": {"n": 1}}
    row = {"query": "q", "answers": json.dumps([call]), "tools": json.dumps([{"name": "f"}])}
    assert RowSchema().read(row).messages[1]["tool_calls"] == [
        {"type": "function", "function": call}
    ]


def test_an_arrow_tables_answers_do_not_gain_other_rows_keys():
    rows = [{"prompt": "a", "response": {"city": "Oslo"}}, {"prompt": "b", "response": {"age": 3}}]
    table = pyarrow.Table.from_pylist(rows)
    assert answers(load(table)["train"]) == ['{"city": "Oslo"}', '{"age": 3}']


def test_pandas_dates_missing_values_and_index_levels():
    days = pd.to_datetime(["2027-01-31", None])
    frame = pd.DataFrame({"q": ["a", "b"], "day": days, "n": [1, 2]})
    indexed = frame.set_index("q", drop=False).set_index("n", append=True)
    columns = {"prompt": "q", "response": "{n}:{day}"}
    assert answers(load(indexed, columns=columns)["train"]) == ["1:2027-01-31", "2:"]
    assert indexed["day"].dtype == days.dtype
    rows = [{"q": "a", "n": 1, "day": pd.NaT}, {"q": "b", "n": 2, "day": pd.NA}]
    assert answers(load(rows, columns=columns)["train"]) == ["1:", "2:"]


def test_a_dialogue_as_the_answer_keeps_its_prompt():
    turns = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]
    read = RowSchema().read({"prompt": "Write a dialogue", "response": turns})
    assert [each["content"] for each in read.messages] == ["Write a dialogue", json.dumps(turns)]
    assert RowSchema().read({"prompt": "hi", "response": turns}).messages == turns


@pytest.mark.parametrize("template", ['{"a": {"b": "{x}"}}', '{{"a": {{"b": "{x}"}}}}'])
def test_nested_json_in_a_format_string_keeps_its_braces(template):
    read = RowSchema({"response": template}).read({"prompt": "q", "x": "c"})
    assert read.messages[-1]["content"] == '{"a": {"b": "c"}}'
