"""Loading a model downloads no kernel, unless the user allows it."""

import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, RwkvConfig
from transformers.utils import is_kernels_available

from llm.arguments import ModelArgument
from llm.modeling.hub import hub_kernels
from llm.modeling.loading import pretrained
from tests.conftest import ROOT
from tests.support import tiny
from tests.support.quant_job import distance, load
from tests.support.tuning import save_base

pytestmark = pytest.mark.skipif(not is_kernels_available(), reason="needs the `kernels` package")


@pytest.fixture
def asked(monkeypatch):
    """The kernels that transformers asks the hub for."""

    def download(name, **_):
        names.append(name)
        raise FileNotFoundError(name)

    names = []
    monkeypatch.delenv(hub_kernels.SWITCH, raising=False)
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel_hub", download)
    return names


@pytest.mark.parametrize(
    "keys",
    [
        {"attn_implementation": "kernels-community/flash-attn2"},
        {"_attn_implementation": "flash_attention_2"},
        {"experts_implementation": "sonicmoe"},
    ],
    ids=str,
)
def test_a_config_cannot_ask_for_a_kernel(keys, asked, tmp_path):
    file = save_base(tmp_path, "mixtral") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))
    assert distance(load(tmp_path), tiny.model("mixtral")) < 1e-5
    assert not asked


def test_a_model_that_fetches_its_own_kernel_needs_the_users_word(asked, monkeypatch):
    for check in ("is_ninja_available", "is_torch_cuda_available"):
        monkeypatch.setattr(f"transformers.models.rwkv.modeling_rwkv.{check}", lambda: True)
    config = RwkvConfig(vocab_size=8, hidden_size=8, num_hidden_layers=2)
    pretrained.build_empty(ModelArgument(), config, torch.float32)
    assert not asked
    monkeypatch.setenv(hub_kernels.SWITCH, "YES")
    pretrained.build_empty(ModelArgument(), config, torch.float32)
    assert set(asked) == {"kernels-community/rwkv"}


def test_transformers_swaps_no_layer_unless_the_user_says_so(asked, model_dir, monkeypatch):
    assert AutoModelForCausalLM.from_pretrained(model_dir).use_kernels  # its own default
    assert not load(model_dir).use_kernels
    monkeypatch.setenv(hub_kernels.SWITCH, "YES")
    assert load(model_dir).use_kernels


@pytest.mark.parametrize("verb", ["finetune", pytest.param("merge", marks=pytest.mark.thorough)])
def test_lora_imports_bitsandbytes_without_its_kernel(verb, job, tmp_path):
    """In a new process, since only the first import asks. It does so on a CPU with bf16."""
    pytest.importorskip("bitsandbytes")
    script = """if True:
        import sys, kernels
        from llm import cli
        kernels.get_kernel = lambda name, **_: sys.exit(f"asked for {name}")
        sys.exit(cli.main(sys.argv[1:]) or "bitsandbytes" not in sys.modules)
    """
    words = job.words(lora=True, max_steps=1)
    if verb == "merge":
        job.run(lora=True, max_steps=1)
        words = ["merge", f"--lora_path={job.out}", f"--output_dir={tmp_path / 'merged'}"]
    command = [sys.executable, "-c", script, *words]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "gemm_4bit" not in done.stderr, done.stderr
