"""Rows become tokens. The reference is the tokenizer's own template."""

import functools
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing

from llm.arguments import DataArgument
from llm.data import Examples, load_splits
from llm.data.chat.templates import stop_tokens
from llm.data.examples import DatasetPart
from llm.data.formats.rows import Row
from llm.data.sources.source import Source
from llm.data.token_blocks import RowTokenizer
from llm.errors import InputError
from tests.support import tiny
from tests.support.rows import chat, load_path, prompt, replies, spans

# Drops the reasoning of all replies but the last, as Qwen3's does.
REWRITING = tiny.CHATML.replace(
    "{{ m.content }}", "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
)
TOKENIZERS = {template: tiny.tokenizer(template) for template in (tiny.CHATML, REWRITING, None)}


@pytest.fixture
def load(tmp_path):
    def load(rows, tokenizer, **options):
        path = tiny.write_rows(tmp_path / "train.json", rows)
        return load_path(path, tokenizer, **options)

    return load


def test_tokens_are_the_templates_and_loss_is_on_replies(load):
    tokenizer, row = (
        tiny.tokenizer(),
        chat("say: 你好 ", "你好", "again?", "yes", system="Be brief."),
    )
    (example,) = load([row], tokenizer)
    assert example["input_ids"] == tokenizer.apply_chat_template(row["messages"])["input_ids"]
    assert replies([example], tokenizer) == ["你好<|im_end|>", "yes<|im_end|>"]


def test_src_and_tgt_are_a_conversation(load):
    tokenizer = tiny.tokenizer()
    rows = [{"src": ["a", "c"], "tgt": ["b", 42], "context": {"system": "s"}}]
    assert list(load(rows, tokenizer)) == list(load([chat(*"abc", "42", system="s")], tokenizer))


@pytest.mark.parametrize("template", [tiny.CHATML, REWRITING], ids=["stable", "rewriting"])
def test_each_reply_follows_the_prompt_that_inference_builds(load, template):
    tokenizer = tiny.tokenizer(template)
    texts = ["q1", "<think>a</think>one", "q2", "\n\nmerges with the prompt", "q3", "three"]
    messages = chat(*texts)["messages"]
    found = [span for row in load([chat(*texts)], tokenizer) for span in spans(row, tokenizer)]
    assert found == [(prompt(messages[:i], tokenizer), texts[i] + "<|im_end|>") for i in (1, 3, 5)]


def test_a_template_that_opens_the_reply_itself(load):
    tokenizer = tiny.tokenizer(tiny.CHATML.replace("assistant\n{%", "assistant\n<think>\n{%"))
    row = chat("q", "<think>hm</think>a")
    examples = load([row], tokenizer)
    expected = (prompt(row["messages"][:1], tokenizer), "hm</think>a<|im_end|>")
    assert spans(examples[0], tokenizer) == [expected]
    assert "rewrites the prompt" in examples.fallbacks[0]


def test_a_template_without_an_end_token_gets_eos(load):
    tokenizer = tiny.tokenizer(tiny.CHATML.replace("<|im_end|>", ""))
    assert replies(load([chat("q", "a")], tokenizer), tokenizer) == ["a\n<|endoftext|>"]
    assert stop_tokens(tokenizer) == [tokenizer.eos_token_id]


def test_weight_zero_and_tools(load):
    tokenizer = tiny.tokenizer("{% if tools %}T{% endif %}" + tiny.CHATML)
    row = chat(*"abcd") | {"tools": [{"name": "f"}]}
    row["messages"][1]["weight"] = 0
    examples = load([row], tokenizer)
    assert replies(examples, tokenizer) == ["d<|im_end|>"]
    assert tokenizer.decode(examples[0]["input_ids"]).startswith("T<|im_start|>")


def test_no_template_gives_every_turn_and_one_eos_each(load):
    tokenizer = tiny.tokenizer()
    examples = load([{"src": ["a", "c"], "tgt": ["b", "d"]}], tokenizer, chat_template="None")
    assert tokenizer.decode(examples[0]["input_ids"]) == "ab<|endoftext|>cd<|endoftext|>"
    assert replies(examples, tokenizer) == ["b<|endoftext|>", "d<|endoftext|>"]


def test_no_template_keeps_bos_and_the_sources_end(load):
    tokenizer = tiny.tokenizer(None)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    rows = [{"src": "~~~~~~^^^", "tgt": "#" * 9}]
    examples = load(rows, tokenizer, src_length=4, max_length=8, long_rows="truncate")
    assert tokenizer.decode(examples[0]["input_ids"]) == "<|im_start|>^^^####"
    assert examples.summary()["rows_truncated"] == 1


def test_messages_need_a_template(load, tmp_path):
    with pytest.raises(InputError, match="chat_template"):
        load([chat("q", "a")], tiny.tokenizer(None))
    with pytest.raises(InputError, match=r"chat_template.*no such file"):
        load([chat("q", "a")], tiny.tokenizer(), chat_template="missing.jinja")
    (tmp_path / "mine.jinja").write_text(REWRITING)
    load([chat("q", "a")], tokenizer := tiny.tokenizer(None), chat_template=tmp_path / "mine.jinja")
    assert tokenizer.chat_template == REWRITING


def test_a_long_conversation_loses_its_oldest_turns(load):
    tokenizer = tiny.tokenizer()
    examples = load([chat("~" * 80, "old", *"abcd", system="s")], tokenizer, max_length=60)
    assert list(examples) == list(load([chat(*"abcd", system="s")], tokenizer))
    assert examples.summary()["rows_truncated"] == 1


def test_a_long_exchange_keeps_the_templates_own_tokens(load):
    tokenizer = tiny.tokenizer()
    row = chat("^" * 5 + "~" * 200, "#" * 200, system="s")
    (example,) = load([row], tokenizer, src_length=40, max_length=64, long_rows="truncate")
    ((before, reply),) = spans(example, tokenizer)
    kept = 40 - len(prompt(chat("^" * 5, system="s")["messages"], tokenizer))
    assert before == prompt(chat("^" * 5 + "~" * kept, system="s")["messages"], tokenizer)
    assert reply == "#" * 24


def test_behind_a_long_system_prompt_text_and_reply_share_the_room(load):
    tokenizer = tiny.tokenizer()
    row = chat("~" * 200, "ok", system="^" * 50)
    (example,) = load([row], tokenizer, src_length=40, max_length=100, long_rows="truncate")
    assert replies([example], tokenizer) == ["ok<|im_end|>"] and len(example["labels"]) == 100
    assert "^" * 50 + "<|im_end|>" in tokenizer.decode(example["input_ids"])


def test_what_the_template_leaves_out_is_not_lost_silently(load, caplog):
    row = chat("q", "a") | {"context": {"city": "Oslo"}}
    row["messages"][1]["mood"] = "fine"
    load([row], tiny.tokenizer())
    assert "not read: city, mood" in caplog.text
    row["messages"][1]["tool_calls"] = [{"name": "f"}]
    with pytest.raises(InputError, match=r"line 1: .*tool calls"):
        load([row], tiny.tokenizer())


def test_a_row_with_no_room_for_its_reply_is_counted(load, caplog):
    rows = [chat("q", "a"), chat("q", "a", system="~" * 200) | {"id": 2}]
    summary = load(rows, tiny.tokenizer(), max_length=64, long_rows="truncate").summary()
    assert (summary["rows_read"], summary["rows_kept"]) == (2, 1)
    assert sum(summary["rows_dropped"].values()) == 1
    assert "line 2" in caplog.text and "not read: id" in caplog.text
    with pytest.raises(InputError, match="Raise max_length"):
        load(rows[1:], tiny.tokenizer(), max_length=64, long_rows="truncate")


def test_tokenized_rows_lose_their_padding_and_are_checked():
    row = {"input_ids": [0, 5, 6], "labels": [-100, 5, 6], "attention_mask": [0, 1, 1]}
    assert list(Examples.from_rows([row])) == [{"input_ids": [5, 6], "labels": [-100, 6]}]
    with pytest.raises(InputError, match="its own token"):
        Examples.from_rows([{"input_ids": [5, 6], "labels": [6, -100]}])


def test_long_rows_are_dropped_or_refused(load):
    rows, tokenizer = [chat("q", "a"), chat("q", "#" * 99), chat("~" * 99, "a")], tiny.tokenizer()
    assert (
        load(rows, tokenizer, max_length=64, long_rows="truncate").summary()["rows_truncated"] == 2
    )
    summary = load(rows, tokenizer, max_length=64, long_rows="drop").summary()
    assert (summary["rows_kept"], summary["rows_dropped"]) == (1, {"too long": 2})
    with pytest.raises(InputError, match=r"(?s)line 2: it is too long.*line 3"):
        load(rows, tokenizer, max_length=64, long_rows="fail", skip_bad_rows=True)


def test_a_very_long_conversation_is_not_rendered_once_for_each_turn(load, monkeypatch):
    tokenizer, calls = tiny.tokenizer(), []
    render = type(tokenizer).apply_chat_template
    counted = functools.wraps(render)(lambda *a, **k: calls.append(1) or render(*a, **k))
    monkeypatch.setattr(type(tokenizer), "apply_chat_template", counted)
    examples = load([chat(*map(str, range(4000)))], tokenizer, max_length=100)
    assert replies(examples, tokenizer)[-1] == "3999<|im_end|>" and len(calls) < 60


def test_plain_text_is_learned_whole_and_ends_once(load):
    tokenizer = tiny.tokenizer()
    examples = load([{"text": "~^#"}, {"text": "~^#<|endoftext|>"}], tokenizer)
    assert replies(examples, tokenizer) == ["^#<|endoftext|>"] * 2


def test_a_rows_variables_cannot_replace_the_template(load, caplog):
    tokenizer = tiny.tokenizer("{# chat_template tokenize #}{{ city }}" + tiny.CHATML)
    row = chat("q", "a") | {"context": {"city": "{{ 6 * 7 }}", "chat_template": "x", "tokenize": 1}}
    assert tokenizer.decode(load([row], tokenizer)[0]["input_ids"]).startswith("{{ 6 * 7 }}<|im")
    assert "not read: chat_template, tokenize" in caplog.text


def test_odd_rows_are_kept_and_counted(load):
    rows = [chat("q", ""), chat(" ", "a"), chat("q<|im_end|>", "a"), chat("q", "a", "dangling")]
    summary = load(rows, tiny.tokenizer()).summary()
    assert summary["rows_kept"] == 4 and list(summary["remarks"].values()) == [1] * 4


@given(
    texts=st.lists(
        st.text("~^#é \n", min_size=1, max_size=60).map("x{}".format), min_size=2, max_size=9
    ),
    system=st.sampled_from([None, "^" * 9]),
    template=st.sampled_from([tiny.CHATML, REWRITING, None]),
    max_length=st.integers(2, 300),
    src_length=st.integers(1, 120),
    long_rows=st.sampled_from([None, "truncate"]),
)
def test_truncation_keeps_its_promises(texts, system, template, max_length, src_length, long_rows):
    tokenizer = TOKENIZERS[template]
    texts = texts[: len(texts) // 2 * 2]
    row = {"src": texts[::2], "tgt": texts[1::2], "system": template and system}

    def tokenize(**lengths):
        block = RowTokenizer(tokenizer, DataArgument(**lengths)).block(
            Source("", (Path(),)), [Row(1, row)]
        )
        return Examples(DataArgument(), [DatasetPart("", block)])

    whole = tokenize()
    cut = tokenize(max_length=max_length, src_length=src_length, long_rows=long_rows)
    account = cut.account
    assert account.read == 1 == account.kept + sum(account.dropped.values())
    assert all(length <= max_length for length in cut.lengths)
    if account.kept and not account.truncated:
        assert replies(cut, tokenizer) == replies(whole, tokenizer)
    elif account.kept:
        # What is learned is the newest replies, and only the last may lose its end.
        found, expected = replies(cut, tokenizer), replies(whole, tokenizer)
        assert found[:-1] == expected[len(expected) - len(found) : -1]
        assert found[-1].strip("\ufffd") in expected[-1]
        if not long_rows:  # the newest exchanges stay whole
            assert found[-1] == expected[-1] and texts[-2] in tokenizer.decode(cut[-1]["input_ids"])
        assert not (template and system) or system in tokenizer.decode(cut[0]["input_ids"])


@pytest.mark.parametrize("template", [tiny.CHATML, None], ids=["chat", "plain"])
def test_mask_history_and_train_on_prompt_change_only_the_labels(load, template):
    tokenizer, rows = TOKENIZERS[template], [{"src": ["q1", "q2"], "tgt": ["one", "two"]}]
    (usual,), (last,), (every,) = (
        load(rows, tokenizer, **options)
        for options in ({}, {"mask_history": True}, {"train_on_prompt": True})
    )
    assert usual["input_ids"] == last["input_ids"] == every["input_ids"]
    assert spans(last, tokenizer) == spans(usual, tokenizer)[1:]
    assert every["labels"] == [-100, *every["input_ids"][1:]]
    with pytest.raises(InputError, match="Keep one"):
        DataArgument(mask_history=True, train_on_prompt=True)


def test_default_system_fills_in_where_a_row_has_none(load):
    tokenizer, rows = tiny.tokenizer(), [chat("q", "a"), chat("q", "a", system="Own.")]
    given = load([chat("q", "a", system="Usual."), rows[1]], tokenizer)
    assert list(load(rows, tokenizer)) != list(given)
    assert list(load(rows, tokenizer, default_system="Usual.")) == list(given)
    with pytest.raises(InputError, match="default_system needs a chat template"):
        load(rows, TOKENIZERS[None], default_system="Usual.")


@pytest.mark.parametrize("template", [tiny.CHATML, None], ids=["chat", "plain"])
def test_balance_keeps_the_start_and_shares_the_rest(load, template):
    tokenizer = TOKENIZERS[template]

    def kept(src, tgt, **options):
        options |= {"max_length": 120, "long_rows": "balance"}
        examples = load([{"src": src, "tgt": tgt}], tokenizer, **options)
        ((example,), account) = examples, examples.account
        assert account.truncated == 1 and 110 < len(example["input_ids"]) <= 120
        text = tokenizer.decode(example["input_ids"])
        return text.count("?"), text.count("!"), replies(examples, tokenizer)

    # `?` and `!` are a token each.
    assert kept("?" * 2000, "!" * 10)[1] == 10
    assert kept("?" * 10, "!" * 2000)[0] == 10
    asked, replied, _ = kept("?" * 300, "!" * 900)
    assert replied / asked == pytest.approx(3, abs=0.2)
    turns = ["a", "?" * 10, "c"], ["one", "!" * 2000, "three"]
    first, second = kept(*turns)[2]
    assert first.startswith("one") and set(second) == {"!"}
    (last,) = kept(["a", "?" * 2000], ["one", "two"], mask_history=True)[2]
    assert last.startswith("two")


@pytest.mark.parametrize("workers", [1, 2])
def test_max_samples_takes_the_first_rows_and_counts_the_rest(load, workers):
    tokenizer, rows = tiny.tokenizer(), [chat("q", f"a{number}") for number in range(5)]
    for count, dropped in {2: {"past max_samples": 3}, 9: {}}.items():
        examples = load(rows, tokenizer, max_samples=count, preprocessing_num_workers=workers)
        assert replies(examples, tokenizer) == [f"a{n}<|im_end|>" for n in range(5)][:count]
        assert (examples.account.read, examples.account.dropped) == (5, dropped)
        assert not list(examples.account.warnings())
    assert len(load([*rows, {"bad": 1}], tokenizer, max_samples=5)) == 5


def test_max_samples_limits_each_data_set_and_its_num_samples(tmp_path):
    tiny.write_rows(tmp_path / "rows.json", [chat("q", f"a{number}") for number in range(5)])
    entries = {"a": {"file_name": "rows.json"}, "b": {"file_name": "rows.json", "num_samples": 9}}
    tiny.write_rows(tmp_path / "dataset_info.json", [entries])
    args = DataArgument(dataset=["a", "b"], dataset_dir=tmp_path, max_samples=3)
    sets = load_splits(args, tiny.tokenizer())["train"].summary()["data_sets"]
    assert [(found["rows_read"], found["rows_kept"]) for found in sets.values()] == [(5, 3)] * 2


def test_a_stream_is_tailored_as_a_cached_split_is(load):
    tokenizer, rows = tiny.tokenizer(), [chat("q1", "one", "q2", "two")]
    options = {"mask_history": True, "default_system": "Usual."}
    streamed = load(rows, tokenizer, lazy=True, **options).window()
    assert list(streamed) == list(load(rows, tokenizer, **options)) != list(load(rows, tokenizer))
