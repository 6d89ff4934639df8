"""No file and no part of a question is left out, and a held-out score is of unseen rows."""

import json

import pytest

from llm import cli
from llm.arguments import DataArgument
from llm.data import load_splits
from llm.data.formats.json_text import parse_json
from llm.data.formats.rows import RowError
from llm.data.schemas.row_schema import RowSchema
from llm.errors import InputError
from tests.data.test_sources import load, rows, write  # noqa: F401
from tests.support import tiny
from tests.support.rows import chat

# ruff: noqa: F811


@pytest.mark.parametrize("part", ["train_part2.jsonl", "train2.jsonl", "train-00001.jsonl"])
def test_every_part_of_a_split_is_read(load, write, part):
    write("d/train.jsonl", "a", 4), write(f"d/{part}", "b", 400), write("d/test_data.jsonl", "t")
    found = load("d")
    assert len(set(found["train"])) == 404 and found["test"] == ["t0", "t1"]


@pytest.mark.parametrize(
    "stray", ["train_extra.jsonl", "more.json", "more/x.json", "more.txt", "train2.jsonl.zst"]
)
def test_a_data_file_that_would_be_left_out_is_named(load, write, stray):
    write("d/train.jsonl", "a"), write(f"d/{stray}", "b")
    with pytest.raises(InputError, match=f"{stray.split('/')[0]}/? would be left out"):
        load("d")


def test_other_files_may_lie_beside_the_data(load, write, tmp_path):
    write("d/train.jsonl", "a"), write("d/holdout.jsonl", "h", 1)
    others = {"lora.json": '{"lora": true}', "test_results.json": '{"loss": 1}', "train.xlsx": "x"}
    others |= {"labels.csv": "id,name\n1,x\n", "notes.txt": "Some notes.\n", "SOURCES.md": "# x"}
    for name, text in others.items():
        (tmp_path / "d" / name).write_text(text)
    assert load("d", eval_dataset="d/holdout.jsonl") == {"train": ["a0", "a1"], "dev": ["h0"]}


def test_dev_and_test_files_stay_out_of_a_glob_and_of_a_catalogs_folder(load, write, tmp_path):
    for name in ("faq", "dev", "faq_test"):
        write(f"data/d/{name}.json", name, 1)
    (tmp_path / "data/dataset_info.json").write_text('{"faq": {"file_name": "d"}}')
    wanted = {"train": ["faq0"], "dev": ["dev0"], "test": ["faq_test0"]}
    assert load("data/d/*.json") == load(dataset="faq") == wanted
    assert load("data/d/*test*") == {"train": ["faq_test0"]}
    write("data/d/unit_test_writing.json", "u")
    with pytest.raises(InputError, match=r"unit_test_writing\.json may be held out"):
        load("data/d/*.json")


@pytest.mark.parametrize("splits", [["train", "test"], ["test"]])
def test_a_test_row_that_is_trained_on_leaves_the_score(load, write, tmp_path, splits):
    write("d/train.json", "a", 5)
    tiny.write_rows(tmp_path / "d/test.json", [*rows("a", 3), *rows("new", 1)])
    assert load("d", splits)["test"] == ["new0"]
    summary = load.splits["test"].summary()
    assert (summary["rows_read"], summary["rows_dropped"]) == (4, {"also in train": 3})


def test_a_test_file_is_scored_beside_running_text(load, write, tmp_path):
    write("d/test.json", "t", 1)
    (tmp_path / "d/train.txt").write_text("Running text, to calibrate on.")
    assert load("d", ["test"]) == {"test": ["t0"]}


def test_a_split_of_copies_is_refused_but_the_training_file_can_be_scored(load, write):
    write("d/train.json", "a"), write("d/dev.json", "a")
    with pytest.raises(InputError, match="Every dev row of d is in the training data"):
        load("d", ["train", "dev"])
    assert load("d", ["train", "dev"], eval_dataset="d/train.json")["dev"] == ["a0", "a1"]


@pytest.mark.parametrize("splits", [["train"], ["train", "dev"]])
def test_a_stream_skips_the_copies_of_its_held_out_rows(tokenizer, tmp_path, splits):
    file = tiny.write_rows(tmp_path / "a.json", rows("a", 5) * 2)
    args = DataArgument(dataset_name_or_path=file, lazy=True, val_size=2)
    stream = load_splits(args, tokenizer, splits)["train"]
    for _ in range(2):
        text = "".join(tokenizer.decode(row["input_ids"]) for row in stream.window())
        assert [text.count(f"a{number}") for number in range(5)] == [0, 0, 2, 2, 2]
    assert stream.summary()["rows_dropped"] == {"also in dev or test": 2}


def test_a_stream_of_nothing_but_dev_rows_is_refused(tokenizer, write):
    args = DataArgument(
        dataset=[write("a.json", "a")], eval_dataset=[write("b.json", "a")], lazy=True
    )
    with pytest.raises(InputError, match="none is left to train on"):
        load_splits(args, tokenizer)["train"].window()


@pytest.mark.parametrize(
    ("more", "prompt"),
    [
        ({"passage": "P", "id": 7}, "Q?\n\nP"),
        ({"choices": ["x", "y"], "Passage": "P"}, "Q?\n\nP\nA. x\nB. y"),
        ({"options": {"A": "x", "B": "y"}}, "Q?\nA. x\nB. y"),
        ({"options": '["A) x", "B) y"]'}, "Q?\nA. x\nB. y"),
        ({"choices": {"text": ["x", "y"], "label": ["1", "2"]}}, "Q?\n1. x\n2. y"),
        ({"options": {"temperature": 0.7}}, "Q?"),
        ({"A": "x", "B": "y"}, "Q?\nA. x\nB. y"),
        ({"context": ["P", "R"], "instruction": "I"}, "Q?\n\nP\n\nR\n\nI"),
        ({"context": {"title": ["T"]}}, 'Q?\n\n{"title": ["T"]}'),
        (
            {"question": "P Q?\nA. x\nB. y", "passage": "P", "choices": ["x", "y"]},
            "P Q?\nA. x\nB. y",
        ),
    ],
)
def test_every_part_of_a_question_is_read(more, prompt):
    row = {"question": "Q?", "answer": "B"} | more
    read = RowSchema().read(row)
    assert read.messages == chat(prompt, "B")["messages"] and read.unread_keys <= {"id", "options"}


def test_a_column_map_leaves_a_part_of_the_question_out_only_if_it_says_so():
    def prompt(**columns):
        columns = DataArgument(columns={"prompt": "q", "response": "a"} | columns).columns
        return RowSchema(columns).read(row).messages[0]["content"]

    row = {"q": "Q?", "a": "x", "context": "C", "options": ["x", "y"], "source": "S"}
    assert prompt() == "Q?\n\nC\nA. x\nB. y"
    assert prompt(prompt="context", choices=None) == "C"
    assert prompt(context=None, choices=None, passage="source") == "Q?\n\nS"
    complete = RowSchema({"prompt": "q", "response": "a"}, is_complete=True)
    assert complete.read(row).messages[0]["content"] == "Q?"


def test_a_question_that_cannot_be_put_together_is_refused():
    with pytest.raises(RowError, match="may count from 0 or from 1"):
        RowSchema().read({"question": "Q?", "choices": ["x", "y"], "answer": 1})
    with pytest.raises(RowError, match="`passage` beside its messages"):
        RowSchema().read(chat("Q?", "a") | {"passage": "P"})
    assert RowSchema().read(chat("P Q?", "a") | {"passage": "P"}).messages[0]["content"] == "P Q?"


@pytest.mark.parametrize("value", ['["Oslo"]', '["Oslo", "Tromsø"]', '{"price": 1.50}', "[]"])
def test_a_structured_reply_is_learned_as_json(value):
    row = parse_json(f'{{"instruction": "Capital?", "output": {value}}}')
    assert RowSchema().read(row).messages == chat("Capital?", value)["messages"]


def test_paddlenlps_lists_stay_turns():
    for row in ({"src": ["q"], "tgt": ["a"]}, {"src": "q", "tgt": ["a"]}):
        assert RowSchema().read(row).messages == chat("q", "a")["messages"]


def test_generate_reads_a_table_as_the_model_was_tuned(job, tmp_path):
    (tmp_path / "train.csv").write_text("id,text,label\n1,late order,shipping\n2,refund,billing\n")
    (table := tmp_path / "new.csv").write_text("id,text\n3,my order is late\n")
    columns = json.dumps({"prompt": "text", "response": "label"})
    job.run(dataset_name_or_path=tmp_path / "train.csv", columns=columns, lora=True, max_steps=1)
    merged = tmp_path / "merged"
    assert cli.main(["merge", f"--lora_path={job.out}", f"--output_dir={merged}"]) == 0

    def ask(model, *flags):
        job.capsys.readouterr()
        words = ["generate", f"--model_name_or_path={model}", "--max_new_tokens=1", *flags]
        assert cli.main([*words, f"--dataset_name_or_path={table}", "--device=cpu"]) == 0
        out, log = job.capsys.readouterr()
        return json.loads(out)["prompt_tokens"], log

    wanted = len(
        tiny.tokenizer().apply_chat_template(
            chat("my order is late")["messages"], add_generation_prompt=True
        )["input_ids"]
    )
    for model in (job.out, merged):
        count, log = ask(model)
        assert count == wanted and "As in the model's tuning, columns" in log
    count, log = ask(merged, '--columns={"text": "text"}')
    assert count < wanted and "plain text to continue" in log
