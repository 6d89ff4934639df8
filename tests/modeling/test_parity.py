"""Loss and gradients equal those of stock transformers and PEFT, however a step is computed."""

import pytest
import torch

from llm.families.table import MODEL_SPECS
from llm.modeling import lm_head
from tests.support import tiny
from tests.support.stock import (
    assert_same_step,
    one_step_trainer,
    padded,
    run_step,
    stock_step,
    with_lora,
)

ROWS = tiny.token_rows()
PACKED = {"zero_padding": True, "max_length": 256}
# Batch size, accumulation, data arguments, other arguments.
WAYS = {
    "8x1": (8, 1, {}, {}),
    "3x3": (3, 3, {}, {}),
    "1x8, with a stem": (1, 8, {}, {}),
    "1x8, recomputed": (1, 8, {}, {"recompute": True}),
    "packed": (2, 4, PACKED, {}),
    "packed, with filler": (2, 4, PACKED | {"pad_to_max_length": True}, {}),
    "rounded": (1, 8, {"pad_to_multiple_of": 32}, {}),
    "stock": (2, 4, {"pad_to_max_length": True, "max_length": 160}, {"fast_path": False}),
    "stock, packed": (2, 4, PACKED, {"fast_path": False}),
}


def our_step(model, folder, way, rows=ROWS):
    size, accumulation, data, others = WAYS[way]
    batching = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
    batching["micro_batch_tokens"] = 0  # joining would make the ways alike
    return run_step(one_step_trainer(model, rows, folder, data, **batching, **others))


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(lm_head, "CPU_CHUNK", 25 * tiny.VOCABULARY)


def test_every_family_on_the_fast_path_is_compared():
    assert MODEL_SPECS.keys() <= tiny.CONFIGS.keys() | tiny.MORE_CONFIGS.keys()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("family", tiny.CONFIGS)
@pytest.mark.pairwise
def test_a_step_equals_stock(family, lora, way, tmp_path):
    model = with_lora(tiny.model(family)) if lora else tiny.model(family)
    stock = stock_step(model, ROWS)
    assert_same_step(our_step(model, tmp_path, way), stock)


@pytest.mark.parametrize("way", ["8x1", "1x8, with a stem"])
def test_prefixes_that_are_supervised_or_absent(way, tmp_path):
    everything = [row | {"labels": row["input_ids"]} for row in ROWS]
    nested = [{key: values[:70] for key, values in everything[1].items()}, *everything[1:]]
    for rows in (nested, tiny.token_rows(common=0)):
        model = tiny.model()
        assert_same_step(our_step(model, tmp_path, way, rows), stock_step(model, rows))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize(
    "options",
    [{}, {"recompute": True}, {"fast_path": False}, {"data": {"pad_to_multiple_of": 64}}],
    ids=str,
)
def test_the_balancing_loss_equals_stock(family, options, tmp_path):
    model = tiny.model(family, output_router_logits=True)
    stock = stock_step(model, ROWS)
    assert stock[0] > stock_step(tiny.model(family), ROWS)[0] + 0.5
    assert_same_step(run_step(one_step_trainer(model, ROWS, tmp_path, **options)), stock)


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"use_rslora": True},
        {"bias": "all"},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["down_proj"]},
        {"target_modules": ["q_proj", "lm_head"]},
    ],
    ids=str,
)
def test_a_users_own_adapter_equals_stock(options, tmp_path):
    model = with_lora(tiny.model("qwen2"), **options)
    stock = stock_step(model, ROWS)
    assert_same_step(our_step(model, tmp_path, "1x8, recomputed"), stock)


def test_rotary_scaling_that_depends_on_length_gets_no_stem(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    rows = [ROWS[1]] * 8
    stock = stock_step(tiny.model(rope_parameters=rope, max_position_embeddings=64), rows)
    model = tiny.model(rope_parameters=rope, max_position_embeddings=64)
    assert_same_step(our_step(model, tmp_path, "1x8, with a stem", rows), stock)


def test_a_stock_soft_cap_is_never_left_to_sdpa(tmp_path):
    model = tiny.model("gemma2")
    stock = stock_step(model, ROWS)
    model.config._attn_implementation = "sdpa"  # the default in transformers 5.17
    assert_same_step(our_step(model, tmp_path, "stock"), stock)


@pytest.mark.parametrize("family", ["qwen2", "gemma2", "gpt2", "bloom", "lfm2"])
@pytest.mark.parametrize("size", [1, 3])
def test_scores_equal_stock(family, size, tmp_path):
    model, batch = tiny.model(family).eval(), padded(ROWS)
    with torch.no_grad():
        # Half the last tokens become the model's own choice, so that accuracy is not zero.
        rows = [{key: list(values) for key, values in row.items()} for row in ROWS]
        for row, logits in zip(rows[::2], model(**batch).logits[::2], strict=True):
            best = logits[len(row["labels"]) - 2].argmax().item()
            row["input_ids"][-1] = row["labels"][-1] = best
        outputs = model(**(batch := padded(rows)))
    labels = batch["labels"][:, 1:]
    accuracy = (outputs.logits[:, :-1].argmax(-1) == labels).sum() / (labels != -100).sum()

    scores = one_step_trainer(model, rows, tmp_path, per_device_eval_batch_size=size).evaluate(rows)
    assert scores["eval_loss"] == pytest.approx(outputs.loss.item(), rel=1e-5)
    assert scores["eval_ppl"] == pytest.approx(outputs.loss.exp().item(), rel=1e-4)
    assert scores["eval_accuracy"] == pytest.approx(accuracy.item()) and accuracy > 0


def test_the_model_is_stock_again_afterwards(tmp_path):
    model, batch = with_lora(tiny.model()), padded(ROWS)
    names, before = list(model.state_dict()), model(**batch).logits
    our_step(model, tmp_path, "8x1")
    assert torch.equal(model(**batch).logits, before)
    assert list(model.state_dict()) == names
    assert model.config.use_cache
    assert not any("forward" in vars(module) for module in model.modules())
