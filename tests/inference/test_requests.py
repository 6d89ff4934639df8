"""The engine as a server uses it: requests come and go at any step, each with its own settings."""

import functools
import gc
import random
import threading
import weakref
from collections import defaultdict

import numpy as np
import pytest
import torch
from llguidance import LLMatcher, LLParserLimits
from peft import PeftModel
from tokenizers import Tokenizer, decoders, models
from torch.utils.flop_counter import FlopCounterMode
from transformers import (
    MinPLogitsWarper,
    PreTrainedTokenizerFast,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from llm.arguments import InferenceArgument
from llm.errors import InputError, ScullerError
from llm.inference import engine as engine_module
from llm.inference import kv_cache, sampling
from llm.inference.detokenizer import Detokenizer
from llm.inference.engine import Engine
from llm.inference.loading import InferenceLoader
from llm.inference.requests import BASE_MODEL, SamplingParams
from tests.inference.test_engine import ENDS, MODELS, PLAIN, PROMPTS, stock_reply, untied
from tests.modeling.test_hybrid_families import untied as untied_hybrid
from tests.support import tiny
from tests.support.stock import with_lora
from tests.support.tuning import load_stock, save_base

Greedy = functools.partial(SamplingParams, temperature=0, max_new_tokens=6)
KINDS = {
    "llama": untied,
    "sliding window": MODELS["gemma2"],
    "hybrid": lambda: untied_hybrid("lfm2"),
    "prefix tuning": MODELS["prefix"],
    "stock generate": MODELS["bloom"],
}


def engine_of(model, batch_size=8):
    return Engine.of(model.eval(), batch_size, tokenizer=PLAIN)


def finish(engine, outputs=None):
    """Steps until no request is left. Returns each request's outputs."""
    outputs = defaultdict(list) if outputs is None else outputs
    while engine.has_work:
        for output in engine.step():
            outputs[output.id].append(output)
    return outputs


def run(engine, requests):
    """The last output of each (tokens, params)."""
    for number, request in enumerate(requests):
        engine.add_request(number, *request)
    outputs = finish(engine)
    return [outputs[number][-1] for number in range(len(requests))]


def tokens_of(engine, requests):
    return [output.reply.tokens for output in run(engine, requests)]


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(engine_module, "_CPU_PREFILL_TOKENS", 70)


@pytest.mark.parametrize("kind", KINDS)
def test_a_reply_does_not_depend_on_32_requests_that_come_and_go(kind):
    model, rng, threads = KINDS[kind](), random.Random(0), threading.active_count()
    model.generation_config.eos_token_id = ENDS
    engine, outputs = engine_of(model, 33), defaultdict(list)
    watched = [(prompt, Greedy()) for prompt in (PROMPTS[0], PROMPTS[5], PROMPTS[0][:1])]
    expected = [stock_reply(model, prompt, 6) for prompt, _ in watched]
    watched.append((PROMPTS[1], Greedy(temperature=1.5, top_p=0.9, seed=7)))
    expected += tokens_of(engine_of(model), watched[-1:])
    aborted = set()
    for number in range(36):
        prompt = rng.choice(PROMPTS)[: rng.randrange(1, 60)]
        other = (
            prompt,
            Greedy(temperature=1, top_k=rng.choice([0, 5]), frequency_penalty=number % 2),
        )
        engine.add_request(number, *(other if number % 9 != 4 else watched[number // 9]))
        if number % 9 == 8:
            engine.abort(number - 2)
            aborted.add((number - 2, len(outputs[number - 2])))
        if number == 24:
            engine.reset_cache()
        for output in engine.step() if number % 4 == 3 else ():
            outputs[output.id].append(output)
    finish(engine, outputs)
    assert [outputs[number][-1].reply.tokens for number in range(4, 36, 9)] == expected
    assert all(len(outputs.pop(number)) == count for number, count in aborted)
    for *earlier, last in outputs.values():
        assert not any(output.finished for output in earlier)
        assert "".join(output.text for output in (*earlier, last)) == last.reply.text
    assert len(outputs) == 32 and threading.active_count() == threads


@pytest.mark.parametrize("kind", ["llama", "hybrid"])
def test_each_group_computes_its_prompt_once(kind):
    engine = engine_of(KINDS[kind]())
    prompts = [[first, *PROMPTS[5]] for first in (5, 6)]
    groups = [(prompt, Greedy(max_new_tokens=2)) for prompt in prompts for _ in range(4)]
    outputs = run(engine, groups)
    # Each of the others still reads the prompt's last token, and its own first.
    assert engine.usage.computed_tokens == sum(map(len, prompts)) + 6 + 8
    assert [each.cached_tokens for each in outputs[:4]] == [0] + [len(PROMPTS[5])] * 3
    expected = [stock_reply(engine.runner.model, prompt, 2) for prompt in prompts]
    assert [each.reply.tokens for each in outputs] == [expected[0]] * 4 + [expected[1]] * 4


def test_a_long_prompt_does_not_hold_up_a_running_reply():
    engine = engine_of(untied())
    engine.add_request("short", [5, 6], Greedy(ignore_eos=True))
    engine.step()
    engine.add_request("long", PROMPTS[0] * 4, Greedy())
    assert [[each.id for each in engine.step()] for _ in range(2)] == [["short"]] * 2
    assert finish(engine)["long"][-1].reply.tokens == stock_reply(untied(), PROMPTS[0] * 4, 6)


def test_cached_keys_do_not_outlive_the_weights():
    engine = engine_of(model := untied())
    before = tokens_of(engine, [(PROMPTS[0], Greedy())])
    with torch.no_grad():
        model.model.layers[0].self_attn.v_proj.weight.mul_(-9)
    assert (
        tokens_of(engine, [(PROMPTS[0], Greedy())]) == [stock_reply(model, PROMPTS[0], 6)] != before
    )


def test_the_cache_follows_the_tokens_in_use_and_is_given_back(monkeypatch):
    monkeypatch.setattr(engine_module, "_PREFIX_TOKENS_PER_PLACE", 0)
    monkeypatch.setattr(engine_module, "_CPU_PREFILL_TOKENS", 4096)
    engine = engine_of(model := untied(), 16)
    for number in range(15):
        engine.add_request(number, [number + 3] * 100, Greedy(max_new_tokens=2))
    engine.add_request("last", PROMPTS[0], Greedy(max_new_tokens=20))
    engine.step()
    config, full = model.config, engine.cache_bytes
    token_bytes = 2 * 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    assert 1545 <= full / token_bytes <= 1.5 * 1545 + 256
    engine.step()
    assert engine.cache_bytes <= full / 4
    assert finish(engine)["last"][-1].reply.tokens == stock_reply(model, PROMPTS[0])
    gc.disable()
    try:
        cache, engine = weakref.ref(engine._scheduler.cache), None
        assert cache() is None
    finally:
        gc.enable()


def test_requests_take_turns_in_a_full_cache_and_one_too_long_fails_alone(monkeypatch):
    monkeypatch.setattr(kv_cache, "free_memory", lambda device: 0)  # it stays at its first size
    engine = engine_of(model := untied())
    prompts = [[3 + n, *PROMPTS[0][:40]] for n in range(8)]
    requests = [(prompt, Greedy(max_new_tokens=12)) for prompt in prompts]
    requests.insert(3, ([7] * 270, Greedy()))
    outputs = run(engine, requests)
    assert "out of memory on a request of 270 tokens" in str(outputs.pop(3).error)
    assert [each.reply.tokens for each in outputs] == [stock_reply(model, p, 12) for p in prompts]


@pytest.mark.parametrize("kind", ["llama", "stock generate"])
def test_a_pass_that_runs_out_of_memory_is_repeated_in_smaller_ones(kind):
    def refuse(_, inputs):
        if inputs[0].numel() > 66:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    engine = engine_of(model := KINDS[kind]())
    model.get_input_embeddings().register_forward_pre_hook(refuse)
    prompts = [[3 + n, *PROMPTS[0]] for n in range(3)]
    found = tokens_of(engine, [(prompt, Greedy()) for prompt in prompts])
    assert found == [stock_reply(model, prompt, 6) for prompt in prompts]
    assert "short of memory" in engine.runner.fallbacks[-1]


@pytest.mark.parametrize("kind", ["llama", "hybrid", "stock generate"])
def test_a_request_that_gives_nan_fails_alone(kind):
    engine, start = engine_of(model := KINDS[kind]()), PROMPTS[0][:30]
    with torch.no_grad():
        model.get_input_embeddings().weight[4] = torch.nan
    labels, bad = Greedy(labels=["a", "b"]), [*start, 4, 9]
    requests = [
        (bad, Greedy(temperature=1)),
        (bad, labels),
        ([*start, 8], Greedy()),
        (start, labels),
    ]
    *failed, good, labelled = run(engine, requests)
    assert all("not a number" in str(output.error) for output in failed)
    assert good.reply.tokens == stock_reply(model, [*start, 8], 6)
    assert labelled.reply.text in ("a", "b")
    assert tokens_of(engine, [(start, Greedy())]) == [stock_reply(model, start, 6)]


@pytest.mark.parametrize(
    ("tokens", "keys", "message"),
    [
        ([], {}, "no tokens"),
        ([3] * 100_000, {}, "100,000 tokens"),
        ([3, -1], {}, "no token -1"),
        ([3], {"logit_bias": {9999: 1}}, "no token 9999"),
        ([3], {"adapter": "other"}, "no adapter named 'other'"),
        ([3], {"json_schema": {"type": "array", "uniqueItems": True}}, "cannot be enforced"),
        ([3], {"grammar": "start: missing"}, "cannot be enforced"),
        ([3], {"top_p": 0}, "top_p"),
        ([3], {"temperature": float("nan")}, "temperature"),
        ([3], {"seed": (1, -1)}, "seed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_as_it_is_added(tokens, keys, message):
    engine = engine_of(untied())
    with pytest.raises(InputError, match=message):
        engine.add_request(0, tokens, Greedy(**keys))
    assert not engine.has_work


@pytest.mark.parametrize("kind", ["llama", "prefix tuning", "stock generate"])
def test_log_probabilities_equal_a_plain_forward_pass(kind):
    engine, prompt = engine_of(model := KINDS[kind]()), PROMPTS[5]
    run(engine, [(prompt, Greedy())])  # a cached prefix has no log-probabilities
    keys = {"logprobs": 2, "prompt_logprobs": 3, "sampling_logprobs": True, "seed": 0}
    engine.add_request(0, prompt, Greedy(temperature=0.5, top_k=9, **keys))
    engine.add_request(1, prompt, Greedy(max_new_tokens=0, prompt_logprobs=0))
    outputs = finish(engine)
    (first, *rest), (echo,) = outputs[0], outputs[1]
    reply = rest[-1].reply
    text = torch.tensor([prompt + reply.tokens])
    logits = model(input_ids=text, attention_mask=torch.ones_like(text)).logits[0, :-1].detach()
    logprobs, scaled = ((logits / t).log_softmax(-1) for t in (1, 0.5))
    found = first.prompt_logprobs[1:] + [x for each in outputs[0] for x in each.logprobs]
    expected = logprobs.gather(1, text[0, 1:, None]).flatten().tolist()
    assert [each.logprob for each in found] == pytest.approx(expected, abs=1e-4)
    for row, each in enumerate(found):
        best = logprobs[row].topk(3 if row < len(prompt) - 1 else 2)
        assert [token for token, _ in each.top] == best.indices.tolist()
    expected_scaled = scaled.gather(1, text[0, 1:, None]).flatten()[len(prompt) - 1 :]
    assert reply.sampling_logprobs == pytest.approx(expected_scaled.tolist(), abs=1e-4)
    assert first.prompt_logprobs[0] is None and not any(each.prompt_logprobs for each in rest)
    assert echo.reply.tokens == [] and len(echo.prompt_logprobs) == len(prompt)


@torch.no_grad()
def test_penalties_and_logit_bias_follow_openais_formula():
    model, text, bias = tiny.model().eval(), PROMPTS[0][:9], {40: 3.0, 41: 3.1}
    params = Greedy(max_new_tokens=16, presence_penalty=0.4, frequency_penalty=0.7, logit_bias=bias)
    (found,) = tokens_of(engine_of(model), [(text, params)])
    logits, counts = model(torch.tensor([text + found])).logits[0, 8:], torch.zeros(tiny.VOCABULARY)
    logits[:, list(bias)] += torch.tensor(list(bias.values()))
    for row, token in zip(logits, found, strict=False):
        assert token == (row - 0.7 * counts - 0.4 * (counts > 0)).argmax()
        counts[token] += 1
    assert 1 < counts.max() < 16


@pytest.mark.parametrize(
    "cuts", [(0, 0.3, 0), (0, 0.99, 0), (50, 0.9, 0), (0, 1, 0.1), (9999, 0.5, 0.2)]
)
def test_the_tokens_that_are_cut_off_are_those_of_transformers(cuts):
    logits = torch.randn(4, 2000, generator=torch.Generator().manual_seed(0))
    logits *= torch.tensor([[0.5], [1], [3], [9]])
    kept = TopKLogitsWarper(cuts[0] or 2000)(None, logits)
    kept = MinPLogitsWarper(cuts[2])(None, TopPLogitsWarper(cuts[1])(None, kept))
    assert torch.equal(sampling._probabilities(logits.clone(), *cuts) > 0, kept.isfinite())


def test_each_request_follows_its_own_grammar():
    asked = [{"json_schema": {"enum": ["yes"]}}, {"grammar": 'start: "a-b"'}, {}]
    outputs = run(engine_of(untied()), [([5], Greedy(max_new_tokens=40, **keys)) for keys in asked])
    assert [each.reply.text.strip() for each in outputs[:2]] == ['"yes"', "a-b"]
    assert outputs[2].reply.tokens == stock_reply(untied(), [5], 40)


def compiled_grammars(monkeypatch, **limits):
    """The list of the grammars that are compiled from now on."""
    compiled = []

    def counting(vocabulary, grammar, **options):
        compiled.append(grammar)
        return LLMatcher(vocabulary, grammar, limits=LLParserLimits(**limits), **options)

    counting.validate_grammar_with_warnings = LLMatcher.validate_grammar_with_warnings
    monkeypatch.setattr("llguidance.LLMatcher", counting)
    return compiled


def test_requests_with_the_same_schema_compile_it_once(monkeypatch):
    compiled, words = compiled_grammars(monkeypatch), ["yes", "no"] * 3
    asked = [([5], Greedy(max_new_tokens=40, json_schema={"enum": [word]})) for word in words]
    outputs = run(engine_of(untied(), 4), asked)
    assert [each.reply.text.strip() for each in outputs] == [f'"{word}"' for word in words]
    assert len(compiled) == 2


def test_earlier_replies_do_not_use_up_a_grammars_lexer_states(monkeypatch):
    def masks(sampler, seed):
        matcher, rng, found = sampler.matcher(params), random.Random(seed), []
        for _ in range(16):
            found.append((~matcher.ruled_out(sampler.vocab_size)).nonzero().flatten().tolist())
            matcher.consume(rng.choice(found[-1]))
        return found

    model, params = untied(), Greedy(grammar="start: /[ab]*a[ab]{12}c/")
    expected = [masks(sampling.Sampler(model, PLAIN), seed) for seed in range(12)]
    compiled = compiled_grammars(monkeypatch, max_lexer_states=100)
    shared = sampling.Sampler(model, PLAIN)
    assert [masks(shared, seed) for seed in range(12)] == expected
    assert 1 < len(compiled) < 12

    compiled_grammars(monkeypatch, max_lexer_states=12)  # too few for a single reply
    with pytest.raises(ScullerError, match="too many states"):
        masks(sampling.Sampler(model, PLAIN), 0)


@pytest.mark.parametrize("strips_space", [False, True])
def test_a_stream_is_decoded_in_linear_time_and_in_whole_characters(strips_space, monkeypatch):
    tokenizer, text = tiny.tokenizer(None), "Grüße 🙂 from 東京, " * 40
    if strips_space:  # as SentencePiece does
        steps = [decoders.ByteLevel(), decoders.Strip(" ", 1)]
        tokenizer.backend_tokenizer.decoder = decoders.Sequence(steps)
    tokens, decode, decoded = tokenizer.encode(text), tokenizer.decode, []
    monkeypatch.setattr(
        tokenizer, "decode", lambda x, **k: decoded.append(len(x)) or decode(x, **k)
    )
    stream = Detokenizer(tokenizer, Greedy(stop_strings=["🙂 to"]), None)
    pieces = [stream.add([token], False) for token in tokens] + [stream.add([], True)]
    assert "".join(pieces) == text and sum(decoded) < 10 * len(tokens)


@pytest.mark.parametrize(("prompt", "reply"), [("a🙂\n", "\n a"), ("東京", "都 a"), ("a", " a")])
def test_a_text_is_continued_under_byte_fallback(prompt, reply):
    vocabulary = {f"<0x{n:02X}>": n for n in range(256)} | {" ": 256, "a": 257}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    stream = Detokenizer(tokenizer, Greedy(continues_text=True), np.array(tokenizer.encode(prompt)))
    assert "".join(stream.add([token], False) for token in tokenizer.encode(reply)) == reply


@pytest.mark.parametrize("is_plain", [True, False], ids=["one pass", "a pass each"])
def test_adapters_and_their_base_answer_side_by_side(is_plain, tmp_path):
    base = save_base(tmp_path / "base", tie_word_embeddings=False)
    others = {} if is_plain else {"use_dora": True, "modules_to_save": ["norm"]}
    settings = {"v1.0": {"target_modules": ["v_proj", "down_proj"]}, "train": {"r": 2} | others}
    expected = {BASE_MODEL: stock_reply(load_stock(base), PROMPTS[0], 6)}
    for name, keys in settings.items():
        with_lora(load_stock(base), lora_alpha=64, **keys).save_pretrained(tmp_path / name)
        alone = PeftModel.from_pretrained(load_stock(base), tmp_path / name)
        expected[name] = stock_reply(alone, PROMPTS[0], 6)
    assert len(set(map(tuple, expected.values()))) == 3

    paths = {name: str(tmp_path / name) for name in settings}
    engine = engine_of(InferenceLoader(InferenceArgument(model_name_or_path=str(base))).load(paths))
    assert engine.adapters == list(settings) and engine.can_run_base
    passes, expected[None] = [], expected[BASE_MODEL]
    engine.heartbeat = lambda: passes.append(1)
    for _ in range(2):  # the second time, from each adapter's own cached prefix
        passes.clear()
        found = tokens_of(engine, [(PROMPTS[0], Greedy(adapter=name)) for name in expected])
        assert found == list(expected.values())
    assert len(passes) == (6 if is_plain else 18)


def test_an_adapter_can_be_turned_off_for_one_request_or_by_peft():
    engine = engine_of(model := with_lora(untied(), lora_alpha=64))
    trainable = [weight.requires_grad for weight in model.parameters()]
    tuned, base = (stock_reply(each, PROMPTS[0], 6) for each in (model, untied()))
    requests = [(PROMPTS[0], Greedy(adapter=name)) for name in (None, BASE_MODEL, "default")]
    assert tokens_of(engine, requests) == [tuned, base, tuned] and tuned != base
    assert trainable == [weight.requires_grad for weight in model.parameters()]
    with model.disable_adapter():
        assert tokens_of(engine, requests) == [base, base, tuned]


def test_lora_on_some_of_the_attention_layers_costs_only_its_own_products():
    def flops(model):
        engine = engine_of(model)
        with FlopCounterMode(display=False) as counter:
            run(engine, [(PROMPTS[0], Greedy(max_new_tokens=1))])
        return counter.get_total_flops()

    model = with_lora(untied(), target_modules=["q_proj", "v_proj"])
    size = sum(weight.numel() for name, weight in model.named_parameters() if "lora_" in name)
    assert 0 < flops(model) - flops(untied()) <= 2 * len(PROMPTS[0]) * size


def test_an_adapter_of_another_base_is_refused(tmp_path):
    base, other = (save_base(tmp_path / str(n), initializer_range=n / 10) for n in (1, 2))
    with_lora(load_stock(other)).save_pretrained(tmp_path / "adapter")
    loader = InferenceLoader(InferenceArgument(model_name_or_path=str(base)))
    with pytest.raises(InputError, match="trained on other weights"):
        loader.load({"mine": str(tmp_path / "adapter")})
