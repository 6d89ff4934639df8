"""Every way of recomputing and fusing gives the stock gradients, and saves what it claims."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from llm.arguments import ModelArgument
from llm.modeling.loading.builder import ModelOrigin
from tests.support import tiny
from tests.support.stock import assert_same_step, one_step_trainer, run_step, stock_step, with_lora

ROWS = tiny.token_rows()
STEM = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
MODES = {
    "full": {},
    "full_attn": {"recompute_granularity": "full_attn"},
    "core_attn": {"recompute_granularity": "core_attn"},
    "exempt": {"no_recompute_layers": [0]},
    "uniform": {"recompute_num_layers": 2},
    "block": {"recompute_method": "block", "recompute_num_layers": 1},
}
JOINED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}


def trainer_with(model, folder, keys, **arguments):
    model.sculler_origin = ModelOrigin(ModelArgument(**keys), torch.float32)
    return one_step_trainer(model, ROWS, folder, **arguments)


@pytest.mark.parametrize("reentrant", [False, True], ids=["plain", "reentrant"])
@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *(("qwen3", "full"), ("gemma2", "lora"), ("gpt2", "lora"), ("bloom", "full")),
        *(("opt", "full"), ("mixtral", "balanced"), ("llama", "late"), ("qwen2", "stock")),
    ],
)
def test_every_mode_gives_the_gradients_of_none(family, kind, reentrant, tmp_path, subtests):
    model = tiny.model(family, **{"output_router_logits": True} if kind == "balanced" else {})
    if kind in ("lora", "late"):  # `late`: nothing is trained before the last layer's MLP
        late = {"target_modules": ["up_proj"], "layers_to_transform": [1]}
        model = with_lora(model, **late if kind == "late" else {})
    stock, batching = stock_step(model, ROWS), {} if kind == "balanced" else STEM
    for mode, keys in MODES.items():
        keys = keys | {"recompute_use_reentrant": reentrant} | (JOINED if reentrant else {})
        with subtests.test(mode):
            trainer = trainer_with(
                model, tmp_path, keys, recompute=True, fast_path=kind != "stock", **batching
            )
            assert_same_step(run_step(trainer), stock)
            assert (
                trainer.runner.describe()["recompute"]["reentrant"] == reentrant
                or kind == "balanced"
            )


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_is_drawn_alike_the_second_time(reentrant, tmp_path):
    model = with_lora(tiny.model(attention_dropout=0.3), lora_dropout=0.3)
    plain = run_step(one_step_trainer(model, ROWS, tmp_path))
    for keys in MODES.values():
        keys = keys | {"recompute_use_reentrant": reentrant}
        assert_same_step(run_step(trainer_with(model, tmp_path, keys, recompute=True)), plain)


def saved_bytes(trainer):
    """What the forward pass keeps for the backward pass, weights aside."""
    kept, weights = (
        {},
        {weight.untyped_storage().data_ptr() for weight in trainer.model.parameters()},
    )

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    (batch,) = trainer.get_train_dataloader().step(0).batches
    trainer.model.train()
    with trainer.runner.active(), torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        trainer.criterion.loss(batch)
    return sum(t.untyped_storage().nbytes() for place, t in kept.items() if place not in weights)


def test_each_mode_keeps_less_than_the_one_before(tmp_path, monkeypatch):
    monkeypatch.setattr("llm.modeling.fusions.last_layer._MAX_READ_SHARE", 0)  # for equal layers
    model = tiny.model(num_hidden_layers=4)
    sizes = {"none": saved_bytes(one_step_trainer(model, ROWS, tmp_path))}
    for mode, keys in MODES.items():
        sizes[mode] = saved_bytes(trainer_with(model, tmp_path, keys, recompute=True))
    assert (
        sizes["none"] > sizes["core_attn"] > sizes["full_attn"] > sizes["full"] > sizes["uniform"]
    )
    layer = (sizes["none"] - sizes["full"]) / 4
    assert sizes["exempt"] == pytest.approx(sizes["full"] + layer, rel=0.03)
    assert sizes["block"] == pytest.approx(sizes["none"] - layer, rel=0.01)


def test_a_mode_that_a_path_lacks_is_recorded(tmp_path):
    trainer = trainer_with(tiny.model("bloom"), tmp_path, MODES["core_attn"], recompute=True)
    assert "recompute_granularity is full_attn, not core_attn" in str(trainer.fallbacks)
    for family, is_fused in {"llama": True, "gemma2": False}.items():
        trainer = trainer_with(tiny.model(family), tmp_path, MODES["core_attn"], recompute=True)
        assert ("core_attn saves little" in str(trainer.fallbacks)) == is_fused


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


def operations(model, folder, keys, **arguments):
    trainer = trainer_with(model, folder, keys, **arguments)
    (batch,) = trainer.get_train_dataloader().step(0).batches
    with trainer.runner.active(), Operations() as counted, torch.no_grad():
        torch.no_grad()(trainer.criterion.evaluate)(batch)
    return counted.names


@pytest.mark.parametrize("targets", [None, "all", ["q_proj", "v_proj", "up_proj"]], ids=str)
@pytest.mark.parametrize("family", ["qwen2", "olmo2", "gemma3_text"])
def test_joined_projections_equal_stock_in_fewer_products(family, targets, tmp_path):
    model = tiny.model(family)
    if targets:
        model = with_lora(model, **{} if targets == "all" else {"target_modules": targets})
    names, stock = list(model.state_dict()), stock_step(model, ROWS)
    assert_same_step(run_step(trainer_with(model, tmp_path, JOINED, **STEM)), stock)
    assert list(model.state_dict()) == names

    def products(**keys):
        return sum(name in ("mm", "addmm", "addmm_") for name in operations(model, tmp_path, keys))

    assert products() > products(fuse_attention_ffn=True) > products(**JOINED)


def test_the_fused_rotation_copies_no_half_and_leaves_other_models_alone(tmp_path):
    model = tiny.model()
    assert "neg" not in operations(model, tmp_path, {})
    assert "neg" in operations(model, tmp_path, {}, fast_path=False)
    with trainer_with(tiny.model(), tmp_path, {}).runner.active():
        assert "neg" in operations(model, tmp_path, {}, fast_path=False)


@pytest.mark.parametrize(
    ("family", "options", "lacking"),
    [
        ("llama", {}, []),
        ("phi3", {}, []),
        ("mixtral", {}, []),
        ("cohere", {}, ["use_fused_rope"]),
        ("gpt2", {}, ["use_fused_rope", "fuse_attention_ffn"]),
        ("llama", {"lora_dropout": 0.1}, [*JOINED]),
        ("llama", {"use_dora": True}, [*JOINED]),
    ],
    ids=str,
)
def test_a_switch_that_cannot_be_had_says_why(family, options, lacking, tmp_path):
    model = with_lora(tiny.model(family), **options)
    trainer = trainer_with(model, tmp_path, JOINED | {"use_fused_rope": True})
    assert [note.split()[0] for note in trainer.fallbacks if "is not available" in note] == lacking


def test_the_command_returns_freed_memory_only_where_it_saves_some(job, monkeypatch):
    thresholds = []
    monkeypatch.setattr("llm.console._tune_glibc", lambda keys: thresholds.append(keys[-3]))
    for keys in ({}, {"recompute": True}, {"weight_quantize_algo": "weight_only_int8"}):
        job.run(lora=True, max_steps=1, overwrite_output_dir=True, **keys)
    assert thresholds == [2**30, 2**20, 2**20]
