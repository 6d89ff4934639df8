"""No dev row is the start of a training row, as it would be in an agent's log split by rows."""

import json
import random

import pytest

from llm.arguments import DataArgument
from llm.data import load_splits, stream
from llm.data.duplicates import CHAINED_TO_HELD_OUT, IN_TRAIN
from llm.errors import InputError
from tests.data.test_trees import without_old_reasoning
from tests.support import tiny
from tests.support.rows import chat

TOKENIZER = tiny.tokenizer()
GREETED = [chat("Hi", "Hello", f"{n}?", "Yes") for n in range(20)]


def log(name, turns):
    texts = [text for n in range(turns) for text in (f"{name} {n}?", f"<think>a</think>\n\n{n}")]
    return [chat(*texts[:end]) for end in range(2, len(texts) + 1, 2)]


def numbers(split):
    return sorted(set(split.column("row").tolist()))


def split_rows(rows, **keys):
    splits = load_splits(DataArgument(**keys), TOKENIZER, data=rows)
    return numbers(splits["train"]), numbers(splits["dev"])


@pytest.mark.parametrize(
    ("rows_of", "keys"),
    [
        (lambda name: log(name, 4), {}),
        (lambda name: log(name, 8)[1::2], {"group_continued_rows": False}),
        (lambda name: map(without_old_reasoning, log(name, 4)), {}),
        (lambda name: log(name, 4), {"max_length": 48, "long_rows": "truncate"}),
        (lambda name: [*log(name, 3), chat(f"{name} 0?", "0", "Or?", "No.")], {}),
    ],
    ids=["each reply", "every other reply", "dropped reasoning", "truncated", "a branch"],
)
def test_val_size_holds_out_whole_logs(rows_of, keys):
    rows = [(name, row) for name in range(10) for row in rows_of(name)]
    random.Random(0).shuffle(rows)
    train, dev = split_rows([row for _, row in rows], val_size=0.2, **keys)
    assert (len(train), len(dev)) == (32, 8)
    assert len({rows[number][0] for number in dev}) == 2


@pytest.mark.parametrize("short", [("Hi", "Hello"), ("Hi", "Hello", "Anyone?")])
def test_rows_that_open_with_one_greeting_are_held_out_by_their_own_hashes(short):
    rows = [*GREETED, chat(*short)]
    keys = load_splits(DataArgument(), TOKENIZER, data=rows)["train"].column("key")[:20]
    train, dev = split_rows(rows, val_size=19)
    assert dev == sorted(keys.argsort()[:19]) and 20 in train


def test_logs_that_open_with_one_greeting_are_still_held_out_whole():
    said = [("Hi", "Hello", f"{name}?", "Yes", "Sure?", "Yes") for name in range(10)]
    rows = [chat(*texts[:end]) for texts in said for end in (2, 4, 6)]
    dev = split_rows(rows, val_size=4)[1]
    assert [number % 3 for number in dev] == [1, 2, 1, 2] and len({n // 3 for n in dev}) == 2


def test_a_log_that_is_most_of_the_data_is_trained_on(caplog):
    assert split_rows(log("a", 12) + log("b", 2), val_size=8)[1] == [12, 13]
    assert "asks for 8 rows" in caplog.text and "gets 2" in caplog.text
    assert split_rows(log("a", 12) + log("b", 5), val_size=1)[1] == [12, 13, 14, 15, 16]
    with pytest.raises(InputError, match="every row repeats the conversation of"):
        split_rows(log("a", 12), val_size=2)


@pytest.mark.parametrize("splits", [None, ["dev"]], ids=["training", "only scoring"])
def test_a_given_dev_row_that_a_training_row_starts_with_is_not_scored(splits, tmp_path):
    first, second, third = log("a", 3)
    tiny.write_rows(tmp_path / "train.json", [second])
    tiny.write_rows(tmp_path / "dev.json", [first, third, *log("b", 1)])
    dev = load_splits(DataArgument(dataset_name_or_path=tmp_path), TOKENIZER, splits)["dev"]
    assert numbers(dev) == [1, 2] and dev.account.dropped == {IN_TRAIN: 1}


def test_a_stream_skips_the_rest_of_a_held_out_log(tmp_path, caplog):
    first, second, third = log("a", 3)
    path = tiny.write_rows(tmp_path / "train.json", [second, first, third, *log("b", 2)])
    args = DataArgument(dataset_name_or_path=path, lazy=True, val_size=1)
    window = load_splits(args, TOKENIZER)["train"].window()
    assert numbers(window) == [3, 4] and window.account.dropped == {CHAINED_TO_HELD_OUT: 2}
    assert "2 of the next 4 rows are skipped" in caplog.text


@pytest.mark.parametrize("others", [1, 200], ids=["in the first rows", "only later"])
def test_a_stream_keeps_the_rows_that_start_with_a_held_out_greeting(others, tmp_path):
    rows = [chat("Hi", "Hello"), *(chat(f"{n}!", "No") for n in range(others)), *GREETED]
    path = tiny.write_rows(tmp_path / "train.json", rows)
    splits = load_splits(DataArgument(dataset_name_or_path=path, lazy=True, val_size=2), TOKENIZER)
    assert numbers(splits["train"].window()) == list(range(2, len(rows)))
    assert numbers(splits["dev"]) == ([1] if others == 1 else [0, 1])


def test_an_older_streamed_run_is_told_when_its_rows_change(job, tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "WINDOW_ROWS", 2)
    first, second = log("a", 2)
    rows = [first, *(chat(f"{n}?", "Yes") for n in range(3)), second]
    job.keys |= {"dataset_name_or_path": tiny.write_rows(tmp_path / "train.json", rows)}
    job.keys |= {"lazy": True, "val_size": 1, "per_device_train_batch_size": 2, "save_steps": 1}
    job.run(max_steps=1, gradient_accumulation_steps=1)
    manifest = json.loads((file := job.out / "checkpoint-1/checkpoint.json").read_text())
    file.write_text(json.dumps(manifest | {"data_rules": 1}))
    job.run(max_steps=2, gradient_accumulation_steps=1, resume_from_checkpoint=True)
    assert any("the steps differ from here on" in each for each in job.record()["fallbacks"])
