"""One command's result as another's input, where the two may not belong together."""

import json
import shutil

import numpy as np
import pytest

from llm import cli
from llm.data.indexed.files import IndexedWriter
from tests.checkpoint.test_resume import stop_at
from tests.reporting.test_report import rows_of
from tests.support import tiny
from tests.support.processes import run_on_ranks


def test_an_adapter_that_records_no_base_is_told_by_name(job, quant, model_dir, tmp_path, capsys):
    job.run(lora=True, max_steps=1, output_dir=(adapter := tmp_path / "runs/adapter"))
    (adapter / "base_weights.json").unlink()  # as another tool's, or the first release's
    keys = {"do_ptq": True, "quant_type": "weight_only_int8", "lora_path": adapter}
    assert "allow_other_base" not in quant.run(**keys, output_dir=tmp_path / "runs/right")

    (model := tiny.model()).model.norm.weight.data *= 2
    model.save_pretrained(other := shutil.copytree(model_dir, tmp_path / "other"))
    assert "set allow_other_base" in job.run(2, lora_path=adapter, model_name_or_path=other)
    meant = {"model_name_or_path": other, "allow_other_base": True}
    quant.run(**keys, **meant, output_dir=tmp_path / "runs/wrong")
    job.run(lora_path=adapter, **meant, max_steps=1)
    words = [f"--lora_path={adapter}", f"--model_name_or_path={other}", "--allow_other_base"]
    assert cli.main(["merge", *words, f"--output_dir={tmp_path / 'merged'}"]) == 0
    assert "by allow_other_base" in capsys.readouterr().err
    for folder in (tmp_path / "runs/wrong", job.out, tmp_path / "merged"):
        assert f"those of {other}" in " ".join(job.record(folder)["fallbacks"])
    assert cli.main(["report", str(tmp_path / "runs"), f"--output_dir={tmp_path}"]) == 0
    rows = rows_of(tmp_path / "export.csv")
    assert rows["wrong"]["Model"].endswith("other")
    assert rows["right"]["Model"].endswith(model_dir.name)

    assert cli.main(["convert", f"--model_name_or_path={adapter}", f"--output_dir={other}2"]) == 2
    assert "sculler merge" in capsys.readouterr().err


def test_an_adapter_of_a_megatron_model_outlives_the_cache(job, model_dir, token_cache, tmp_path):
    base = tmp_path / "megatron"
    assert cli.main(["convert", f"--model_name_or_path={model_dir}", f"--output_dir={base}"]) == 0
    job.run(model_name_or_path=base, lora=True, max_steps=1)
    config = json.loads((job.out / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == job.record()["model"]["name"] == str(base)
    shutil.rmtree(token_cache.parent)
    assert cli.main(["merge", f"--lora_path={job.out}", f"--output_dir={tmp_path / 'merged'}"]) == 0


def test_a_padded_vocabulary_keeps_its_size_on_a_resume(pretrain, tmp_path):
    pretrain.keys["vocab_size"] = 600
    stop_at(pretrain, 1)
    run_on_ranks(2, pretrain.words(tensor_parallel_degree=2))
    assert json.loads((pretrain.out / "config.json").read_text())["vocab_size"] == 640

    pretrain.run(tensor_parallel_degree=2, output_dir=tmp_path / "anew")
    assert cli.main(["report", "--compare", str(pretrain.out), str(tmp_path / "anew")]) == 0
    assert "parameters against" in pretrain.capsys.readouterr().out


@pytest.mark.parametrize(
    ("largest", "end", "sign"),
    [(499, 0, None), (499, 77, "end with token 77"), (200, 0, "go up to 200")],
)
def test_another_tokenizers_corpus_is_doubted(pretrain, tmp_path, largest, end, sign):
    documents = np.random.default_rng(0).integers(5, largest + 1, (50, 60))
    documents[:, -1] = end
    writer = IndexedWriter(tmp_path / "text", np.dtype("<u2"))
    writer.add(documents.ravel(), np.full(50, 60))
    writer.finish()
    writer.close()
    pretrain.run(input_dir=tmp_path / "text", max_steps=1)
    said = " ".join(pretrain.record()["fallbacks"])
    assert sign in said if sign else "another tokenizer" not in said
