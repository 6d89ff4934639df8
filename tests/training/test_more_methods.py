"""LoRA-GA, LISA, BAdam and HQQ."""

import itertools

import pytest
import torch
from safetensors.torch import load_file

from llm import cli
from llm.arguments import ModelArgument
from llm.errors import InputError
from llm.modeling.tuners.layer_schedule import active_layers
from llm.modeling.tuners.qlora import BaseQuantization
from tests.support import tiny
from tests.support.tuning import load_stock, logits, trained


def test_lora_ga_starts_from_the_stock_gradients_singular_vectors(model_dir, tmp_path):
    rows, stock = tiny.token_rows()[:3], tiny.model()
    for row in rows:
        tensors = {key: torch.tensor([value]) for key, value in row.items()}
        stock(**tensors, num_items_in_batch=1).loss.backward()
    keys = {"lora_ga": True, "lora_rank": 4, "lora_target": "v_proj", "learning_rate": 1e-12}
    model = trained(model_dir, tmp_path, rows=rows, **keys).model
    torch.testing.assert_close(logits(model), logits(stock), atol=1e-4, rtol=0)
    for ours, theirs in zip(model.get_base_model().model.layers, stock.model.layers, strict=True):
        layer, gradient = ours.self_attn.v_proj, theirs.self_attn.v_proj.weight.grad
        left, _, right = torch.linalg.svd(gradient)
        scale = len(gradient) ** 0.25 / 16**0.5
        for factor, vectors in (
            (layer.lora_A["default"].weight[:4], right[:4]),
            (layer.lora_B["default"].weight.T[:4], left.T[4:8]),
        ):
            torch.testing.assert_close(factor.abs(), scale * vectors.abs(), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "method",
    [
        {"lisa_activated_layers": 1, "lisa_step_interval": 2},
        {"use_badam": True, "badam_switch_interval": 2, "recompute": True},
    ],
    ids=["lisa", "badam"],
)
def test_a_step_trains_only_its_layers_and_resumes_exactly(method, job, model_dir, tmp_path):
    job.run(max_steps=6, save_steps=1, **method)
    folders = [model_dir, *(job.out / f"checkpoint-{step}" for step in range(1, 7))]
    weights = [load_file(folder / "model.safetensors") for folder in folders]
    args, turns = ModelArgument(**{k: v for k, v in method.items() if k != "recompute"}), set()
    for step, (before, after) in enumerate(itertools.pairwise(weights)):
        changed = {name for name in before if not torch.equal(before[name], after[name])}
        (layer,) = active_layers(args, 2, step, seed=42)
        outside = {name for name in before if ".layers." not in name and not args.use_badam}
        assert changed == {name for name in before if f".layers.{layer}." in name} | outside
        state = torch.load(folders[step + 1] / "optimizer.pt", weights_only=True)
        assert state.keys() == changed
        turns.add(layer)
    assert turns == {0, 1}
    again = {"output_dir": tmp_path / "again", "resume_from_checkpoint": folders[3]}
    job.run(max_steps=6, **method, **again)
    assert job.weights(tmp_path / "again") == job.weights()


def test_badams_orders():
    def order(**keys):
        args = ModelArgument(use_badam=True, badam_switch_interval=1, **keys)
        return [active_layers(args, 3, step, seed=0)[0] for step in range(6)]

    assert order(badam_start_block=1) == [1, 2, 0, 1, 2, 0]
    assert order(badam_switch_mode="descending") == [2, 1, 0, 2, 1, 0]
    assert order(badam_switch_mode="fixed", badam_start_block=2) == [2] * 6
    drawn = order(badam_switch_mode="random")
    assert sorted(drawn[:3]) == sorted(drawn[3:]) == [0, 1, 2]


def test_hqq_is_closer_than_rounding_and_merges_as_it_trained(model_dir, tmp_path):
    torch.manual_seed(0)
    layer = torch.nn.Linear(128, 32, bias=False)
    weight = torch.nn.init.normal_(layer.weight, std=0.02).detach()
    ours = BaseQuantization("hqq").pack(layer, torch.float32).weight
    groups = weight.view(-1, 64)
    steps = (groups.amax(1, keepdim=True) - groups.amin(1, keepdim=True)) / 15
    plain = torch.fake_quantize_per_channel_affine(
        groups, steps[:, 0], (-groups.amin(1) / steps[:, 0]).round().int(), 0, 0, 15
    )
    assert (ours - weight).abs().mean() < 0.98 * (plain - groups).abs().mean()

    model = trained(model_dir, tmp_path / "a", lora=True, weight_quantize_algo="hqq").model
    assert cli.main(["merge", f"--lora_path={tmp_path}/a", f"--output_dir={tmp_path}/b"]) == 0
    torch.testing.assert_close(logits(load_stock(tmp_path / "b")), logits(model), atol=1e-4, rtol=0)


def test_hqq_equals_its_own_package():
    quantizer = pytest.importorskip("hqq.core.quantize").Quantizer
    layer = tiny.model().model.layers[0].mlp.down_proj
    settings = {"nbits": 4, "group_size": 64, "optimize": True, "round_zero": True, "axis": 1}
    levels, meta = quantizer.quantize(layer.weight, **settings, device="cpu")
    theirs = quantizer.dequantize(levels, meta | {"compute_dtype": torch.float32})
    torch.testing.assert_close(BaseQuantization("hqq").pack(layer, torch.float32).weight, theirs)


def test_each_lora_ga_key_changes_its_start(model_dir, tmp_path):
    def factor(name, **keys):
        keys |= {"lora_ga": True, "lora_rank": 4, "learning_rate": 1e-12, "max_steps": 1}
        model = trained(model_dir, tmp_path / name, rows=tiny.token_rows()[:3], **keys).model
        return model.get_base_model().model.layers[0].self_attn.v_proj.lora_A["default"].weight[:4]

    usual = factor("usual")
    torch.testing.assert_close(factor("gamma", lora_ga_stable_gamma=4), 2 * usual)
    assert not torch.allclose(factor("samples", lora_ga_samples=1).abs(), usual.abs(), atol=0.01)
    with pytest.raises(InputError, match="No reply begins within"):
        factor("length", lora_ga_max_length=8)
