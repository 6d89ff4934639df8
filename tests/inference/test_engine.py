"""The generation and scoring engine, against transformers' `generate` and plain forward passes."""

import functools
import random
from collections import Counter

import pytest
import torch
from peft import PrefixTuningConfig, get_peft_model

from llm.arguments import GenerateArgument
from llm.data.chat.prompts import Prompt
from llm.errors import InputError, ScullerError
from llm.inference import Predictor
from llm.inference.engine import Engine
from llm.inference.scoring import ScoringRequest, score_continuations
from tests.support import tiny
from tests.support.stock import with_lora

PROMPTS = [row["input_ids"][: 45 + 9 * n] for n, row in enumerate(tiny.token_rows())]
PROMPTS[3:3] = [PROMPTS[0]]
PLAIN = tiny.tokenizer(None)
ENDS = list(range(0, tiny.VOCABULARY, 11))  # so many that replies end at different times
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
LONG = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 70}
LONG |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 4.0}


def untied(family="llama", **changes):
    """With tied embeddings, a random model only repeats its last token."""
    return tiny.model(family, tie_word_embeddings=False, **changes)


def with_prefix(model):
    return get_peft_model(model, PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5))


MODELS = {family: lambda family=family: untied(family) for family in tiny.CONFIGS}
MODELS |= {
    "lora": lambda: with_lora(untied("qwen2")),
    "dora": lambda: with_lora(untied(), use_dora=True),
    "prefix": lambda: with_prefix(untied()),
    "bloom-prefix": lambda: with_prefix(untied("bloom")),
    "dynamic": lambda: untied(rope_parameters=DYNAMIC, max_position_embeddings=70),
    "longrope": lambda: untied(rope_parameters=LONG, max_position_embeddings=280),
}


def stock_reply(model, prompt, most=20, **options):
    tokens = torch.tensor([prompt], device=model.device)
    options |= {"attention_mask": torch.ones_like(tokens), "max_new_tokens": most}
    return model.eval().generate(input_ids=tokens, **options)[0, len(prompt) :].tolist()


def replies(model, prompts=PROMPTS, batch_size=3, fast_path=True, **keys):
    args = GenerateArgument(**{"max_new_tokens": 20} | keys)
    predictor = Predictor(model, PLAIN, args, batch_size=batch_size, fast_path=fast_path)
    return predictor.complete([Prompt(prompt) for prompt in prompts]), predictor.engine.usage


@torch.no_grad()
def stock_score(model, prompt, continuation):
    tokens = torch.tensor([prompt + continuation], device=model.device)
    logits = model.eval()(input_ids=tokens[:, :-1], attention_mask=torch.ones_like(tokens[:, 1:]))
    logs = logits.logits[0, -len(continuation) :].float().log_softmax(-1)
    return logs[range(len(continuation)), continuation].sum().item()


def scores(engine, asked):
    found = {}
    score_continuations(engine, asked, found.__setitem__)
    return [found[number] for number in range(len(asked))]


@pytest.mark.parametrize("name", MODELS)
def test_greedy_replies_equal_generates_at_any_batch_size(name):
    model = MODELS[name]()
    model.generation_config.eos_token_id = ENDS
    expected = [stock_reply(MODELS[name](), prompt, eos_token_id=ENDS) for prompt in PROMPTS]
    for size in (1, 3):
        assert [reply.tokens for reply in replies(model.train(), batch_size=size)[0]] == expected
    assert model.training


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2", "prefix"])
def test_so_do_those_without_the_fast_path(name):
    model = MODELS[name]()
    model.generation_config.update(eos_token_id=ENDS, repetition_penalty=1.3)
    found, _ = replies(model, fast_path=False)
    assert [reply.tokens for reply in found] == [stock_reply(model, prompt) for prompt in PROMPTS]


@pytest.mark.parametrize("name", MODELS)
def test_scores_equal_plain_forward_passes_at_any_batch_size(name):
    asked = [
        ScoringRequest(prompt, [[7], [9], [7, 8, 9], [7, 8, 5], [300] * 12]) for prompt in PROMPTS
    ]
    build = MODELS[name] if name == "dynamic" else functools.cache(MODELS[name])
    expected = [[stock_score(build(), q.prompt, c) for c in q.continuations] for q in asked]
    for size in (1, 7):
        found = scores(Engine.of(build(), size), asked)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_rows_that_leave_the_fast_path_are_recorded(caplog):
    predictor = Predictor(MODELS["dynamic"](), PLAIN, GenerateArgument(max_new_tokens=20))
    predictor.complete([Prompt(prompt) for prompt in PROMPTS])
    (fallback,) = predictor.engine.runner.fallbacks
    assert "its own `generate`" in fallback and caplog.text.count(fallback) == 1


def test_a_header_and_each_question_are_computed_once():
    header, questions = PROMPTS[0][:40], [[3 + n] * 30 for n in range(9)]
    engine = Engine.of(untied(), 4)
    scores(engine, [ScoringRequest(header + question, [[5], [6], [7]]) for question in questions])
    assert engine.usage.computed_tokens == 40 + 9 * 30
    scores(
        engine, [ScoringRequest(header + question, [[5, 5], [6, 6]]) for question in questions[:1]]
    )
    assert engine.usage.computed_tokens == 40 + 9 * 30 + 2 * 31  # too short to be worth sharing
    before = engine.usage.computed_tokens
    scores(engine, [ScoringRequest(header + questions[0], [[5, 5], [6, 6], [7, 7]])])
    assert engine.usage.computed_tokens - before == 30 + 3


def test_a_finished_row_costs_nothing_and_its_place_is_filled():
    model, rng = untied(), random.Random(0)
    model.generation_config.eos_token_id = ENDS
    prompts = [[3 + n, *rng.choices(range(500), k=n)] for n in range(24)]
    widths = []
    model.lm_head.register_forward_hook(lambda _, x, __: widths.append(len(x[0])))
    found, usage = replies(model, prompts, batch_size=4)
    lengths = [len(reply.tokens) for reply in found]
    assert len(set(lengths)) > 5 and usage.generated_tokens == sum(lengths) == sum(widths)
    assert usage.computed_tokens == sum(map(len, prompts)) + sum(lengths) - len(prompts)
    assert widths == sorted(widths, reverse=True) and widths[0] == 4


def test_a_long_reply_outgrows_its_slot_and_ends_at_the_last_position():
    model = untied("gpt2", n_positions=400, initializer_range=0.3)
    model.generation_config.eos_token_id = None
    with torch.no_grad():
        model.lm_head.weight[0] = 0  # the tokenizer's end
    for fast_path in (True, False):
        found, _ = replies(model, PROMPTS[:2], fast_path=fast_path, max_new_tokens=999)
        for prompt, reply in zip(PROMPTS, found, strict=False):
            assert reply.tokens == stock_reply(model, prompt, 400 - len(prompt))
            assert reply.finish_reason == "length"


def test_the_repetition_penalty_is_the_models_unless_set():
    model = untied()
    model.generation_config.repetition_penalty = 1.5
    own, plain = (replies(model, **keys)[0] for keys in ({}, {"repetition_penalty": 1}))
    assert [reply.tokens for reply in own] == [stock_reply(model, prompt) for prompt in PROMPTS]
    assert (
        plain[0].tokens == stock_reply(model, PROMPTS[0], repetition_penalty=1.0) != own[0].tokens
    )


@pytest.mark.parametrize(
    "keys", [{"temperature": 0.1}, {"top_k": 3}, {"top_p": 0.6, "temperature": 0.2}]
)
def test_samples_follow_transformers_distribution(keys):
    model, prompt = untied(), PROMPTS[0][:9]
    options = {"do_sample": True, "top_k": 0, "output_scores": True} | keys
    output = model.generate(
        torch.tensor([prompt]), max_new_tokens=1, return_dict_in_generate=True, **options
    )
    chances = output.scores[0][0].softmax(-1)
    found, _ = replies(model, [prompt] * 2000, 500, max_new_tokens=1, **keys)
    counts = Counter(reply.tokens[0] for reply in found)
    assert len(counts) > 1 and all(chances[token] > 0 for token in counts)
    assert max(abs(counts[token] / 2000 - chance) for token, chance in enumerate(chances)) < 0.04


def test_samples_depend_on_the_seed_and_not_on_the_batch():
    def sampled(seed=42, **keys):
        return [reply.tokens for reply in replies(untied(), temperature=0.8, seed=seed, **keys)[0]]

    first = sampled(batch_size=1)
    assert first == sampled(batch_size=7) == sampled(fast_path=False) != sampled(seed=1)
    assert first[0] != first[3]  # the same prompt


def test_a_stop_string_is_cut_off_and_never_streamed():
    model, tokenizer = untied(), tiny.tokenizer()
    whole = Predictor(model, tokenizer, GenerateArgument(max_new_tokens=40)).generate(["Hi"])[0]
    fresh = [n for n in range(15, 99) if whole.text.find(whole.text[n : n + 7]) == n]
    start = next(n for n in fresh if whole.text[n : n + 7].isascii())
    stop, pieces = whole.text[start : start + 7], []
    args = GenerateArgument(max_new_tokens=40, stop_strings=["never, ever", stop])
    reply = Predictor(model, tokenizer, args).stream("Hi", pieces.append)
    assert reply.text == "".join(pieces) == whole.text[: whole.text.index(stop)]
    assert reply.finish_reason == "stop" and len(pieces) > 1 and len(reply.tokens) < 40


def test_a_special_token_can_be_a_stop_string():
    model = untied()
    model.lm_head.register_forward_hook(lambda _, __, y: y.index_fill(-1, torch.tensor(1), 99))
    assert len(replies(model, PROMPTS[:1])[0][0].tokens) == 20
    assert replies(model, PROMPTS[:1], stop_strings="<|im_start|>")[0][0].tokens == [1]


def test_a_chat_does_not_run_its_earlier_turns_again():
    model, tokenizer = untied(), tiny.tokenizer()
    predictor = Predictor(model, tokenizer, GenerateArgument(max_new_tokens=4))
    chat = [{"role": "user", "content": "Where is my parcel? " * 9}]
    first = predictor.stream(chat, len)
    before = predictor.engine.usage.computed_tokens
    chat += [{"role": "assistant", "content": "Here."}, {"role": "user", "content": "Thanks"}]
    second = predictor.stream(chat, len)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert second.tokens == stock_reply(model, prompt, 4)
    assert predictor.engine.usage.computed_tokens - before <= len(prompt) - first.prompt_tokens + 4


def test_a_damaged_model_or_a_foreign_tokenizer_is_an_error():
    model = untied()
    with pytest.raises(InputError, match="own tokenizer"):
        replies(model, [[3, 999]])
    with torch.no_grad():
        model.model.norm.weight[0] = torch.nan
    with pytest.raises(ScullerError, match="not a number"):
        replies(model, temperature=0.5)
    with pytest.raises(ScullerError, match="not a number"):
        scores(Engine.of(model, 1), [ScoringRequest([3], [[4]])])
