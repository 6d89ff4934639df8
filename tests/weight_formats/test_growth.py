"""Converting, merging and quantizing do no work that grows faster than the layers."""

from collections import Counter

import pytest
import torch
from peft import LoraConfig, get_peft_model

from llm import cli
from llm.modeling.hub.hub_kernels import refusing_downloads
from llm.weight_formats import huggingface
from llm.weight_formats.megatron import reader
from tests.support import tiny
from tests.support.tuning import save_base

FEW, MANY = 2, 8


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folders = {layers: tmp_path_factory.mktemp("growth") for layers in (FEW, MANY)}
    for layers, folder in folders.items():
        base = save_base(folder / "base", num_hidden_layers=layers)
        with refusing_downloads():
            adapted = get_peft_model(tiny.model(num_hidden_layers=layers), LoraConfig())
        adapted.save_pretrained(folder / "adapter")
        words = [f"--model_name_or_path={base}", f"--output_dir={folder}/megatron"]
        assert cli.main(["convert", *words, "--saver=megatron", "--tensor_parallel_degree=2"]) == 0
    return folders


@pytest.mark.parametrize(
    "command",
    [
        "convert --model_name_or_path=megatron",
        "convert --model_name_or_path=base --saver=megatron --tensor_parallel_degree=2",
        "merge --model_name_or_path=base --lora_path=adapter",
        "quant --model_name_or_path=base --do_ptq --quant_type=weight_only_int8 --device=cpu",
    ],
)
def test_more_layers_open_no_more_files(command, inputs, tmp_path, monkeypatch):
    """Each opening parses every layer's entry, as does each listing of the whole model."""
    calls = Counter()

    def count(owner, name, applies=lambda *_: True):
        original = getattr(owner, name)

        def counted(*args, **kwargs):
            calls[name] += applies(*args)
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)

    count(huggingface, "safe_open")
    count(reader, "_load")
    for listing in ("state_dict", "named_modules"):
        count(torch.nn.Module, listing, lambda module, *_: isinstance(module, torch.nn.ModuleList))
    found = []
    for layers, folder in inputs.items():
        monkeypatch.chdir(folder)
        calls.clear()
        assert cli.main([*command.split(), f"--output_dir={tmp_path}/{layers}"]) == 0
        found.append(dict(calls))
    assert found[0] == found[1] and (calls["safe_open"] or calls["_load"])


def test_a_large_megatron_file_is_mapped_a_fixed_number_of_times(inputs, monkeypatch):
    monkeypatch.setattr(reader, "_LEAST_MAPPED_BYTES", 1)
    model, load, opened = reader.open_megatron(inputs[MANY] / "megatron/release"), reader._load, []
    monkeypatch.setattr(reader, "_load", lambda file: opened.append(file) or load(file))
    for name in model.names():
        model.read(name)
    # Joined matrices are read once for each of their parts.
    assert 2 < max(Counter(opened).values()) <= 3 * reader._MAPPINGS < len(model.names())
