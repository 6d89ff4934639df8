"""An adapter knows its base by the weights, wherever they lie and however they are stored."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from llm import cli
from llm.errors import InputError
from tests.conftest import Job
from tests.support import stock, tiny
from tests.support.processes import ranks
from tests.support.quant_job import BALANCED, INT4, INT8, W8A8, load

REFUSAL = "was trained on other weights than those of"


def sculler(verb, **keys):
    return cli.main([verb, *(f"--{key}={value}" for key, value in keys.items())])


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def adapter(model_dir, data_dir, tmp_path_factory):
    """Lightly tuned: its update is about 1% of the weights that it changes."""
    job = Job(model_dir, data_dir, tmp_path_factory.mktemp("adapter"), None)
    job.keys |= {"data_cache": tmp_path_factory.mktemp("cache")}
    assert cli.main(job.words(lora=True, max_steps=2, learning_rate=1e-3)) == 0
    return job.out


@pytest.fixture(scope="module")
def merged(adapter, tmp_path_factory):
    """The nearest thing to the base: only the linear layers differ, and by little."""
    out = tmp_path_factory.mktemp("merged")
    assert sculler("merge", lora_path=adapter, output_dir=out) == 0
    return out


@pytest.fixture
def use(job, tmp_path, capsys):
    """Puts an adapter on a base by one of the commands, and returns the status and the log."""

    def run(verb, adapter, base, **keys):
        (quiz := tmp_path / "quiz.csv").write_text("Why?,a,b,c,d,A\n")
        shutil.rmtree(job.out, ignore_errors=True)
        keys |= {
            "finetune": job.keys | {"max_steps": 1},
            "merge": {"output_dir": job.out},
            "quant": {"output_dir": job.out, **INT8},
            "generate": {"prompt": "Hi", "max_new_tokens": 1},
            "eval": {"output_dir": job.out, "task": "arc", "data_path": quiz},
        }[verb]
        capsys.readouterr()
        status = sculler(verb, **keys | {"lora_path": adapter, "model_name_or_path": base})
        return status, capsys.readouterr().err

    return run


@pytest.mark.parametrize("verb", ["finetune", "merge", "quant", "generate", "eval"])
def test_other_weights_are_refused_unless_they_are_meant(verb, use, job, adapter, merged):
    status, log = use(verb, adapter, merged)
    assert status == 2 and REFUSAL in log and "set allow_other_base" in log
    assert not job.out.exists()
    status, log = use(verb, adapter, merged, allow_other_base=True)
    assert status == 0 and REFUSAL in log and "allow_other_base (" not in log
    assert verb == "generate" or REFUSAL in " ".join(job.record()["fallbacks"])


def test_a_base_that_was_changed_in_place_is_noticed(job, model_dir, tmp_path):
    base = shutil.copytree(model_dir, tmp_path / "base")
    job.run(model_name_or_path=base, prefix_tuning=True, max_steps=1)
    load(job.out)
    model = tiny.model()
    model.model.layers[1].mlp.up_proj.weight.data *= 1.05
    save(model, base)
    for folder in (job.out, job.out / "checkpoint-1"):
        with pytest.raises(InputError, match=r"layers\.1\.mlp\.up_proj\.weight differs"):
            load(folder)


@pytest.mark.parametrize("verb", ["merge", "generate"])
@pytest.mark.parametrize("change", ["resharded", "bfloat16", "float16", "padded", "megatron"])
def test_the_same_weights_in_another_form_are_the_same_base(
    change, verb, use, adapter, model_dir, tmp_path
):
    model, base = tiny.model(), tmp_path / "elsewhere"
    if change == "megatron":
        assert sculler("convert", model_name_or_path=model_dir, output_dir=base) == 0
    elif change == "padded":
        model.resize_token_embeddings(tiny.VOCABULARY + 128, mean_resizing=False)
        save(model, base)
    else:
        save(model.to(getattr(torch, change, torch.float32)), base, max_shard_size="20KB")
    status, log = use(verb, adapter, base)
    assert status == 0 and REFUSAL not in log and "was tuned on" not in log


@pytest.mark.parametrize(
    "keys",
    [
        INT4,
        W8A8 | {"smooth": True},
        W8A8 | BALANCED,
        {"do_awq": True, "export_format": "compressed-tensors"},
    ],
    ids=["int4", "smoothed", "shifted", "awq"],
)
def test_an_export_is_the_base_that_it_was_made_from(keys, use, quant, adapter, model_dir):
    export = quant.export(**keys)
    status, log = use("generate", adapter, export)
    assert status == 0 and REFUSAL not in log and "was tuned on" not in log

    status, log = use("generate", adapter, quant.export(**keys, lora_path=adapter))
    assert status == 2 and REFUSAL in log  # it has the adapter in it already


def test_another_tools_export_is_told_by_its_embedding(use, quant, adapter):
    (quant.export(**W8A8, smooth=True) / "base_weights.json").unlink()
    status, log = use("generate", adapter, quant.out)
    assert status == 0 and "was tuned on" in log  # the rest cannot be compared

    model = tiny.model()
    model.get_input_embeddings().weight.data *= 1.05
    quant.use(model)
    (quant.export(**INT8) / "base_weights.json").unlink()
    for verb in ("generate", "merge"):
        assert "embed_tokens.weight differs" in use(verb, adapter, quant.out)[1]


@pytest.mark.parametrize("start", ["packed", "export", "bf16", "the user's own"])
def test_the_record_is_of_the_float_base_however_it_was_loaded(
    start, use, job, quant, model_dir, merged, tmp_path
):
    keys = {"lora": True, "max_steps": 1, "output_dir": (adapter := tmp_path / "adapter")}
    if start == "packed":
        job.run(**keys, weight_quantize_algo="weight_only_int4")
    elif start == "export":
        job.run(**keys, model_name_or_path=quant.export(**INT4))
    else:
        model = tiny.model().to(torch.bfloat16 if start == "bf16" else torch.float32)
        trainer = stock.one_step_trainer(stock.with_lora(model), tiny.token_rows(), adapter)
        trainer.train()
        trainer.save_model()
    for verb in ("generate", "merge"):
        assert use(verb, adapter, model_dir)[0] == 0
        assert REFUSAL in use(verb, adapter, merged)[1]


@pytest.mark.parametrize("verb", ["merge", "generate"])
def test_an_adapter_without_a_record_is_held_to_the_base_that_it_names(
    verb, use, adapter, merged, model_dir, tmp_path
):
    old = shutil.copytree(adapter, tmp_path / "old")
    (old / "base_weights.json").unlink()
    cast = save(tiny.model().bfloat16(), tmp_path / "Tiny-Base-bf16")
    assert use(verb, old, cast)[0] == 0
    status, log = use(verb, old, merged)
    assert status == 2 and REFUSAL in log

    config = json.loads((file := old / "adapter_config.json").read_text())
    file.write_text(json.dumps(config | {"base_model_name_or_path": "/gone/tiny-base"}))
    assert use(verb, old, cast)[0] == 0
    status, log = use(verb, old, merged)
    assert status == 2 and "was tuned on /gone/tiny-base" in log and "set allow_other_base" in log
    status, log = use(verb, old, merged, allow_other_base=True)
    assert status == 0 and "by allow_other_base" in log


def test_it_stays_a_plain_peft_adapter(adapter, model_dir, recwarn):
    PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_dir), adapter)
    assert not [warning for warning in recwarn if "peft" in warning.filename]


@pytest.mark.parametrize(("text", "message"), [("{", "is damaged"), ('{"version": 2}', "newer")])
def test_a_record_that_cannot_be_read_is_a_short_error(
    text, message, use, adapter, model_dir, tmp_path
):
    copy = shutil.copytree(adapter, tmp_path / "copy")
    (copy / "base_weights.json").write_text(text)
    status, log = use("merge", copy, model_dir)
    assert status == 2 and message in log


def test_a_sharded_run_checks_and_records_the_same(job, adapter, merged):
    def statuses(**keys):
        words = job.words(lora_path=adapter, sharding="stage3", max_steps=1, **keys)
        with ranks(2, cli.main, words) as started:
            return [each.result() for each in started], started[0].printed

    found, printed = statuses(model_name_or_path=merged)
    assert found == [2, 2] and REFUSAL in printed
    assert statuses()[0] == [0, 0]
    records = [json.loads((f / "base_weights.json").read_text()) for f in (adapter, job.out)]
    assert records[0] == records[1]
