"""Cards that have no bf16, and the ways in which a device runs out of memory."""

import pytest
import torch

from llm.arguments import ModelArgument, TrainingArguments
from llm.errors import ScullerError
from llm.modeling import precision
from llm.modeling.devices import explaining_memory_errors
from llm.modeling.loading.builder import make_model
from tests.support import tiny

CPU = torch.device("cpu")


@pytest.fixture
def on_t4(monkeypatch):
    """The precision of a `bf16` run on a T4. The CPU then does that arithmetic in its place."""
    monkeypatch.setattr(precision, "has_native_bf16", lambda device: False)
    chosen = precision.choose_precision(TrainingArguments(bf16=True), torch.device("cuda"))
    assert chosen.compute == torch.float16
    for module in ("llm.modeling.loading.builder", "llm.training.trainer"):
        monkeypatch.setattr(f"{module}.choose_precision", lambda *_: chosen)
    return chosen


def saved(folder, gain):
    """A Llama whose first MLP gives very large activations."""
    model = tiny.model()
    with torch.no_grad():
        for name in ("gate_proj", "up_proj", "down_proj"):
            getattr(model.model.layers[0].mlp, name).weight.mul_(gain)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def test_a_model_that_overflows_fp16_trains_in_fp32(on_t4, job, tmp_path, monkeypatch):
    job.keys |= {"model_name_or_path": saved(tmp_path / "loud", 1000), "lora": True, "max_steps": 1}
    assert "overflows in fp16" in job.run(bf16=True)
    assert job.record()["execution"]["compute_dtype"] == "float32"
    assert any("overflows in fp16" in line for line in job.record()["fallbacks"])
    monkeypatch.undo()
    job.run(output_dir=tmp_path / "fp32")
    assert job.weights() == job.weights(tmp_path / "fp32")


def test_an_overflow_that_the_probe_misses_stops_the_run(on_t4, job, tmp_path, monkeypatch):
    monkeypatch.setattr("llm.modeling.loading.builder.overflows", lambda *_: False)
    keys = {"model_name_or_path": saved(tmp_path / "loud", 1000), "lora": True}
    printed = job.run(1, bf16=True, **keys)
    assert "Set bf16 to false" in printed and "skipped" not in printed


@pytest.mark.parametrize(
    ("family", "dtype"), [("llama", torch.float16), ("gemma3_text", torch.float32)]
)
def test_gemma_3_is_known_to_overflow_before_it_is_loaded(on_t4, family, dtype, tmp_path):
    tiny.model(family).save_pretrained(tmp_path)
    args = ModelArgument(model_name_or_path=str(tmp_path), lora=True)
    assert (
        make_model(args, on_t4, CPU, is_random=False, defers=True)
        .get_input_embeddings()
        .weight.dtype
        == dtype
    )


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("NPU allocator failed"),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("CUDA driver error: CUDA_ERROR_OUT_OF_MEMORY"),
        RuntimeError("Native API failed. Native API returns: UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY"),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes."),
        RuntimeError("unable to mmap 8 bytes from file <a>: Cannot allocate memory (12)"),
        RuntimeError("Invalid buffer size: 40.00 GiB"),
        RuntimeError("std::bad_alloc"),
        MemoryError(),
    ],
    ids=str,
)
def test_every_form_of_running_out_of_memory_is_recognized(error):
    with pytest.raises(ScullerError, match="ran out of memory"), explaining_memory_errors():
        raise RuntimeError("a pipeline's stage failed") from error


def test_a_real_allocation_fails_in_a_known_form_and_other_errors_pass():
    with pytest.raises(ScullerError, match="ran out of memory"), explaining_memory_errors():
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="illegal"), explaining_memory_errors():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
