"""Long chats and prompts cost in step with their size, and give the tokens of the plain method."""

import functools
import importlib.metadata
import random
from unittest import mock

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from tokenizers.processors import TemplateProcessing

from llm.arguments import DataArgument
from llm.data import long_texts
from llm.data.chat import chat_encoder, turns
from llm.data.chat.chat_encoder import ChatEncoder
from llm.data.chat.control_tokens import ControlTokens
from llm.data.chat.prompts import PromptBuilder
from llm.data.formats.rows import RowError
from llm.data.indexed import preprocessing
from llm.data.schemas.row_schema import RowSchema
from llm.errors import InputError
from tests.data.test_real_templates import CALL, TOOLS, real_tokenizer
from tests.data.test_tokenization import REWRITING
from tests.support import tiny
from tests.support.resource_limits import run_with_limits
from tests.support.rows import chat

TRL = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")
TEMPLATES = sorted(file.stem for file in TRL.glob("*.jinja") if "training" not in file.stem)
WITH_CALLS = tiny.CHATML.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_calls }}{# tools #}")
NUMBERED = tiny.CHATML.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}").replace(
    "assistant\n", "assistant {{ messages | length + 1 }}\n"
)
UNCUT = 10**7


def conversation(replies, calls=0, seed=0):
    """Each user's message gets `calls` tool calls, and then an answer. Some of these reason."""
    rng, messages = random.Random(seed), [{"role": "system", "content": "Be brief."}]
    for number in range(replies // (calls + 1)):
        messages.append({"role": "user", "content": f"Where is order {number % 10}?"})
        for _ in range(calls):
            messages.append({"role": "assistant", "content": "I look.", "tool_calls": [CALL]})
            messages.append({"role": "tool", "content": "rain", "tool_call_id": CALL["id"]})
        reasoning = "<think>\nhm\n</think>\n\n" if seed and rng.random() < 0.2 else ""
        weight = int(not seed or rng.random() < 0.8)
        messages.append({"role": "assistant", "content": f"{reasoning}Here.", "weight": weight})
    return RowSchema().read({"messages": messages, "tools": TOOLS if calls else None})


def encode(row, tokenizer, first_replies, **options):
    """Past `first_replies`, turns are built up from excerpts."""
    encoder = ChatEncoder(tokenizer, DataArgument(**{"max_length": UNCUT} | options))
    with (
        mock.patch.object(turns, "_FIRST_REPLIES", first_replies),
        mock.patch.object(chat_encoder, "_MAX_PLANNED_CHARACTERS", 0),
    ):
        (encoded,) = encoder.encode([row])
    return str(encoded) if isinstance(encoded, RowError) else encoded


@pytest.mark.parametrize("name", TEMPLATES)
def test_excerpts_give_the_tokens_of_rendering_each_reply_whole(name):
    try:
        ChatEncoder(tokenizer := real_tokenizer(name), DataArgument())
    except InputError:
        pytest.skip("this template cannot render a plain exchange")
    for row in (conversation(9, seed=1), conversation(9, calls=2, seed=2)):
        assert encode(row, tokenizer, 1) == encode(row, tokenizer, UNCUT)


@pytest.mark.parametrize("template", [WITH_CALLS, REWRITING, NUMBERED], ids=range(3))
@pytest.mark.parametrize("long_rows", ["truncate", "balance"])
def test_excerpts_are_cut_as_whole_replies_are(template, long_rows):
    tokenizer = tiny.tokenizer(template)
    row = conversation(7, calls=6) if template == WITH_CALLS else conversation(9, seed=1)
    length = len(encode(row, tokenizer, UNCUT).sequences[-1][0])
    for max_length in range(length, length // 3, -length // 13):
        options = {"max_length": max_length, "src_length": 28, "long_rows": long_rows}
        ours = encode(row, tokenizer, 1, **options)
        assert ours.sequences and ours == encode(row, tokenizer, UNCUT, **options)


def counting(tokenizer):
    """Returns the size of each text that the tokenizer is given, and of each that it renders."""
    tokenized, rendered = [], []
    kind = type(tokenizer)
    encode_plus, render = kind._encode_plus, kind.apply_chat_template

    def counted_encode(self, text, *args, **options):
        tokenized.extend(map(len, [text] if isinstance(text, str) else text))
        return encode_plus(self, text, *args, **options)

    @functools.wraps(render)
    def counted_render(*args, **options):
        rendered.append(len(text := render(*args, **options)))
        return text

    kind._encode_plus, kind.apply_chat_template = counted_encode, counted_render
    return tokenized, rendered


def work_on_chats(is_agent):
    tokenized, rendered = counting(tokenizer := tiny.tokenizer(WITH_CALLS))
    work = []
    for replies in (100, 400):
        row = conversation(replies, calls=replies - 1 if is_agent else 0)
        (encoded,) = ChatEncoder(tokenizer, DataArgument(max_length=UNCUT)).encode([row])
        work.append(sum(tokenized) + sum(rendered))
        ((tokens, supervised),) = encoded.sequences
        learned = tokenizer.decode([t for t, on in zip(tokens, supervised, strict=True) if on])
        assert learned.count("<|im_end|>") == replies and "<|im_start|>" not in learned
        assert tokens == tokenizer.encode(
            tokenizer.apply_chat_template(row.messages, tokenize=False)
        )
        del tokenized[:], rendered[:]
    return work


@pytest.mark.parametrize("is_agent", [False, True], ids=["chat", "tool calls"])
def test_800_messages_take_four_times_the_work_of_200(is_agent):
    (short, long), _ = run_with_limits(work_on_chats, is_agent)
    assert long < 4.4 * short


def work_on_cut_tool_calls():
    marks_the_last = "{{ '!' if loop.last and m.role == 'assistant' }}{{ m.content }}"
    rewriting = WITH_CALLS.replace("{{ m.content }}", marks_the_last)
    tokenized, _ = counting(tokenizer := tiny.tokenizer(rewriting))
    encoder = ChatEncoder(
        tokenizer, DataArgument(max_length=400, src_length=400, long_rows="truncate")
    )
    (short,) = encoder.encode([conversation(5, calls=4)])
    (long,) = encoder.encode([row := conversation(400, calls=399)])
    assert len(long.sequences) > 1 and long.sequences == short.sequences
    return sum(tokenized), len(tokenizer.apply_chat_template(row.messages, tokenize=False))


def test_replies_past_the_cut_are_not_rendered_one_by_one():
    (work, size), _ = run_with_limits(work_on_cut_tool_calls)
    assert work < 5 * size


def work_on_prompts(size):
    tokenized, _ = counting(tokenizer := tiny.tokenizer())
    prompter, words = (
        PromptBuilder(tokenizer, 2048, cuts=True),
        (f"order {n} is late. " for n in range(size // 16)),
    )
    text = "".join(words)[:size]
    short, long = prompter.build([RowSchema().read(chat(t, "ok")) for t in (text[:9000], text)])
    assert len(long.tokens) == 2048 and long == short
    return sum(tokenized), max(tokenized)


def test_a_prompt_of_millions_of_characters_is_cut_in_three_passes_and_in_pieces(thorough):
    size = 15_000_000 if thorough else 1_200_000
    (total, largest), _ = run_with_limits(work_on_prompts, size, memory=2**27 + 60 * size)
    assert total < 3.5 * size and largest == long_texts.PIECE_CHARACTERS


def texts():
    rng, size = random.Random(0), 6000
    return {
        "prose": (tiny.PACKAGE_DIR / "samples/chat/train.json").read_text()[:size],
        "one letter": "a" * size,
        "digits": "".join(rng.choices("0123456789", k=size)),
        "no spaces": "".join(rng.choices("学校你好😀", k=size)),
        "special tokens": "".join(rng.choices(["<|im_end|>", "<|", " ", "a", "\n"], k=size // 3)),
        "runs": "".join(rng.choice("a 0\n") * rng.randint(1, 900) for _ in range(15)),
    }


def trained(kind):
    """As Llama 3's, with digits in threes; as Llama 2's, which never splits a text; or as T5's."""
    backend = Tokenizer(models.Unigram() if kind == "unigram" else models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(split=kind == "unigram")
    if kind == "threes":
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\d{1,3}| ?\w+|\s+(?!\S)"), "isolated")
    options = {"vocab_size": 300, "special_tokens": ["?", "<|im_end|>"], "show_progress": False}
    trainer = trainers.BpeTrainer(**options, max_token_length=8)
    if kind == "unigram":
        trainer = trainers.UnigramTrainer(**options, unk_token="?")
    backend.train_from_iterator([text[:500] for text in texts().values()], trainer)
    return lambda text: backend.encode(text).ids


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(long_texts, "PIECE_CHARACTERS", 1024)
    monkeypatch.setattr(long_texts, "_OVERLAP", 256)


@pytest.mark.parametrize("kind", ["bytes", "threes", "unsplit", "unigram"])
def test_pieces_give_the_tokens_of_the_whole_text(kind, small_pieces):
    encode = long_texts.plain_encoder(tiny.tokenizer()) if kind == "bytes" else trained(kind)
    for name, text in texts().items():
        counted = mock.Mock(side_effect=encode)
        assert long_texts.encode_in_pieces(counted, text) == encode(text), name
        largest = max(len(call.args[0]) for call in counted.call_args_list)
        assert largest <= 2048 or (kind == "unigram" and name != "prose"), name


def test_tokens_that_depend_on_far_text_are_still_right(small_pieces):
    def encode(text):
        return [ord(letter) + ("!" in text[at : at + 400]) for at, letter in enumerate(text)]

    text = "abc" * 350 + "!" + "abc" * 700
    assert long_texts.encode_in_pieces(encode, text) == encode(text)


def test_a_long_document_is_preprocessed_with_its_special_tokens(
    small_pieces, tokenizer, monkeypatch
):
    monkeypatch.setattr(preprocessing, "PIECE_CHARACTERS", long_texts.PIECE_CHARACTERS)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<|im_start|> $A <|im_end|>", special_tokens=[("<|im_start|>", 1), ("<|im_end|>", 2)]
    )
    documents = ["short", texts()["prose"], ""]
    with mock.patch.object(
        preprocessing, "encode_in_pieces", wraps=long_texts.encode_in_pieces
    ) as in_pieces:
        found = preprocessing._documents(tokenizer, ControlTokens(tokenizer), documents)
        assert found == tokenizer(documents)["input_ids"]
    assert in_pieces.call_count == 1
