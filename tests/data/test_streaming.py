"""Streaming: every row comes, little is held, and a resume goes on at the same example."""

import gc
import json
import tracemalloc
from collections import Counter

import pytest

from llm.arguments import DataArgument
from llm.data import load_splits, stream, token_blocks
from llm.data.batching.batches import Collator
from llm.data.batching.steps import MicroBatcher, StreamSteps
from llm.errors import InputError
from tests.support import tiny


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(stream, "WINDOW_ROWS", 16)
    monkeypatch.setattr(stream, "_HEAD_ROWS", 2)


@pytest.fixture
def write(tmp_path):
    def write(name, count):
        rows = [{"src": "~" * (n % 7 + 1), "tgt": f"{name}{n}"} for n in range(count)]
        return tiny.write_rows(tmp_path / f"{name}.json", rows)

    return write


def steps_of(tokenizer, size=4, **options):
    args = DataArgument(lazy=True, **options)
    train = load_splits(args, tokenizer)["train"]
    return StreamSteps(
        train, MicroBatcher(Collator(args, flat=True), size), 1, 99, lambda window: None
    )


def take(steps, count, tokenizer):
    targets = [steps.step(0).batches[0].targets for _ in range(count)]
    return "".join(map(tokenizer.decode, targets)).split("<|im_end|>")[:-1]


def test_each_pass_has_every_row_once_in_a_new_order(write, tokenizer):
    seen = take(steps_of(tokenizer, dataset_name_or_path=write("a", 42)), 21, tokenizer)
    assert sorted(seen[:42]) == sorted(seen[42:]) == sorted(f"a{n}" for n in range(42))
    assert seen[:42] != seen[42:]


def test_shares_and_held_out_rows(write, tokenizer):
    mix = {"train_dataset_mix_ds": [write("g", 300)], "train_dataset_mix_ratio": 1}
    options = {
        "dataset": [write("a", 300), write("b", 9)],
        "dataset_weights": [3, 1],
        "val_size": 4,
    }
    steps = steps_of(tokenizer, **options | mix)
    seen = take(steps, 40, tokenizer)
    shares = Counter(reply[0] for reply in seen)
    assert [shares[name] for name in "abg"] == pytest.approx([60, 20, 80], abs=3)
    assert not {"a0", "a1", "b0", "b1"} & set(seen) and "b2" in seen
    assert [part.block.account.kept for part in steps.dataset.held_out] == [2, 2]


@pytest.mark.parametrize("packing", [False, True])
def test_a_resume_at_any_step_tokenizes_one_window_at_most(write, tokenizer, packing, monkeypatch):
    options = {"dataset": [write("a", 50), write("b", 7)], "dataset_weights": [2, 1]}
    options |= {"zero_padding": packing, "max_length": 64}
    whole, resumed = steps_of(tokenizer, **options), steps_of(tokenizer, **options)
    positions, seen = [], []
    for _ in range(30):
        seen.append(take(whole, 1, tokenizer))
        positions.append(json.loads(json.dumps(whole.state_dict())))
    rows, block = [], token_blocks.RowTokenizer.block
    monkeypatch.setattr(
        token_blocks.RowTokenizer, "block", lambda s, f, r: rows.extend(r) or block(s, f, r)
    )
    for step in range(25):
        rows.clear()
        resumed.load_state_dict(positions[step])
        assert len(rows) <= 16
        assert [take(resumed, 1, tokenizer) for _ in range(5)] == seen[step + 1 : step + 6]
        assert resumed.state_dict() == positions[step + 5]


def test_a_file_that_changes_after_its_first_pass_is_refused(write, tokenizer):
    steps = steps_of(tokenizer, dataset_name_or_path=write("a", 40))
    take(steps, 11, tokenizer)
    write("a", 39)
    with pytest.raises(InputError, match="were trained on have changed"):
        steps_of(tokenizer, dataset_name_or_path=write("a", 39)).load_state_dict(steps.state_dict())
    write("a", 0)
    with pytest.raises(InputError, match="changed while it was read"):
        take(steps, 30, tokenizer)


def test_rows_that_dev_has_too_are_skipped_as_they_come(write, tokenizer, tmp_path):
    train = write("a", 30)
    (tmp_path / "dev.json").write_text(train.read_text().splitlines()[-1])
    steps = steps_of(tokenizer, dataset_name_or_path=train, eval_dataset=[tmp_path / "dev.json"])
    assert "a29" not in take(steps, 20, tokenizer)
    assert steps.dataset.summary()["rows_dropped"] == {"also in dev or test": 1}


@pytest.mark.thorough
def test_memory_does_not_grow_with_the_rows_read(write, tokenizer):
    steps = steps_of(tokenizer, 16, dataset_name_or_path=write("a", 5000))
    take(steps, 20, tokenizer)
    tracemalloc.start()
    held = []
    for count in (20, 200):
        take(steps, count, tokenizer)
        gc.collect()  # it empties Python's lists of freed tuples, which would count as held
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[1] - held[0] < 3200 * 50  # 3,200 examples would hold several times that


@pytest.mark.parametrize("packing", [False, True])
def test_a_bad_row_saves_the_run_and_a_mended_file_resumes_it(job, write, tmp_path, packing):
    path = write("a", 120)
    keys = {"dataset_name_or_path": path, "lazy": True, "max_steps": 12, "zero_padding": packing}
    keys |= {"max_length": 48, "lora": True, "lora_dropout": 0.1}
    job.run(**keys, output_dir=tmp_path / "unbroken")
    good = path.read_text()
    path.write_text(good.replace('"a40"', "oops"))
    assert "line 41: not valid JSON" in job.run(2, **keys) and job.checkpoints()

    path.write_text(good.replace('"a3"', '"A3"'))
    assert "that were trained on have changed" in job.run(2, **keys)
    path.write_text(good)
    assert "tokens where the run stopped" in job.run(2, **keys, chat_template="none")
    assert "Resuming" in job.run(**keys)
    assert job.weights() == job.weights(tmp_path / "unbroken")
    assert job.record()["data"] == job.record(tmp_path / "unbroken")["data"]


def test_lazy_says_what_it_needs(job, data_dir):
    assert "Set max_steps" in job.run(2, lazy=True)
    two = {"dataset_name_or_path": None, "dataset": f"{data_dir}/dev.json,{data_dir}/test.json"}
    printed = job.run(2, lazy=True, max_steps=1, val_size=0.1, **two)
    assert "val_size as a number of rows" in printed and "need dataset_weights" in printed
