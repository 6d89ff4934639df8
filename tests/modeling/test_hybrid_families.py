"""Recurrent layers, sinks, shared keys and MLA give the stock result on flat batches."""

from itertools import pairwise

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from transformers.models.qwen3_5 import modeling_qwen3_5

from llm.arguments import GenerateArgument, ModelArgument
from llm.data.batching.batches import Batch
from llm.data.chat.prompts import Prompt
from llm.inference import Predictor
from llm.inference.engine import Engine
from llm.inference.scoring import ScoringRequest
from llm.modeling.loading.builder import ModelOrigin
from llm.modeling.precision import Precision
from llm.modeling.recurrent import recurrences
from llm.modeling.runner import Runner
from tests.inference.test_engine import (
    ENDS,
    PLAIN,
    PROMPTS,
    replies,
    scores,
    stock_reply,
    stock_score,
)
from tests.modeling.test_parity import ROWS, WAYS, our_step
from tests.support import tiny
from tests.support.stock import (
    assert_same_step,
    gradients,
    one_step_trainer,
    run_step,
    stock_step,
    with_lora,
)

MAIN = ["qwen3_5_text", "gpt_oss", "gemma4_text", "nemotron_h"]
OTHERS = [family for family in tiny.MORE_CONFIGS if family not in MAIN]
TOLERANCE = 1e-4


def one_by_one(model, rows):
    """The step's loss and gradients from the stock model, which sees each row alone."""
    count = sum(label != -100 for row in rows for label in row["labels"][1:])
    total = 0.0
    for row in rows:
        inputs = {key: torch.tensor([values]) for key, values in row.items()}
        loss = model.train()(**inputs, use_cache=False).loss
        loss = loss * (inputs["labels"][0, 1:] != -100).sum() / count
        loss.backward()
        total += loss.item()
    found = gradients(model)
    model.zero_grad()
    return total, found


@pytest.mark.parametrize("family", MAIN)
def test_a_shared_prefix_is_computed_once_and_gives_the_rows_own_gradient(family, tmp_path):
    model = tiny.model(family)
    expected = one_by_one(model, ROWS)
    embedded = []
    # In one micro-batch, and in eight that continue from a pass of the prefix's own.
    for size in (8, 1):
        batching = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size}
        trainer = one_step_trainer(model, ROWS, tmp_path, micro_batch_tokens=0, **batching)
        with model.get_input_embeddings().register_forward_pre_hook(
            lambda _, inputs: embedded.append(str(inputs[0][0].tolist()))
        ):
            assert_same_step(run_step(trainer), expected, TOLERANCE)
        assert "".join(embedded).count(str(ROWS[0]["input_ids"][:40])[1:-1]) == 1
        assert trainer.runner.flat and not trainer.runner.fallbacks
        embedded.clear()


@pytest.mark.parametrize("family", OTHERS)
def test_the_other_families_equal_stock(family, tmp_path):
    model = tiny.model(family)
    assert_same_step(our_step(model, tmp_path, "3x3"), stock_step(model, ROWS), TOLERANCE)


@pytest.mark.thorough
@pytest.mark.parametrize("family", tiny.MORE_CONFIGS)
def test_every_way_to_batch_equals_stock(family, tmp_path, subtests):
    model = tiny.model(family)
    stock = stock_step(model, ROWS)
    for way in WAYS:
        with subtests.test(way):
            assert_same_step(our_step(model, tmp_path, way), stock, TOLERANCE)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3_5_text", {"recompute_num_layers": 2}),
        ("falcon_h1", {"recompute_num_layers": 2}),
        ("nemotron_h", {"recompute_granularity": "core_attn"}),
        ("gpt_oss", {"recompute_granularity": "core_attn"}),
        ("gemma4_text", {"recompute_use_reentrant": True}),
        ("gemma4_text", {"recompute_num_layers": 3}),
    ],
    ids=str,
)
def test_lora_with_gradient_checkpointing_equals_stock(family, keys, tmp_path):
    targets = ["q_proj", "v_proj", "in_proj", "in_proj_qkv", "o_proj"]
    model = with_lora(tiny.model(family), target_modules=targets)
    model.sculler_origin = ModelOrigin(ModelArgument(**keys), torch.float32)
    stock = stock_step(model, ROWS)
    assert_same_step(our_step(model, tmp_path, "1x8, recomputed"), stock, TOLERANCE)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_moe", "granitemoehybrid"])
def test_the_balancing_loss_equals_stock(family, tmp_path):
    model = tiny.model(family)
    without = stock_step(model, ROWS)[0]
    model.config.get_text_config().output_router_logits = True
    stock = stock_step(model, ROWS)
    assert stock[0] > without + 0.5
    assert_same_step(our_step(model, tmp_path, "8x1"), stock, TOLERANCE)


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h"])
def test_a_state_passes_through_segments_shorter_than_the_convolution(family):
    model, tokens = tiny.model(family).eval(), torch.arange(20, 27)
    parts = [part.numpy() for part in tokens.split([1, 2, 1, 3])]
    batch, _ = Batch.from_rows(parts, flat=True, positions=[part - 20 for part in parts])
    batch.layout.segments.clear()
    lineage = ()
    for part in parts:
        lineage = batch.layout.add(len(part), lineage)
    runner = Runner(model, Precision())
    with runner.active():
        found = runner.outputs(batch).last_hidden_state
    torch.testing.assert_close(found, model.get_decoder()(tokens[None]).last_hidden_state)


def test_with_fla_each_level_of_the_tree_is_one_call(tmp_path, monkeypatch):
    model, rule = tiny.model("qwen3_5_text"), modeling_qwen3_5.torch_chunk_gated_delta_rule
    stock, calls = stock_step(model, ROWS), []

    def like_fla(*qkv, g, beta, initial_state=None, cu_seqlens=None, **options):
        """fla's contract: packed sequences in one row, and a state for each."""
        if cu_seqlens is None:
            return rule(*qkv, g=g, beta=beta, initial_state=initial_state, **options)
        calls.append(len(cu_seqlens) - 1)
        results = []
        for index, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
            state = None if initial_state is None else initial_state[index, None]
            own = [x[:, start:end] for x in (*qkv, g, beta)]
            results.append(rule(*own, initial_state=state, **options))
        outputs, states = zip(*results, strict=True)
        return torch.cat(outputs, 1), torch.cat(states)

    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", like_fla)
    monkeypatch.setattr(recurrences, "has_fla", lambda device: True)
    assert_same_step(our_step(model, tmp_path, "1x8, with a stem"), stock, TOLERANCE)
    trainer = one_step_trainer(model, ROWS, tmp_path)
    calls.clear()
    assert_same_step(run_step(trainer), stock, TOLERANCE)
    assert calls[0] == 1 and len(calls) <= 4 and sum(calls) > len(ROWS)


def untied(family):
    """With tied embeddings, a random model only repeats its last token."""
    model = tiny.model(family)
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(0.1 * torch.randn_like(head.weight))
    model.generation_config.eos_token_id = ENDS
    return model


def sampled(*always):
    mark = pytest.mark.thorough
    return [f if f in always else pytest.param(f, marks=mark) for f in tiny.MORE_CONFIGS]


@pytest.mark.parametrize("family", sampled(*MAIN, "deepseek_v3"))
def test_greedy_replies_and_scores_equal_stock(family):
    model = untied(family)
    expected = [stock_reply(model, prompt, 8, eos_token_id=ENDS) for prompt in PROMPTS]
    assert [reply.tokens for reply in replies(model, max_new_tokens=8)[0]] == expected
    asked = [ScoringRequest(prompt, [[7], [7, 8, 9], [7, 8, 5]]) for prompt in PROMPTS[:3]]
    expected = [[stock_score(model, q.prompt, c) for c in q.continuations] for q in asked]
    torch.testing.assert_close(scores(Engine.of(model, 7), asked), expected, atol=1e-4, rtol=0)


def test_a_cached_recurrent_prefix_is_extended_but_never_cut_back():
    model, start = untied("qwen3_5_text"), PROMPTS[0][:40]
    predictor = Predictor(model, PLAIN, GenerateArgument(max_new_tokens=4), batch_size=4)
    usage, computed = predictor.engine.usage, []
    for common in (start, start + [5] * 40, start[:35]):
        prompts, before = [[*common, 9 + n, 3] for n in range(4)], usage.computed_tokens
        found = predictor.complete([Prompt(prompt) for prompt in prompts])
        assert [r.tokens for r in found] == [stock_reply(model, p, 4) for p in prompts]
        decoded = sum(len(reply.tokens) - 1 for reply in found)
        computed.append(usage.computed_tokens - before - decoded - 4 * 2)
    assert computed == [40, 40, 35]


def test_a_recurrent_layer_with_an_offloading_hook_gets_padded_batches():
    model = untied("qwen3_5_text")
    add_hook_to_module(model.get_decoder().layers[0].linear_attn, ModelHook())
    assert not Engine.of(model, 2).runner.flat
    found, _ = replies(model, PROMPTS[:2], max_new_tokens=4)
    assert [r.tokens for r in found] == [stock_reply(model, p, 4) for p in PROMPTS[:2]]
