"""Rows become tokens. The reference is the tokenizer's own template."""

import json

import pytest
from tokenizers.processors import TemplateProcessing

from llm.arguments import DataArgument
from llm.data import Examples, load_splits
from llm.data.templates import stop_tokens
from llm.errors import InputError
from tests import tiny

# Drops the reasoning of all replies but the last, as Qwen3's does.
REWRITING = tiny.CHATML.replace(
    "{{ m.content }}", "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
)


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


@pytest.fixture
def load(tmp_path):
    def load(rows, tokenizer, **options):
        path = tiny.write_rows(tmp_path / "train.json", rows)
        return load_splits(DataArgument(dataset_name_or_path=path, **options), tokenizer)["train"]

    return load


def spans(row, tokenizer):
    """Each supervised span's text, with the tokens that come before it."""
    tokens, on = row["input_ids"], [False, *(label != -100 for label in row["labels"]), False]
    edges = [i for i in range(len(tokens) + 1) if on[i] != on[i + 1]]
    pairs = zip(edges[::2], edges[1::2], strict=True)
    return [(tokens[:start], tokenizer.decode(tokens[start:end])) for start, end in pairs]


def replies(examples, tokenizer):
    return [text for row in examples for _, text in spans(row, tokenizer)]


def prompt(messages, tokenizer):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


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
    examples = load([{"src": "~~~~~~^^^", "tgt": "#" * 9}], tokenizer, src_length=4, max_length=8)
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
    (example,) = load([row], tokenizer, src_length=40, max_length=64)
    ((before, reply),) = spans(example, tokenizer)
    kept = 40 - len(prompt(chat("^" * 5, system="s")["messages"], tokenizer))
    assert before == prompt(chat("^" * 5 + "~" * kept, system="s")["messages"], tokenizer)
    assert reply == "#" * 24


def test_behind_a_long_system_prompt_text_and_reply_share_the_room(load):
    tokenizer = tiny.tokenizer()
    row = chat("~" * 200, "ok", system="^" * 50)
    (example,) = load([row], tokenizer, src_length=40, max_length=100)
    assert replies([example], tokenizer) == ["ok<|im_end|>"] and len(example["labels"]) == 100
    assert "^" * 50 + "<|im_end|>" in tokenizer.decode(example["input_ids"])


def test_what_the_template_leaves_out_is_not_lost_silently(load, caplog):
    row = chat("q", "a") | {"context": {"city": "Oslo"}}
    row["messages"][1]["loss"] = False
    load([row], tiny.tokenizer())
    assert "not read: city, loss" in caplog.text
    row["messages"][1]["tool_calls"] = [{"name": "f"}]
    with pytest.raises(InputError, match=r"line 1: .*tool calls"):
        load([row], tiny.tokenizer())


def test_a_row_with_no_room_for_its_reply_is_counted(load, caplog):
    rows = [chat("q", "a"), chat("~" * 200, "a") | {"id": 2}]
    summary = load(rows, tiny.tokenizer(), max_length=64).summary()
    assert (summary["rows_read"], summary["rows_kept"]) == (2, 1)
    assert sum(summary["rows_dropped"].values()) == 1
    assert "lines 2" in caplog.text and "not read: id" in caplog.text
    with pytest.raises(InputError, match="Raise max_length"):
        load(rows[1:], tiny.tokenizer(), max_length=64)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"src": "a", "tgt": ', "not valid JSON"),
        (b'"text"', "JSON object"),
        (b'{"prompt": "a"}', "Its keys: prompt"),
        (b'{"src": "a", "tgt": null}', "needs either"),
        (b'{"src": ["a"], "tgt": ["b", "c"]}', "1 turns"),
        (b'{"src": "a", "tgt": {"b": 1}}', "must be text"),
        (b'{"src": "a", "tgt": "b", "context": "c"}', "template variables"),
        (b'{"src": "\xc4\xe3\xba", "tgt": "b"}', "UTF-8"),
        (b'{"src": "\\ud800", "tgt": "b"}', "UTF-8"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "no assistant message"),
        (b'{"messages": [{"role": "gpt", "content": "a"}]}', "role 'gpt'"),
        (b'{"messages": []}', "no assistant message"),
        (b'{"a":' * 100_000, "nested too deeply"),
    ],
    ids=range(13),
)
def test_a_bad_row_is_named_by_file_and_line(line, message, tmp_path):
    (tmp_path / "train.json").write_bytes(b'{"src": "a", "tgt": "b"}\n\n' * 18 + line)
    with pytest.raises(InputError, match=rf"train.json, line 37: .*{message}"):
        load_splits(DataArgument(dataset_name_or_path=tmp_path), tiny.tokenizer())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(load, encoding, tmp_path):
    rows = [{"src": "naïve\u2028line", "tgt": "好"}] * 2
    text = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    (tmp_path / "other.txt").write_bytes(text.encode(encoding))
    args = DataArgument(dataset_name_or_path=tmp_path / "other.txt")
    assert list(load_splits(args, tiny.tokenizer())["train"]) == list(load(rows, tiny.tokenizer()))


def test_tokenized_rows_lose_their_padding_and_are_checked():
    row = {"input_ids": [0, 5, 6], "labels": [-100, 5, 6], "attention_mask": [0, 1, 1]}
    assert list(Examples.from_rows([row])) == [{"input_ids": [5, 6], "labels": [-100, 6]}]
    with pytest.raises(InputError, match="its own token"):
        Examples.from_rows([{"input_ids": [5, 6], "labels": [6, -100]}])
