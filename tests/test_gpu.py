"""The CUDA path, on random models: `pytest -m gpu`."""

import pytest
import torch
from safetensors.torch import load_file

from tests import tiny
from tests.stock import assert_same_step, one_step_trainer, run_step, stock_step, with_lora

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
