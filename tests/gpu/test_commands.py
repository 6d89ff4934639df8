"""Each command on CUDA, against its result on the CPU. The card may be real or simulated."""

import copy
import json
import socket

import pytest
import torch
from safetensors.torch import load_file

from llm import cli
from llm.arguments import GenerateArgument, InferenceArgument
from llm.inference import Predictor, load_pretrained
from llm.inference.engine import Engine
from llm.inference.scoring import ScoringRequest
from tests.checkpoint.test_small_updates import WIDE, flat, kept_share
from tests.inference.test_engine import (
    ENDS,
    MODELS,
    PROMPTS,
    replies,
    scores,
    stock_reply,
    stock_score,
)
from tests.support import tiny
from tests.support.quant_job import BALANCED, TOKENS, distance, load, logits
from tests.support.stock import assert_same_step, one_step_trainer, run_step, stock_step, with_lora
from tests.support.tuning import METHODS, QLORA_FORMATS, save_base, trainer_for

pytestmark = pytest.mark.gpu

ROWS = tiny.token_rows()
TUNINGS = {name: METHODS[name] for name in ("full", "lora", "dora", "adalora", "prefix", "galore")}
TUNINGS |= {name: {"lora": True} | QLORA_FORMATS[name] for name in ("nf4", "int8")}
TUNINGS["joined"] = {"lora": True, "fuse_attention_qkv": True, "fuse_attention_ffn": True}


def is_ampere():
    """Older cards have neither flash attention, bf16 nor Triton."""
    return torch.cuda.get_device_capability() >= (8, 0)


def error(found, exact):
    """Between two sets of named tensors, as a share of the second's norm."""
    ours, theirs = (torch.cat([each[n].cpu().flatten() for n in exact]) for each in (found, exact))
    return ((ours - theirs).norm() / theirs.norm()).item()


def on_host(step):
    loss, gradients = step
    return loss, {name: gradient.cpu() for name, gradient in gradients.items()}


def losses(record):
    return [log["loss"] for log in record["history"] if "loss" in log]


def weights(folder):
    (file,) = folder.glob("*.safetensors")
    return load_file(file)


@pytest.mark.parametrize(
    "family", ["qwen2", "qwen3", "gemma2", "mixtral", "phi3", "gpt_neox", "gpt2", "bloom"]
)
def test_fp32_equals_stock(family, tmp_path):
    model = with_lora(tiny.model(family))
    expected = stock_step(model, ROWS)
    trainer = one_step_trainer(model.cuda(), ROWS, tmp_path, device="cuda")
    assert_same_step(on_host(run_step(trainer)), expected, tolerance=1e-4)
    assert trainer.runner.describe()["kernels"] == ("triton" if is_ampere() else "torch")


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gemma3_text", "gpt2"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("joined", [False, True], ids=["stem", "joined"])
def test_16_bits_stay_close_to_stock(family, lora, joined, tmp_path):
    model = with_lora(tiny.model(family)) if lora else tiny.model(family)
    stock_loss, expected = stock_step(model, ROWS)
    keys = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    keys |= {} if joined else {"micro_batch_tokens": 0, "recompute": True}
    trainer = one_step_trainer(model.cuda(), ROWS, tmp_path, device="cuda", bf16=True, **keys)
    loss, found = run_step(trainer)
    ran = trainer.runner.describe()
    fast = ("varlen", "triton") if is_ampere() else ("per_segment", "torch")
    assert (ran["attention"], ran["kernels"]) == fast, trainer.fallbacks
    assert trainer.runner.precision.compute == (torch.bfloat16 if is_ampere() else torch.float16)
    assert trainer.optimizer.defaults["fused"] and bool(trainer.token_budget) == joined
    assert loss == pytest.approx(stock_loss, rel=5e-3)
    assert error(found, expected) < 0.05


@pytest.mark.parametrize("name", TUNINGS)
@pytest.mark.parametrize("recompute", [False, True], ids=["kept", "recomputed"])
def test_each_method_takes_the_step_that_it_takes_on_a_cpu(name, recompute, model_dir, tmp_path):
    keys = TUNINGS[name] | {"recompute": recompute, "max_grad_norm": 0}
    keys |= {"max_steps": 6, "learning_rate": 0} if name == "adalora" else {}
    on_cpu = trainer_for(model_dir, tmp_path / "cpu", **keys)
    on_cuda = trainer_for(model_dir, tmp_path / "cuda", **keys, device="cuda", bf16=True)
    with torch.no_grad():  # one start for both, at which every factor has a gradient
        for ours, theirs in zip(on_cuda.parallel.trained, on_cpu.parallel.trained, strict=True):
            ours.copy_(theirs.add_(0.02 * torch.randn_like(theirs)))
    (loss, found), (exact_loss, expected) = run_step(on_cuda), run_step(on_cpu)
    assert loss == pytest.approx(exact_loss, rel=5e-3)
    assert error(found, expected) < 0.05


@pytest.mark.parametrize(("half", "lora"), [("bf16", False), ("fp16", False), ("fp16", True)])
@pytest.mark.many_steps
def test_the_command_learns_and_resumes(job, half, lora, tmp_path):
    job.keys |= {"lora": lora, "max_steps": 6, "save_steps": 3, "learning_rate": 0.003}
    job.keys |= {"do_eval": True, "eval_steps": 6, "eval_on_start": True}
    job.run(output_dir=tmp_path / "cpu")
    exact = job.record(tmp_path / "cpu")
    job.keys |= {"device": "gpu", half: True}
    job.run()
    record, unbroken, halfway = job.record(), weights(job.out), weights(job.out / "checkpoint-3")
    assert record["hardware"]["device"] == "cuda"
    assert record["results"]["eval_loss"] < record["history"][0]["eval_loss"] - 0.03
    assert losses(record) == pytest.approx(losses(exact), abs=0.02)
    assert record["results"]["eval_loss"] == pytest.approx(exact["results"]["eval_loss"], abs=0.02)
    assert {tensor.dtype for tensor in halfway.values()} == {torch.float32}
    assert "at step 3" in job.run(resume_from_checkpoint=job.out / "checkpoint-3")
    # A real card sums in no fixed order, so the two are compared with how far the steps moved.
    assert error(weights(job.out), unbroken) < 0.05 * error(halfway, unbroken)


@pytest.mark.many_steps
def test_small_updates_survive_bf16(job, tmp_path):
    base = save_base(tmp_path / "base")
    (model := tiny.model(**WIDE).bfloat16()).save_pretrained(base)
    job.keys |= {"model_name_or_path": base, "learning_rate": 5e-5, "max_steps": 2}
    job.run(output_dir=tmp_path / "cpu", save_dtype="float32")
    for key in ("bf16", "pure_bf16"):
        job.run(output_dir=tmp_path / key, device="cuda", **{key: True})
        ends = (flat(load(tmp_path / name)) for name in ("cpu", key))
        assert kept_share(flat(model), *ends) == pytest.approx(1, abs=0.1)


@pytest.mark.many_steps
def test_fp16_finds_its_loss_scale(job, tmp_path):
    job.keys |= {"lora": True, "max_steps": 2}
    job.run(output_dir=tmp_path / "cpu")
    assert "Step 1 overflowed" in job.run(device="gpu", fp16=True, scale_loss=2**22)
    found, exact = (job.record(folder)["history"][:2] for folder in (job.out, tmp_path / "cpu"))
    for ours, theirs in zip(found, exact, strict=True):  # so the first step was not lost
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=0.02)
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=0.005)


@pytest.mark.many_steps
def test_the_shipped_lora_config_runs_offline(model_dir, data_dir, tmp_path, monkeypatch, capsys):
    def offline(*address, **_):
        asked.append(address)
        raise OSError("The network is unreachable")

    def sculler(*words):
        assert cli.main(list(map(str, words))) == 0, capsys.readouterr()

    asked, out = [], tmp_path / "out"
    monkeypatch.setattr(socket, "getaddrinfo", offline)
    monkeypatch.setattr(socket.socket, "connect", offline)
    job = ["finetune", "sculler:config/qwen/lora.json", "--model_name_or_path", model_dir]
    job += ["--dataset_name_or_path", data_dir]
    sculler(*job, "--output_dir", tmp_path / "cpu", "--device", "cpu", "--no_bf16")
    sculler(*job, "--output_dir", out, "--save_total_limit", 2)
    unbroken = weights(out)
    sculler(*job, "--output_dir", out, "--resume_from_checkpoint", out / "checkpoint-3")
    record, exact = (json.loads((f / "run.json").read_text()) for f in (out, tmp_path / "cpu"))
    assert record["hardware"]["device"] == "cuda" and record["resumed_from"].endswith("-3")
    assert record["execution"]["fused_rms_norm"] and record["execution"]["micro_batch_tokens"]
    assert record["results"]["eval_loss"] == pytest.approx(exact["results"]["eval_loss"], abs=0.01)
    assert error(weights(out), unbroken) < 0.01

    def generated(device):
        file = tmp_path / f"{device}.jsonl"
        files = ["--dataset_name_or_path", data_dir / "test.json", "--output_file", file]
        sculler("generate", "--model_name_or_path", out, *files, *keys, "--device", device)
        return file.read_text()

    keys = ["--max_new_tokens", 6]
    assert generated("cuda") == generated("cpu")
    assert not asked


@pytest.mark.many_steps
def test_pretraining_follows_the_cpu(pretrain, tmp_path):
    pretrain.keys |= {"save_steps": 2, "learning_rate": 0.003}
    pretrain.run(output_dir=tmp_path / "cpu", learning_rate=0, max_steps=1, save_dtype="float32")
    # A card draws other random weights, so both go on from these.
    design = ("num_layers", "hidden_size", "num_attention_heads", "num_query_groups")
    pretrain.keys |= dict.fromkeys(design) | {"model_name_or_path": tmp_path / "cpu"}
    pretrain.keys["continue_training"] = True
    pretrain.run(output_dir=tmp_path / "exact")
    pretrain.run(device="cuda", bf16=True)
    record = pretrain.record()
    assert record["hardware"]["device"] == "cuda" and record["execution"]["micro_batch_tokens"]
    assert losses(record) == pytest.approx(losses(pretrain.record(tmp_path / "exact")), abs=0.01)


@pytest.mark.many_steps
def test_pretraining_from_scratch_resumes(pretrain):
    pretrain.keys |= {"device": "cuda", "bf16": True, "save_steps": 1, "save_dtype": "float32"}
    pretrain.run()
    unbroken, first = weights(pretrain.out), weights(pretrain.out / "checkpoint-1")
    pretrain.run(resume_from_checkpoint=pretrain.out / "checkpoint-1")
    assert error(weights(pretrain.out), unbroken) < 0.05 * error(first, unbroken)


@torch.no_grad()
def chances(model, prompt, tokens):
    """Before each token of a reply, the log-probabilities of all: [reply, vocabulary]."""
    inputs = torch.tensor([prompt + tokens[:-1]])
    logits = model.eval()(input_ids=inputs, attention_mask=torch.ones_like(inputs)).logits
    return logits[0, -len(tokens) :].log_softmax(-1)


@pytest.mark.parametrize("name", ["qwen2", "gemma2", "mixtral", "gpt2", "bloom", "lora", "prefix"])
def test_generating_and_scoring_equal_stock(name):
    on_cpu = MODELS[name]()
    on_cpu.generation_config.eos_token_id = ENDS
    model, most = copy.deepcopy(on_cpu).cuda(), {"max_new_tokens": 8}
    for keys in ({}, {"repetition_penalty": 1.5}):
        expected = [stock_reply(on_cpu, prompt, 8, eos_token_id=ENDS, **keys) for prompt in PROMPTS]
        assert [reply.tokens for reply in replies(model, **most, **keys)[0]] == expected

    ranks = []
    for prompt, reply in zip(PROMPTS, replies(model, top_p=0.3, **most)[0], strict=True):
        for logs, token in zip(chances(on_cpu, prompt, reply.tokens), reply.tokens, strict=True):
            assert logs[logs > logs[token]].exp().sum() < 0.301  # it lies in the nucleus
            ranks.append((logs > logs[token]).sum())
    assert max(ranks) > 0

    asked = [ScoringRequest(prompt, [[7], [8, 9]]) for prompt in PROMPTS]
    exact = [[stock_score(on_cpu, q.prompt, c) for c in q.continuations] for q in asked]
    torch.testing.assert_close(scores(Engine.of(model, 4), asked), exact, atol=1e-3, rtol=0)
    half = model.to(torch.bfloat16 if is_ampere() else torch.float16)
    torch.testing.assert_close(scores(Engine.of(half, 4), asked), exact, atol=0.3, rtol=0)
    for prompt, reply in zip(PROMPTS, replies(half, **most)[0], strict=True):
        logs = chances(on_cpu, prompt, reply.tokens)
        chosen = logs[range(len(logs)), reply.tokens]
        assert (logs.max(-1).values - chosen).max() < 0.15  # the likeliest, or a near tie


def test_the_eval_command_scores_as_on_a_cpu(model_dir, corpus, tmp_path):
    def perplexity(device):
        words = ["eval", f"--model_name_or_path={model_dir}", "--task=ppl", f"--data_path={corpus}"]
        assert cli.main([*words, f"--output_dir={tmp_path / device}", f"--device={device}"]) == 0
        record = json.loads((tmp_path / device / "run.json").read_text())
        assert record["hardware"]["device"] == device
        return record["results"]["ppl_perplexity"]

    assert perplexity("cuda") == pytest.approx(perplexity("cpu"), rel=1e-4)


def test_a_model_spills_from_the_gpu_to_the_host(model_dir):
    def answer(**keys):
        model, tokenizer = load_pretrained(InferenceArgument(model_name_or_path=model_dir, **keys))
        predictor = Predictor(model, tokenizer, GenerateArgument(max_new_tokens=9))
        return model, predictor.generate(["Hi", "Where is my parcel?"])

    model, found = answer(max_memory={"0": "120KB", "cpu": "1GB"})
    assert "cpu" in model.hf_device_map.values() and found == answer(device="cpu")[1]


@pytest.mark.parametrize("family", ["qwen2", "mixtral", "gpt2"])
@pytest.mark.parametrize(
    "keys",
    [
        {"do_gptq": True, "do_awq": True, "auto_clip": True, "gptq_correction": True},
        {"do_ptq": True, "smooth_piecewise_search": True, "smooth_k_piece": 1, **BALANCED},
        {"do_qat": True, "lora": True, "max_steps": 2},
    ],
    ids=["gptq", "a8w8", "qat"],
)
@pytest.mark.many_steps
def test_quantizing_on_cuda_is_as_good_as_on_a_cpu(family, keys, quant):
    source = quant.use(tiny.model(family))
    on_cpu = load(quant.export(**keys))
    folder = quant.export(**keys, device="cuda", bf16=True, do_eval=True)
    results = quant.record()["results"]
    assert results["eval_loss"] == pytest.approx(results["float_eval_loss"], abs=0.1)
    # By the median token, since any rounding may send one to another expert.
    exact = logits(source)
    ours, theirs = ((logits(each) - exact).norm(dim=-1) for each in (load(folder), on_cpu))
    assert ours.median() < 1.5 * theirs.median()
    on_cuda, _ = load_pretrained(InferenceArgument(model_name_or_path=str(folder), dtype="float32"))
    with torch.no_grad():
        assert distance(on_cuda(TOKENS.cuda()).logits.cpu(), load(folder)) < 0.05


def test_a_gguf_mix_is_measured_and_rounded_on_cuda(quant):
    pytest.importorskip("gguf")
    quant.use(tiny.model(hidden_size=32, intermediate_size=256, num_hidden_layers=1))
    keys = {"export_format": "gguf", "target_bits": 5, "do_gptq": True, "max_samples": 2}
    quant.export(**keys, device="cuda", bf16=True)
    assert 0 < quant.record()["results"]["check_kl"] < 0.1
