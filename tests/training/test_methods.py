"""Each method resumes exactly, reloads without Sculler, and combines or is refused."""

import itertools
import json

import pytest
import torch

from llm.errors import InputError
from llm.modeling import precision
from tests.conftest import shared_file
from tests.support import tiny
from tests.support.pairwise import pairwise
from tests.support.processes import on_ranks
from tests.support.stock import assert_same_step, run_step
from tests.support.tuning import (
    GALORE,
    METHODS,
    QLORA_FORMATS,
    arguments,
    load_stock,
    logits,
    save_base,
    trained,
    trainer_for,
)

QLORA = {name: {"lora": True} | keys for name, keys in QLORA_FORMATS.items()}
# transformers cannot choose a block size.
QLORA["fp4"].pop("weight_blocksize")
EVERY = METHODS | QLORA | {"galore_8bit": GALORE | {"optim": "lion_8bit", "galore_rank": 40}}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Wide enough for whole 4-bit blocks and 8-bit optimizer state, and short of positions."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "max_position_embeddings": 64}
    return save_base(tmp_path_factory.mktemp("base"), initializer_range=0.05, **sizes)


@pytest.mark.parametrize("method", EVERY)
def test_it_learns_resumes_exactly_and_reloads(method, base, tmp_path):
    keys = EVERY[method] | {
        "max_steps": 6,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.005,
    }
    rows = tiny.token_rows()
    before = trainer_for(base, tmp_path / "start", **keys).evaluate(rows)["eval_loss"]
    whole = trained(base, tmp_path / "whole", **keys, save_strategy="steps", save_steps=3)
    assert whole.evaluate(rows)["eval_loss"] < before

    checkpoint = tmp_path / "whole/checkpoint-3"
    trained(base, tmp_path / "resumed", **keys, resume_from_checkpoint=checkpoint)
    (first,), (second,) = (tmp_path.glob(f"{run}/*.safetensors") for run in ("whole", "resumed"))
    assert first.read_bytes() == second.read_bytes()

    ours = logits(whole.model)
    for folder in ("whole", "whole/checkpoint-6"):
        torch.testing.assert_close(
            logits(load_stock(tmp_path / folder)), ours, atol=2e-5, rtol=1e-4
        )
    if hasattr(whole.model, "peft_config"):
        path = {"prefix_path" if method == "prefix" else "lora_path": tmp_path / "whole"}
        again = trainer_for(base, tmp_path / "again", **path)
        torch.testing.assert_close(logits(again.model), ours, atol=2e-5, rtol=1e-4)
        again.train()


@pytest.mark.parametrize("method", METHODS)
def test_every_pair_gives_the_plain_gradient_or_is_refused(
    method, base, tmp_path, monkeypatch, subtests, thorough
):
    # Noise that is the same for a token wherever it lies.
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda x, low=0, high=1, **_: x.fill_(high / 2))

    def step(**keys):
        keys = METHODS[method] | {"learning_rate": 0, "max_grad_norm": 0} | keys
        trainer = trainer_for(base, tmp_path, overwrite_output_dir=True, **keys)
        for weight in trainer.parallel.trained:  # a zero factor would hide the other's gradient
            weight.data += 0.02 * torch.randn(
                weight.shape, generator=torch.Generator().manual_seed(1)
            )
        return run_step(trainer)

    packed = {"zero_padding": True, "max_length": 256, "per_device_train_batch_size": 2}
    packed["gradient_accumulation_steps"] = 4
    bases = ({}, QLORA_FORMATS["nf4"], QLORA_FORMATS["int4"])
    cases = list((itertools.product if thorough else pairwise)(bases, ({}, packed), (False, True)))
    for packing in bases:
        with subtests.test(str(packing)):
            if packing and method in ("full", "galore", "llamapro", "freeze", "adamw_8bit"):
                with pytest.raises(InputError, match="weight_quantize_algo"):
                    step(**packing)
                continue
            # Stock code has no shifted attention.
            plain = step(**packing, fast_path=method == "longlora")
            assert all(gradient.any() for gradient in plain[1].values())
            for layout, recompute in (rest for first, *rest in cases if first == packing):
                assert_same_step(step(**packing, **layout, recompute=recompute), plain, 2e-5)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"lora": True, "prefix_tuning": True}, "one kind of adapter"),
        ({"pissa": True, "prefix_tuning": True}, "with lora (which pissa implies)"),
        ({"prefix_tuning": True, "new_tokens": "x"}, "holds the prefix alone"),
        ({"prefix_tuning": True, "shift_attn": True}, "only the first group"),
        ({"llamapro_num_new_blocks": 1, "use_dora": True}, "trained in full"),
        ({"adalora": True, "pissa": True}, "its own factors"),
        ({"adalora": True, "adalora_init_r": 8}, "must be above lora_rank"),
        ({"adalora": True, "lora": False}, "lora is false"),
        ({"lora": True, "use_galore": True}, "takes no adapter"),
        ({"weight_quantize_algo": "nf4"}, "Set lora"),
        ({"longlora": True, "fast_path": False}, "part of the fast path"),
        ({"weight_quantize_algo": "nf4", "lora": True, "weight_blocksize": 16}, "only 32, 64"),
        (QLORA["nf4"] | {"weight_double_quant_block_size": 64}, "only 256"),
        ({"recompute": True, "recompute_method": "block"}, "Set recompute_num_layers"),
        ({"use_llama_pro": True}, "llamapro_num_new_blocks instead"),
        ({"prefix_path": "./nowhere"}, "no such folder"),
        (
            {"do_train": False, "do_eval": True, "push_to_hub": True, "hub_model_id": "a/b"},
            "no model to",
        ),
    ],
    ids=str,
)
def test_what_cannot_combine_is_refused_at_parse_time(keys, reason, job, monkeypatch):
    monkeypatch.setattr("llm.run_finetune.finetune", None)
    assert reason in job.run(2, **keys)


@pytest.mark.parametrize(
    ("family", "keys", "reason"),
    [
        ("mixtral", {"lora": True, "weight_quantize_algo": "nf4"}, "86% of this model's layer"),
        ("mixtral", {"use_dora": True, "lora_target": "experts"}, "cannot adapt under use_dora"),
        ("bloom", {"longlora": True}, "needs flat batches"),
        ("gpt2", {"rope_scaling": "yarn"}, "not one rotary embedding"),
        ("lfm2", {"prefix_tuning": True}, "plain attention in every layer"),
        ("gemma4_text", {"prefix_tuning": True}, "keys of its own"),
        ("lfm2", {"llamapro_num_new_blocks": 1}, "cannot start as the identity"),
        ("mpt", {"recompute": True, "recompute_num_layers": 2}, "between its layers"),
        ("llama", {"llamapro_num_new_blocks": 3}, "at most the model's 2 layers"),
        ("llama", {"recompute": True, "no_recompute_layers": 2}, "layers are 0 to 1"),
        ("llama", {"freeze_trainable_layers": -3}, "within the model's 2 layers"),
        ("llama", {"freeze_trainable_layers": 1, "freeze_trainable_modules": "ffn"}, "mlp, post"),
        ("llama", {"lora": True, "additional_target": "head"}, "no module head"),
        ("llama", QLORA["int8"] | {"additional_target": "mlp"}, "cannot be trained in full"),
        ("llama", {"pissa": True, "lora_rank": 20}, "only 16 components"),
        ("llama", {"use_galore": True}, "would save nothing"),
        ("llama", GALORE | {"galore_target": "ffn"}, "no layer's name contains ffn"),
    ],
    ids=str,
)
def test_what_a_model_cannot_do_is_refused_before_its_weights_load(
    family, keys, reason, job, tmp_path
):
    base = save_base(tmp_path / "base", family)
    (base / "model.safetensors").unlink()
    assert reason in job.run(2, model_name_or_path=base, **keys)


@pytest.mark.parametrize("name", ["baichuan-inc/Baichuan2-7B-Base", "THUDM/chatglm2-6b", None])
def test_a_family_that_transformers_lacks_is_refused_by_name(name, job, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "chatglm"}')
    printed = job.run(2, model_name_or_path=name or tmp_path)
    assert (
        "transformers has no Baichuan" in printed or "has no ChatGLM model. Use a GLM-4" in printed
    )


def test_options_of_methods_that_are_off_are_named(job):
    idle = {
        "neftune_noise_alpha": 3,
        "num_prefix_tokens": 4,
        "weight_blocksize": 128,
        "recompute_granularity": "core_attn",
        "galore_rank": 4,
        "adalora_tinit": 2,
        "additional_target": "norm",
        "rope_scaling": "linear",
        "pissa_iter": 2,
    }
    (warning,) = [line for line in job.run(max_steps=1, **idle).splitlines() if "not apply" in line]
    assert all(name in warning for name in idle)


@pytest.mark.parametrize(
    "change",
    [{"neftune": True}, {"lora_plus_scale": 2}, QLORA_FORMATS["int8"], {"shift_attn": True}],
    ids=str,
)
def test_a_changed_method_does_not_resume(change, job):
    job.run(lora=True, max_steps=2, save_steps=1)
    printed = job.run(2, lora=True, max_steps=3, resume_from_checkpoint="true", **change)
    assert f"{next(iter(change))} was" in printed


@pytest.mark.parametrize(
    "method", ["adalora", "prefix", "pissa", "llamapro", "galore", "tokens", "nf4"]
)
def test_a_dry_run_knows_each_method(method, job):
    keys = {k: ",".join(v) if isinstance(v, list) else v for k, v in EVERY[method].items()}
    assert "GiB  in all" in job.run(dry_run=True, recompute=True, **keys)


@pytest.mark.thorough
def test_each_paddlenlp_fine_tuning_config_runs(job, tmp_path, subtests, monkeypatch):
    from llm.run_finetune import main

    families = {"gpt-3": "gpt2", "qwen": "qwen2", "baichuan": "llama", "chatglm2": "llama"}
    files = [
        file
        for file in sorted(shared_file("configs/paddlenlp").glob("*.json"))
        if json.loads(file.read_text()).get("do_train") and "pretrain" not in file.name
    ]
    assert len(files) == 23
    for file in files:
        family = families.get(name := file.name.partition("__")[0], name)
        (folder := tmp_path / file.stem).mkdir()
        monkeypatch.chdir(folder)
        flags = [f"--model_name_or_path={save_base(folder / 'base', family)}", "--max_steps=2"]
        with subtests.test(file.name):
            assert (
                main(
                    [
                        str(file),
                        *flags,
                        f"--dataset_name_or_path={job.keys['dataset_name_or_path']}",
                    ]
                )
                == 0
            )
            (record,) = folder.glob("checkpoints/*/run.json")
            assert json.loads(record.read_text())["results"]["eval_loss"] > 0


def test_the_variants_default_alphas(base, tmp_path):
    def scale(**keys):
        model = trainer_for(base, tmp_path, lora_rank=4, **keys).model
        return model.get_decoder().layers[0].mlp.up_proj.scaling["default"]

    assert [scale(lora=True), scale(rslora=True), scale(pissa=True)] == [2, 4 / 4**0.5, 1]
    assert scale(rslora=True, lora_alpha=6) == pytest.approx(
        scale(rslora=True, pissa=True, lora_alpha=6)
    )
    assert not arguments(base, tmp_path, lora=False, rslora=True)[0].lora


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("method", EVERY)
def test_bf16_keeps_fp32_updates_and_stays_close(method, device, base, tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "has_native_bf16", lambda device: True)
    keys = EVERY[method] | {"device": device, "max_steps": 2, "learning_rate": 0.003}
    exact = trained(base, tmp_path / "fp32", **keys)
    fused = {"fuse_attention_qkv": True, "fuse_attention_ffn": True, "recompute": True}
    half = trained(base, tmp_path / "bf16", bf16=True, **keys, **fused)
    assert {weight.dtype for weight in half.parallel.trained} == {torch.float32}
    assert half.results["train_loss"] == pytest.approx(exact.results["train_loss"], rel=2e-3)
    assert half.updater.gradient_norm == pytest.approx(exact.updater.gradient_norm, rel=0.1)


RANKED = ("adalora", "pissa", "prefix", "galore", "tokens", "nf4")


def train_each(base, out):
    for method in RANKED:
        trained(base, out / method, per_device_train_batch_size=4, **EVERY[method])


def test_two_ranks_train_as_one(base, tmp_path):
    on_ranks(2, train_each, base, tmp_path)
    for method in RANKED:
        one = trained(base, tmp_path / f"one-{method}", **EVERY[method]).model
        torch.testing.assert_close(
            logits(load_stock(tmp_path / method)), logits(one), atol=1e-3, rtol=0
        )
