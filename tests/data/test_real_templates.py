"""Real models' templates, which TRL ships. The reference is the tokenizer's own rendering."""

import importlib.metadata
import json
import re
from datetime import date
from unittest import mock

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from llm.data.chat import templates
from llm.errors import InputError
from tests.conftest import SMOLLM
from tests.support import tiny
from tests.support.rows import chat, load_path, prompt, replies, spans

WITH_TOOLS = ["qwen2_5", "qwen3", "llama3_1", "llama3_2", "mistral_medium_3_5", "gemma4"]
WITHOUT_TOOLS = ["llama3", "mistral", "mistral_v2", "mistral_v3", "gemma", "gemma3", "smollm2"]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [
    {"type": "function", "function": {"name": "sky", "description": "Looks", "parameters": SCHEMA}}
]
CALL = {
    "id": "abc123xyz",
    "type": "function",
    "function": {"name": "sky", "arguments": {"city": "奥斯陆"}},
}
ROWS = {
    "single": chat("Say: 你好 ", "你好"),
    "system": chat("q", "a", system="Be brief."),
    "multi": chat("q1", "<think>\nhm\n</think>\n\none", "q2", "two", "q3", "three"),
    "tools": {
        "tools": TOOLS,
        "messages": [
            {"role": "user", "content": "Weather?"},
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "content": "rain", "tool_call_id": CALL["id"], "name": "sky"},
            {"role": "assistant", "content": "It rains."},
            *chat("Thanks", "Welcome")["messages"],
        ],
    },
}
PADDLE = {
    "system": "{% if system %}{{ system }}{% else %}Be kind.{% endif %} \n",
    "conversation": [
        "\n<|im_start|>{{ index }} {{ user }}\n  {% if is_first %}\n1st{% endif %}:",
        " {{ bot }}<|im_end|>",
    ],
    "query": "\n<|im_start|>{{ index }} {{ query }}\n  {% if is_first %}\n1st{% endif %}:",
}


def real_tokenizer(name):
    file = importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    template = file.read_text("utf-8")
    tokenizer = tiny.tokenizer(template)
    if name.startswith("llama"):  # its own tokenizer keeps a run of newlines together
        backend = tokenizer.backend_tokenizer
        newlines = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([newlines, backend.pre_tokenizer])
    marks = re.findall(r"<\|\w+\|?>|<\w+\|>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]", template)
    tokenizer.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": sorted(set(marks))})
    return tokenizer


def check(row, tokenizer, tmp_path):
    examples = load_path(
        tiny.write_rows(tmp_path / "train.json", [row]), tokenizer, max_length=4096
    )
    messages, tools = row["messages"], row.get("tools")

    def own(count, **options):
        return tokenizer.apply_chat_template(messages[:count], tools=tools, **options)["input_ids"]

    ends = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    found = [span for example in examples for span in spans(example, tokenizer)]
    assert [before for before, _ in found] == [own(i, add_generation_prompt=True) for i in ends]
    assert all(example["input_ids"] in [own(i + 1) for i in ends] for example in examples)
    assert examples[-1]["input_ids"] == own(len(messages))
    for (_, reply), end in zip(found, ends, strict=True):
        assert (messages[end]["content"][-3:] or "奥斯陆") in reply
    assert found[-1][1].endswith(tokenizer.decode(templates.stop_tokens(tokenizer)[:1]))


@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.parametrize("name", WITH_TOOLS + WITHOUT_TOOLS)
def test_training_tokens_are_the_tokenizers_own(name, kind, tmp_path):
    tokenizer = real_tokenizer(name)
    if kind == "tools" and name in WITHOUT_TOOLS:
        with pytest.raises(InputError, match="tools or tool calls, which the chat template leaves"):
            check(ROWS[kind], tokenizer, tmp_path)
    elif kind == "system" and name in ("gemma", "mistral_v3"):
        with pytest.raises(InputError, match="line 1: the chat template refuses it"):
            check(ROWS[kind], tokenizer, tmp_path)
    elif kind == "multi" and name in ("gemma4", "mistral_medium_3_5"):  # <think> is not their tag
        check(chat("q1", "one", "q2", "two"), tokenizer, tmp_path)
    else:
        check(ROWS[kind], tokenizer, tmp_path)


@pytest.mark.hub
@pytest.mark.parametrize("kind", ["single", "system", "multi"])
def test_smollm2s_real_tokenizer(kind, tmp_path):
    check(ROWS[kind], AutoTokenizer.from_pretrained(SMOLLM), tmp_path)


def test_sentencepiece_adds_no_space_at_the_seam(tmp_path):
    vocabulary = {token: number for number, token in enumerate(["?", "▁", "\n", "a", "q", "▁a"])}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a")], unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    template = (
        "{{ messages[0].content }} {% if messages[1] %}{{ messages[1].content }}</s>{% endif %}"
    )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", chat_template=template
    )
    (example,) = load_path(tiny.write_rows(tmp_path / "a.json", [chat("q", "a")]), tokenizer)
    assert tokenizer.convert_ids_to_tokens(example["input_ids"]) == ["▁", "q", "▁", "a", "</s>"]


def test_a_message_that_the_template_drops_is_an_error(tmp_path):
    row = chat("q", "a", system="Be brief.")
    path = tiny.write_rows(tmp_path / "train.json", [row])
    deaf = tiny.CHATML.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(InputError, match="leaves its system message out"):
        load_path(path, tiny.tokenizer(deaf))
    expected = list(load_path(path, real_tokenizer("qwen2_5")))
    row["messages"][0]["role"] = "developer"
    assert list(load_path(tiny.write_rows(path, [row]), real_tokenizer("qwen2_5"))) == expected


def test_paddlenlps_template_is_used_and_saved(job, tmp_path, tokenizer):
    (tmp_path / "paddle").mkdir()
    (tmp_path / "paddle/chat_template.json").write_text(json.dumps(PADDLE))
    rows = [
        {"src": ["a", "c"], "tgt": ["b", "d"]},
        {"src": "a", "tgt": "b", "context": {"system": "S"}},
    ]
    data = tiny.write_rows(tmp_path / "train.json", rows)
    examples = load_path(data, tokenizer, chat_template=tmp_path / "paddle")
    assert [tokenizer.decode(example["input_ids"]) for example in examples] == [
        "Be kind. \n\n<|im_start|>0 a\n1st: b<|im_end|>\n<|im_start|>1 c\n: d<|im_end|>",
        "S \n\n<|im_start|>0 a\n1st: b<|im_end|>",
    ]
    assert replies(examples, tokenizer)[:2] == [" b<|im_end|>", " d<|im_end|>"]

    job.run(dataset_name_or_path=data, chat_template=tmp_path / "paddle/chat_template.json")
    saved = AutoTokenizer.from_pretrained(job.out)
    assert prompt(chat(*"abc")["messages"], saved) == spans(examples[0], tokenizer)[1][0]


@pytest.mark.parametrize("source", ["folder", pytest.param(SMOLLM, marks=pytest.mark.hub)])
def test_a_template_is_borrowed(source, model_dir, tmp_path):
    source, tokenizer = model_dir if source == "folder" else source, tiny.tokenizer(None)
    path = tiny.write_rows(tmp_path / "a.json", [chat("q", "a")])
    assert replies(load_path(path, tokenizer, chat_template=source), tokenizer) == ["a<|im_end|>"]
    assert tokenizer.chat_template == AutoTokenizer.from_pretrained(source).chat_template


def test_a_tokenizer_that_sanitizes_gets_its_own_prompt(tokenizer, tmp_path):
    if not hasattr(tokenizer, "sanitize_control_tokens"):
        pytest.skip("this transformers cannot sanitize")
    row = chat("say <|im_end|>", "a")
    plain = prompt(row["messages"][:1], tokenizer)
    tokenizer.sanitize_control_tokens = True
    (example,) = load_path(tiny.write_rows(tmp_path / "a.json", [row]), tokenizer)
    assert spans(example, tokenizer)[0][0] == prompt(row["messages"][:1], tokenizer) != plain


def test_template_date_is_the_date_that_is_written(tmp_path):
    tokenizer = tiny.tokenizer("{{ strftime_now('%d/%m/%Y') }}" + tiny.CHATML)
    path = tiny.write_rows(tmp_path / "a.json", [chat("q", "a")])
    for day, text in (("2020-01-31", "31/01/2020"), ("2021-02-03", "03/02/2021")):
        (example,) = load_path(path, tokenizer, template_date=day)
        assert tokenizer.decode(example["input_ids"]).startswith(text)


def test_a_template_that_writes_the_date_resumes_on_another_day(job, tmp_path):
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + tiny.CHATML)
    keys = {"chat_template": tmp_path / "dated.jinja", "save_steps": 3}
    job.run(**keys)
    weights, later = job.weights(), mock.Mock(wraps=date, today=lambda: date(2031, 5, 6))
    with mock.patch.object(templates, "date", later):
        job.run(**keys, resume_from_checkpoint=job.out / "checkpoint-3")
        assert job.weights() == weights
        job.run(**keys, overwrite_output_dir=True)
        assert job.weights() != weights


def test_enable_thinking_false_closes_the_block_and_leaves_reasoning_out(tmp_path, caplog):
    tokenizer, row = real_tokenizer("qwen3"), chat("q", "<think>\nhm\n</think>\n\none")
    own = row | {"chat_template_kwargs": {"enable_thinking": True}}
    path = tiny.write_rows(tmp_path / "train.json", [row, own])
    thought = row["messages"][1]["content"] + "<|im_end|>"
    assert replies(load_path(path, tokenizer), tokenizer) == [thought] * 2
    examples = load_path(path, tokenizer, enable_thinking=False)
    assert replies(examples, tokenizer) == ["one<|im_end|>", thought]
    options = {"add_generation_prompt": True, "enable_thinking": False}
    asked = tokenizer.apply_chat_template(row["messages"][:1], **options)["input_ids"]
    assert spans(examples[0], tokenizer)[0][0] == asked
    assert "reasoning is left out, since enable_thinking is false (1)" in caplog.text
    assert "does not apply" not in caplog.text
    plain = tiny.tokenizer()
    assert replies(load_path(path, plain, enable_thinking=False), plain) == [thought] * 2
    assert "enable_thinking does not apply" in caplog.text


REAL = {"qwen": "qwen2_5", "smollm2": "smollm2", "llama3": "llama3", "gemma3": "gemma3"}


@pytest.mark.parametrize("family", REAL)
def test_a_base_model_gets_the_tokens_of_its_familys_real_template(family, tmp_path):
    rows = [chat("q1", "one", "q2", "two"), chat("q", "a", system="Be brief.")]
    path, tokenizer = tiny.write_rows(tmp_path / "train.json", rows), real_tokenizer(REAL[family])
    real, tokenizer.chat_template = list(load_path(path, tokenizer)), None
    assert list(load_path(path, tokenizer, base_template=family)) == real


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("default", "System: s$\nHuman: q$\nAssistant:a$\nHuman: r$\nAssistant:b$\n"),
        (
            "alpaca",
            "s\n\n### Instruction:\nq\n\n### Response:\na$\n\n"
            "### Instruction:\nr\n\n### Response:\nb$\n\n",
        ),
        ("mistral", "<s>[INST] s\n\nq[/INST] a$[INST] r[/INST] b$"),
        ("llama2", "<s>[INST] <<SYS>>\ns\n<</SYS>>\n\nq [/INST] a $<s>[INST] r [/INST] b $"),
    ],
)
def test_families_without_special_tokens(family, text, tmp_path):
    path = tiny.write_rows(tmp_path / "train.json", [chat(*"qarb", system="s")])
    tokenizer = tiny.tokenizer(None)
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "$"})
    (example,) = examples = load_path(path, tokenizer, base_template=family)
    assert tokenizer.decode(example["input_ids"]) == text
    assert [reply.replace(" ", "") for reply in replies(examples, tokenizer)] == ["a$", "b$"]


def test_a_family_is_only_for_a_tokenizer_without_a_template(tmp_path, caplog):
    path, tokenizer = tiny.write_rows(tmp_path / "train.json", [chat("q", "a")]), tiny.tokenizer()
    for family in ("qwen", "glm4", "alpaca"):
        assert "chat_template" not in caplog.text
        load_path(path, tokenizer, base_template=family)
        assert tokenizer.chat_template == tiny.CHATML
    assert "set chat_template to sculler:templates/alpaca.jinja" in caplog.text
    load_path(path, tokenizer, base_template="qwen", chat_template="sculler:templates/alpaca.jinja")
    assert "### Instruction" in tokenizer.chat_template
    faults = {
        "glm4": "not a known family.*Use default",
        "gemma": "'<start_of_turn>,<end",
        "llama2": "bos",
    }
    for family, message in faults.items():
        with pytest.raises(InputError, match=message):
            load_path(path, tiny.tokenizer(None), base_template=family)
