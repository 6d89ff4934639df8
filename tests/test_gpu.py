"""The CUDA path, on random models: `pytest -m gpu`."""

import pytest
import torch
from safetensors.torch import load_file

from llm.arguments import GenerateArgument, InferenceArgument
from llm.inference import Predictor, load_pretrained
from llm.inference.engine import Engine
from llm.inference.scoring import Choices
from tests import tiny
from tests.quant import BALANCED, TOKENS, distance, load
from tests.stock import assert_same_step, one_step_trainer, run_step, stock_step, with_lora
from tests.test_decoding import ENDS, MODELS, PROMPTS, replies, scores, stock_reply, stock_score

pytestmark = pytest.mark.gpu

ROWS = tiny.token_rows()


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gemma2", "mixtral", "gpt2", "bloom"])
def test_fp32_equals_stock(family, tmp_path):
    model = with_lora(tiny.model(family)).cuda()
    trainer = one_step_trainer(model, ROWS, tmp_path, device="cuda")
    assert_same_step(run_step(trainer), stock_step(model, ROWS), tolerance=1e-4)


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "mistral", "gemma3_text", "gpt2"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("size", [1, 8])
def test_bf16_takes_the_varlen_kernel_and_stays_close(family, lora, size, tmp_path):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("flash attention needs Ampere or later")
    model = (with_lora(tiny.model(family)) if lora else tiny.model(family)).cuda()
    stock_loss, expected = stock_step(model, ROWS)
    batching = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size}
    trainer = one_step_trainer(
        model, ROWS, tmp_path, device="cuda", bf16=True, recompute=True, **batching
    )
    loss, found = run_step(trainer)
    assert trainer.runner.describe()["attention"] == "varlen", trainer.fallbacks
    assert trainer.optimizer.defaults["fused"]
    assert loss == pytest.approx(stock_loss, rel=5e-3)
    ours, exact = (torch.cat([g.flatten() for g in each.values()]) for each in (found, expected))
    assert (ours - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("half", ["bf16", "fp16"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_the_command_learns_and_resumes(job, half, lora):
    job.keys |= {"device": "gpu", half: True, "lora": lora, "num_train_epochs": 3, "save_steps": 9}
    job.run(do_eval=True, eval_steps=18, eval_on_start=True)
    record = job.record()
    assert record["hardware"]["device"] == "cuda"
    assert record["results"]["eval_loss"] < record["history"][0]["eval_loss"] - 0.1
    (file,) = (job.out / "checkpoint-9").glob("*.safetensors")
    assert {tensor.dtype for tensor in load_file(file).values()} == {torch.float32}
    job.run(do_eval=True, resume_from_checkpoint=job.out / "checkpoint-9")
    resumed = job.record()["results"]["eval_loss"]
    assert resumed == pytest.approx(record["results"]["eval_loss"], rel=2e-2)


@pytest.mark.parametrize("name", ["qwen2", "gemma2", "mixtral", "gpt2", "bloom", "lora", "prefix"])
def test_generating_and_scoring_equal_stock(name):
    model = MODELS[name]().cuda()
    model.generation_config.eos_token_id = ENDS
    expected = [stock_reply(model, prompt, eos_token_id=ENDS) for prompt in PROMPTS]
    assert [reply.tokens for reply in replies(model)[0]] == expected
    assert all(reply.tokens for reply in replies(model, top_p=0.9, repetition_penalty=1.2)[0])
    asked = [Choices(prompt, [[7], [8, 9]]) for prompt in PROMPTS]
    exact = [[stock_score(model, q.prompt, c) for c in q.continuations] for q in asked]
    torch.testing.assert_close(scores(Engine.of(model, 4), asked), exact, atol=1e-3, rtol=0)
    half = model.to(torch.bfloat16)
    torch.testing.assert_close(scores(Engine.of(half, 4), asked), exact, atol=0.3, rtol=0)
    assert all(reply.tokens for reply in replies(half)[0])


def test_a_model_spills_from_the_gpu_to_the_host(model_dir):
    def answer(**keys):
        model, tokenizer = load_pretrained(InferenceArgument(model_name_or_path=model_dir, **keys))
        predictor = Predictor(model, tokenizer, GenerateArgument(max_new_tokens=9))
        return model, predictor.generate(["Hi", "Where is my parcel?"])

    model, found = answer(max_memory={"0": "140KB", "cpu": "1GB"})
    assert "cpu" in model.hf_device_map.values() and found == answer()[1]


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
def test_quantizing_on_cuda_scores_what_it_saves(family, keys, quant):
    quant.use(tiny.model(family))
    folder = quant.export(**keys, device="cuda", bf16=True, do_eval=True)
    results = quant.record()["results"]
    assert results["eval_loss"] == pytest.approx(results["float_eval_loss"], abs=0.1)
    on_cuda, _ = load_pretrained(InferenceArgument(model_name_or_path=str(folder), dtype="float32"))
    with torch.no_grad():
        assert distance(on_cuda(TOKENS.cuda()).logits.cpu(), load(folder)) < 0.05
