"""What someone else needs of a result: its card, an adapter that moves, and a run to repeat."""

import json
import re
import shutil

import pytest
import torch
import yaml

from llm import cli
from llm.arguments.commands.finetune import parse_finetune
from llm.arguments.paths import PACKAGE_DIR
from llm.outputs import Output
from llm.stored import RUN_FORMAT
from tests.support import tiny
from tests.support.quant_job import INT8, load, logits

SECRET = "acme-merger"


def run_snippet(folder, base):
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(code.replace("THIS_MODEL", str(folder)).replace("THE_BASE_MODEL", str(base)), names)
    return names["model"].eval()


def test_each_result_has_a_card_whose_snippet_loads_it(job, model_dir, data_dir, tmp_path):
    data = shutil.copytree(data_dir, tmp_path / SECRET)
    private = {"dataset_name_or_path": data, "run_name": SECRET, "default_system": SECRET}
    job.run(lora=True, max_steps=2, do_eval=True, **private)
    merged, export = tmp_path / "merged", tmp_path / "export"
    assert cli.main(["merge", f"--lora_path={job.out}", f"--output_dir={merged}"]) == 0
    keys = [f"--{key}={value}" for key, value in INT8.items()]
    assert (
        cli.main(["quant", f"--model_name_or_path={merged}", f"--output_dir={export}", *keys]) == 0
    )

    for folder, fact in (
        (job.out, "| LoRA |"),
        (merged, "| merged in |"),
        (export, "| bits | 8 |"),
    ):
        card = (folder / "README.md").read_text()
        assert fact in card
        assert SECRET not in card and str(tmp_path.parent) not in card
        assert "base_model" not in yaml.safe_load(card.split("---")[1])
        torch.testing.assert_close(logits(run_snippet(folder, model_dir)), logits(load(folder)))
    loss = job.record()["results"]["eval_loss"]
    assert f"| eval_loss | {loss:.4g} |" in (job.out / "README.md").read_text()


def test_a_card_names_a_base_from_the_hub(job, model_dir, tmp_path):
    base = shutil.copytree(model_dir, tmp_path / "models--some-org--tiny/snapshots/abc")
    job.run(
        model_name_or_path=base,
        lora=True,
        max_steps=1,
        rope_scaling="linear",
        model_max_length=4096,
    )
    card = (job.out / "README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["base_model"] == "some-org/tiny"
    assert 'model_name_or_path="some-org/tiny", lora_path=' in card  # PEFT would not scale RoPE


def test_the_users_own_readme_stays(job):
    job.out.mkdir()
    (job.out / "README.md").write_text("my notes")
    job.run(max_steps=1)
    assert (job.out / "README.md").read_text() == "my notes"


def test_an_adapter_moves_with_its_base(job, model_dir, tmp_path, capsys):
    base = shutil.copytree(model_dir, tmp_path / "project/models/base")
    job.run(model_name_or_path=base, output_dir=tmp_path / "project/runs/a", lora=True, max_steps=1)
    before = logits(load(tmp_path / "project/runs/a"))
    moved = (tmp_path / "project").rename(tmp_path / "elsewhere")
    assert torch.equal(logits(load(moved / "runs/a")), before)
    merge = ["merge", f"--lora_path={moved / 'runs/a'}", "--overwrite_output_dir"]
    assert cli.main([*merge, f"--output_dir={tmp_path / 'merged'}"]) == 0

    other = tiny.model()
    torch.nn.init.normal_(other.get_input_embeddings().weight)
    other.save_pretrained(moved / "models/base")
    assert cli.main([*merge, f"--output_dir={tmp_path / 'merged'}"]) == 2
    assert "trained on other weights" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "has_given"), [("job", True), ("job", False), ("pretrain", True), ("quant", True)]
)
def test_a_run_is_repeated_from_its_record(command, has_given, request, tmp_path, capsys):
    job = request.getfixturevalue(command)
    keys = {"job": {"lora": True, "max_steps": 2}, "pretrain": {}, "quant": INT8}[command]
    job.run(overwrite_output_dir=True, **keys)
    record = job.record()
    if not has_given:  # as in a record of version 0.1
        del record["given"]
    (file := tmp_path / "run.json").write_text(json.dumps(record))
    assert cli.main([job.verb, str(file)]) == 2  # the first result is never replaced
    assert cli.main([job.verb, str(file), f"--output_dir={tmp_path / 'again'}"]) == 0
    assert job.weights(tmp_path / "again") == job.weights()
    assert cli.main(["merge", str(file)]) == 2
    assert f"record of a `sculler {job.verb}` run" in capsys.readouterr().err


def test_every_shipped_config_survives_its_record(tmp_path, model_dir):
    configs = [
        file
        for file in sorted((PACKAGE_DIR / "config").rglob("*.json"))
        if {"dataset_name_or_path", "output_dir"} <= json.loads(file.read_text()).keys()
        and "sweep" not in file.name
    ]
    assert len(configs) > 10
    for name in ("fp8", "fp8_block", "nvfp4", "mxfp4a16", "q8_0", "iq4_xs"):  # these imply keys
        keys = {"quant_type": name, "do_ptq": True, "output_dir": "out"}
        configs.append(tmp_path / f"{name}.json")
        configs[-1].write_text(json.dumps(keys | {"dataset_name_or_path": "sculler:samples/chat"}))
    for config in configs:
        run = parse_finetune(
            [str(config), f"--model_name_or_path={model_dir}", "--hub_token=hf_secret"]
        )
        arguments = {key: value for group in run for key, value in group.to_dict().items()}
        record = {"format": RUN_FORMAT, "version": 1, "arguments": arguments}
        (file := tmp_path / "run.json").write_text(
            json.dumps(record | {"given": Output("finetune", *run).given})
        )
        again = parse_finetune([str(file)])
        repeated = {key: value for group in again for key, value in group.to_dict().items()}
        assert repeated | {"hub_token": "***"} == arguments | {"overwrite_output_dir": False}, (
            config
        )
