"""Conversations and agents' logs are computed as trees, and give the stock result."""

import json
import random
import shutil

import pytest

from llm.arguments import DataArgument, TrainingArguments
from llm.data import load_splits
from llm.data.batching.batches import Collator
from llm.data.batching.items import BatchItems
from llm.data.batching.steps import EpochSteps, MicroBatcher, StreamSteps
from llm.training import SFTTrainer
from llm.training.memory import check
from tests.data.test_tokenization import REWRITING
from tests.support import tiny
from tests.support.rows import chat
from tests.support.stock import assert_same_step, run_step, stock_step
from tests.support.templates import template_tokenizer


def conversation(seed, turns):
    rng = random.Random(seed)

    def words(count):
        return " ".join(str(rng.randrange(1000)) for _ in range(count))

    replies = [f"<think>\n{words(8)}\n</think>\n\n{words(2)}" for _ in range(turns)]
    return chat(*(text for reply in replies for text in (words(8), reply)))


def agent_log(seed, turns):
    """A row for each reply, with its whole history."""
    messages = conversation(seed, turns)["messages"]
    return [{"messages": messages[:end]} for end in range(2, len(messages) + 1, 2)]


def rollout(seed, turns, field="tool_calls"):
    """A log of one task. Its replies differ from another rollout's only in this field."""
    messages, rows = [{"role": "user", "content": "Fix the parser."}], []
    for turn in range(turns):
        call = {"name": "write", "arguments": {"line": f"{seed} {turn}"}}
        value = [call] if field == "tool_calls" else f"{seed} {turn}"
        messages = [*messages, {"role": "assistant", "content": "", field: value}]
        rows.append({"messages": messages})
        messages = [*messages, {"role": "tool", "content": "ok"}]
    return rows


def without_old_reasoning(row):
    *history, last = row["messages"]
    bare = [m | {"content": m["content"].split("</think>\n\n")[-1], "weight": 0} for m in history]
    return {"messages": [*bare, last]}


def load(rows, tokenizer=None, **keys):
    tokenizer = tokenizer or template_tokenizer("qwen3")
    return load_splits(DataArgument(**keys), tokenizer, data=rows)["train"]


def steps_of(examples, size, accumulation=1, rank=0, world_size=1, flat=True, share=True):
    collator = Collator(examples.args, flat, share)
    return EpochSteps(examples, MicroBatcher(collator, size, accumulation, rank, world_size), 1)


def tree_size(examples):
    trie = {}
    for example in examples:
        node = 0
        for token in example.tokens.tolist():
            node = trie.setdefault((node, token), len(trie) + 1)
    return len(trie)


def digests(*steps):
    return sorted(example.digest for step in steps for example in step.examples)


def every_digest(examples):
    return sorted(examples.example(index).digest for index in range(len(examples)))


def test_a_batch_size_counts_conversations_and_each_tree_is_computed_once():
    examples = load([conversation(seed, 10) for seed in range(6)])
    steps = list(steps_of(examples, 2))
    assert len(examples) == 60 and [len(step.examples) for step in steps] == [20] * 3
    assert digests(*steps) == every_digest(examples)
    for step in steps:
        _, tokens, computed = step.counts()
        assert tokens > 2.5 * computed and computed <= 1.05 * tree_size(step.examples)


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("division", [{}, {"share": False}, {"flat": False}])
def test_a_step_has_the_same_examples_and_stays_within_its_budget(division, packing):
    rows = [conversation(seed, turns) for seed, turns in enumerate([10, 1, 3, 10, 2, 9, 4])]
    examples = load(rows, max_length=800, zero_padding=packing)
    assert not examples.account.truncated
    whole = list(steps_of(examples, 4))
    ranks = [list(steps_of(examples, 1, 2, rank, 2, **division)) for rank in range(2)]
    assert digests(*whole) == every_digest(examples)
    for step, *parts in zip(whole, *ranks, strict=True):
        assert digests(*parts) == digests(step)
        assert max(part.largest for part in parts) <= 800 * (1 if not division else 2)


def test_train_on_prompt_learns_each_token_of_a_conversations_tree_once():
    rows, tokenizer = [conversation(0, 10)], template_tokenizer("qwen3")
    examples = load(rows, tokenizer, train_on_prompt=True)
    each = list(map(examples.example, range(10)))
    assert examples.account.supervised == tree_size(each) - 1  # nothing predicts the first
    learned = "".join(tokenizer.decode(example.tokens[example.supervised]) for example in each)
    assert [learned.count(m["content"]) for m in rows[0]["messages"][::2]] == [1] * 10


@pytest.mark.parametrize(
    ("keys", "memory", "is_whole"),
    [({}, 2**40, True), ({"micro_batch_tokens": 0}, 2**40, False), ({}, 2**20, False)],
    ids=["default", "not joined", "no memory"],
)
def test_a_long_conversation_is_computed_once_or_the_run_says_so(
    keys, memory, is_whole, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(check, "usable_memory", lambda device: memory)
    examples = load([conversation(0, 8)], tiny.tokenizer(REWRITING), max_length=520)
    assert not examples.account.truncated
    args = TrainingArguments(output_dir=tmp_path, device="cpu", save_strategy="no", **keys)
    args.max_steps, args.per_device_train_batch_size = 2, 1
    trainer = SFTTrainer(tiny.model(max_position_embeddings=1024), args, train_dataset=examples)
    trainer.train()
    ratio = trainer.meter.run.computed_tokens / 2 / tree_size(map(examples.example, range(8)))
    assert ratio <= 1.05 if is_whole else ratio > 1.15
    assert caplog.text.count("raise micro_batch_tokens") == (not is_whole)
    assert is_whole or f"computes {ratio:.1f} times" in caplog.text


@pytest.mark.parametrize(("before", "after"), [(2**20, 2**40), (2**40, 2**20)])
def test_a_resumed_run_keeps_its_trees_size_unless_the_host_is_smaller(
    before, after, tmp_path, monkeypatch
):
    examples = load([conversation(0, 8)], tiny.tokenizer(REWRITING), max_length=520)

    def computed_tokens(memory, steps, checkpoint=None):
        monkeypatch.setattr(check, "usable_memory", lambda device: memory)
        args = TrainingArguments(output_dir=tmp_path, device="cpu", save_steps=1, max_steps=steps)
        args.per_device_train_batch_size = 1
        model = tiny.model(max_position_embeddings=1024)
        trainer = SFTTrainer(model, args, train_dataset=examples)
        trainer.train(checkpoint)
        return trainer.meter.run.computed_tokens

    first = computed_tokens(before, 1)
    second = computed_tokens(after, 2, tmp_path / "checkpoint-1") - first
    assert second == first if before < after else second > 1.15 * first


@pytest.mark.parametrize("others", [0, 3])
def test_a_large_tree_is_spread_over_the_ranks(others):
    examples = load([conversation(0, 12), *(conversation(n + 1, 1) for n in range(others))])
    parts = [steps_of(examples, 1, 1, rank, 4).step(0) for rank in range(4)]
    assert digests(*parts) == every_digest(examples)
    slowest = max(part.counts()[2] for part in parts)
    assert (
        slowest <= 1.1 * examples.lengths.max() < 0.75 * tree_size(map(examples.example, range(12)))
    )


def test_a_tree_stays_on_one_rank_if_a_split_saves_no_time():
    examples = load(agent_log(0, 8), tiny.tokenizer())  # its last row is the whole tree
    assert [steps_of(examples, 2, 1, rank, 4).step(0).counts()[0] for rank in range(4)] == [
        8,
        0,
        0,
        0,
    ]


def test_packs_are_filled_with_trees():
    examples = load([conversation(seed, 5) for seed in range(8)], zero_padding=True)
    steps = list(steps_of(examples, 1))
    assert len(steps) == 2 and examples.lengths.sum() > 4 * 2048
    assert max(step.largest for step in steps) <= 2048


def test_a_tree_that_runs_out_of_memory_can_be_split():
    step = steps_of(load([conversation(0, 8)]), 1).step(0)
    smaller = step.split_smaller()
    assert digests(smaller) == digests(step) and smaller.largest < step.largest


@pytest.mark.parametrize("mask_history", [False, True])
def test_an_agents_log_is_computed_as_trees_in_as_many_steps(mask_history):
    rows = [row for seed in range(4) for row in agent_log(seed, 8)]
    random.Random(0).shuffle(rows)
    grouped, apart = (
        list(steps_of(load(rows, mask_history=mask_history, group_continued_rows=on), 1, 8))
        for on in (True, False)
    )
    assert len(grouped) == len(apart) == 4 and digests(*grouped) == digests(*apart)
    computed = [sum(step.counts()[2] for step in steps) for steps in (grouped, apart)]
    assert computed[0] <= 1.05 * sum(tree_size(step.examples) for step in grouped)
    assert computed[1] > 2.5 * computed[0]


@pytest.mark.parametrize(
    "log",
    [
        lambda seed: rollout(seed, 4),
        lambda seed: rollout(seed, 4, "reasoning_content"),
        lambda seed: map(without_old_reasoning, agent_log(seed, 4)),
    ],
    ids=["calls", "reasoning", "dropped reasoning"],
)
def test_a_chain_has_the_rows_of_one_rollout(log):
    rows = [(seed, row) for seed in range(6) for row in log(seed)]
    random.Random(0).shuffle(rows)
    items = BatchItems(load([row for _, row in rows], mask_history=True), 1, global_batch=4)
    steps = sorted([rows[n][0] for n in step] for step in items.order(0).reshape(-1, 4))
    assert steps == [[seed] * 4 for seed in range(6)]


def test_a_long_log_does_not_fill_steps_in_a_row_and_repeated_rows_stay_apart():
    examples = load(agent_log(0, 12) * 2, mask_history=True)
    order = BatchItems(examples, 1, global_batch=4).order(0).reshape(-1, 4)
    assert (order == order[:, :1] + range(4)).all()
    assert sorted(order[:, 0]) == [0, 4, 8, 12, 16, 20] != order[:, 0].tolist()


def test_other_data_keeps_its_order_and_its_fingerprint():
    shots = conversation(0, 3)["messages"]
    rows = [{"messages": shots + conversation(n, 1)["messages"]} for n in range(1, 5)]
    examples = load(
        [*rows, *rows, {"text": "A long text. " * 99}], tiny.tokenizer(), max_length=400
    )
    items = BatchItems(examples, 1)
    assert len(items) == len(examples) > 9
    assert items.fingerprint() == examples.fingerprint() and not items.has_trees


def test_a_stream_keeps_conversations_whole(tmp_path):
    path = tiny.write_rows(tmp_path / "train.json", [conversation(n, 4) for n in range(5)])
    args = DataArgument(dataset_name_or_path=path, lazy=True)
    stream = load_splits(args, template_tokenizer("qwen3"))["train"]
    steps = StreamSteps(stream, MicroBatcher(Collator(args, True, True), 2), 1, 5, lambda _: None)
    for step in steps:
        assert len(step.examples) == 8 and step.counts()[2] <= 1.05 * tree_size(step.examples)


@pytest.mark.parametrize(
    ("family", "keys"),
    [("llama", {}), ("mistral", {}), ("gpt_oss", {"recompute": True}), ("qwen3_next", {})],
)
def test_trees_give_the_stock_step(family, keys, tmp_path):
    rows = [conversation(0, 4), *agent_log(1, 3)]
    examples = load(rows, tiny.tokenizer(REWRITING), max_length=300)
    model = tiny.model(family, max_position_embeddings=512)
    keys |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "device": "cpu"}
    args = TrainingArguments(output_dir=tmp_path, learning_rate=0, max_grad_norm=0, **keys)
    args.max_steps, args.save_strategy = 1, "no"
    ours = run_step(trainer := SFTTrainer(model, args, train_dataset=examples))
    assert trainer.meter.run.computed_tokens < 0.7 * trainer.meter.run.tokens
    assert_same_step(ours, stock_step(model, list(examples)), 3e-5)


def test_a_released_checkpoint_is_told_that_its_steps_changed(job, tmp_path):
    rows = tiny.write_rows(tmp_path / "train.json", [conversation(n, 2) for n in range(4)])
    (template := tmp_path / "template.jinja").write_text(REWRITING)
    job.keys |= {"dataset_name_or_path": rows, "chat_template": template, "save_steps": 1}
    job.run(max_steps=1)
    manifest = json.loads((file := job.out / "checkpoint-1/checkpoint.json").read_text())
    (key,) = (key for key in manifest["identity"] if key.startswith("training data"))
    manifest["identity"][key] = job.record()["data"]["train"]["fingerprint"]  # the tokens alone
    file.write_text(json.dumps(manifest | {"data_rules": 1}))
    job.keys["output_dir"] = tmp_path / "unfinished"
    shutil.copytree(file.parent, tmp_path / "unfinished/checkpoint-1")
    assert "Cannot resume exactly" in job.run(status=2, max_steps=1)
    assert "corrected data" in job.run(max_steps=2, resume_from_checkpoint=True)
