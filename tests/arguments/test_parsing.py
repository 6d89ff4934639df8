import csv
import dataclasses
import json
import subprocess
import sys

import pytest

import llm.arguments
from llm.arguments import DataArgument, ModelArgument, TrainingArguments
from llm.arguments.commands.finetune import FINETUNE_CLASSES, parse_finetune
from llm.errors import InputError
from llm.run_finetune import main
from tests.conftest import ROOT, shared_file

BASE = {
    "model_name_or_path": "some/model",
    "dataset_name_or_path": "sculler:samples/tickets",
    "output_dir": "out",
    "do_train": True,
}


@pytest.fixture
def parse(tmp_path):
    def parse(*flags, **keys):
        (tmp_path / "config.json").write_text(json.dumps(BASE | keys))
        return parse_finetune([str(tmp_path / "config.json"), *flags])[:3]

    return parse


def test_fields_and_defaults_are_paddlenlps():
    with shared_file("reference/arguments.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    assert len(rows) == 76
    for row in rows:
        default = getattr(getattr(llm.arguments, row["class"])(), row["field"])
        assert repr(default) == row["default"].replace('"', "'"), row


def test_real_configs_have_no_unknown_key():
    files = [f for f in shared_file("configs/paddlenlp").glob("*.json") if "pretrain" not in f.name]
    assert files
    for file in files:
        flags = [f"--{key}={value}" for key, value in BASE.items() if key != "do_train"]
        run = parse_finetune([str(file), *flags])
        assert run.training.do_train != run.quant.quantizes, file


def test_no_two_classes_share_a_field_but_the_seed():
    names = [field.name for cls in FINETUNE_CLASSES for field in dataclasses.fields(cls)]
    assert {name for name in names if names.count(name) > 1} == {"seed"}


def test_flags_override_the_file(parse):
    flags = "--lora --no_bf16 --lora-rank 16 --seed=1 --seed 2 --lora_target q_proj v_proj"
    flags += ' --max_steps -1 --run_name null --lr_scheduler_kwargs {"min_lr":1e-6} --recompute yes'
    model, _, training = parse(*flags.split(), bf16=True, lora_rank=4, run_name="x", fp16=0)
    assert (model.lora, model.lora_rank, model.lora_target) == (True, 16, ["q_proj", "v_proj"])
    assert (training.bf16, training.seed, training.run_name) == (False, 2, None)
    assert training.lr_scheduler_kwargs == {"min_lr": 1e-6} and training.recompute is True


def test_a_flag_overrides_the_configs_other_way_of_saying_it(parse):
    data = parse("--dataset", "a", "b", "--val_size", "2", eval_dataset="c")[1]
    assert (data.dataset, data.dataset_name_or_path, data.eval_dataset) == (["a", "b"], None, None)
    with pytest.raises(InputError, match="both set"):
        parse(dataset="a")


@pytest.mark.parametrize(
    ("flags", "keys", "warns"),
    [
        ("--max_steps 5", {"num_train_epochs": 2}, False),
        ("--max_steps 5", {"num_train_epochs": 2, "max_steps": 9}, False),
        ("", {"num_train_epochs": 2, "max_steps": 5}, True),
        ("--max_steps 5 --num_train_epochs 2", {"num_train_epochs": 3}, True),
        ("--num_train_epochs 2", {"max_steps": 5}, True),
    ],
)
def test_max_steps_as_a_flag_overrides_the_files_epochs_quietly(flags, keys, warns, parse):
    training = parse(*flags.split(), **keys)[2]
    assert dict(training.unused()) == ({"num_train_epochs": "max_steps is set"} if warns else {})
    # Checkpoints record both, so dropping the file's value would keep a run from resuming.
    assert (training.total_steps(100), training.num_train_epochs) == (5, 2)


def test_a_config_is_utf8_whatever_the_encoding_of_the_data(tmp_path):
    def parse(saved_as, encoding):
        text = json.dumps(BASE | {" Run Name": "客服"}, ensure_ascii=False, indent=2)
        (tmp_path / "run.json").write_bytes(text.replace("\n", "\r\n").encode(saved_as))
        return parse_finetune([str(tmp_path / "run.json"), "--encoding", encoding])[2].run_name

    assert parse("utf-8", "gbk") == parse("utf-8-sig", "utf-16") == "客服"
    for encoding in ("gbk", "utf-16"):
        with pytest.raises(InputError, match="Save it as UTF-8: `encoding` is only for data"):
            parse(encoding, encoding)
    with pytest.raises(InputError, match="must be a text encoding"):
        parse("utf-8", "hex")


def test_yaml_is_read_by_each_fields_type(tmp_path):
    lines = [f"{key}: {value}" for key, value in BASE.items()]
    lines += ["learning_rate: 1e-4  # YAML calls this text", "save_strategy: no", "run_name: 007"]
    lines += ["lora_path: null", "lora_target: [q_proj]", "lr_scheduler_kwargs: {min_lr: 1e-6}"]
    (tmp_path / "run.yaml").write_text("\n".join(lines))
    model, _, training, *_ = parse_finetune([str(tmp_path / "run.yaml")])
    assert (training.learning_rate, training.save_strategy) == (1e-4, "no")
    assert (training.run_name, training.lr_scheduler_kwargs) == ("007", {"min_lr": 1e-6})
    assert (model.lora_path, model.lora_target) == (None, ["q_proj"])


def test_all_faults_come_together(parse):
    with pytest.raises(InputError) as caught:
        parse(
            "--seed",
            lora_rnak=4,
            max_length="long",
            lora_rank=0,
            save_strategy="daily",
            bf16=True,
            fp16=True,
            quant_type="a4w4",
            dataset_name_or_path="nowhere",
            model_name_or_path=None,
        )
    expected = [
        "Unknown key 'lora_rnak'. Did you mean lora_rank?",
        "max_length = 'long': must be a whole number",
        "lora_rank = 0: must be at least 1",
        "must be one of no, steps, epoch",
        "fp16 is set together with bf16",
        "quant_type = 'a4w4': must be one of a8w8",
        "'nowhere': no such file or folder",
        "model_name_or_path is required",
        "--seed takes one value",
    ]
    assert [text for text in expected if text not in str(caught.value)] == []
    assert len(caught.value.faults) == len(expected)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lora_rank": 2.5}, "whole number"),
        ({"lora_rank": True}, "whole number"),
        ({"lora": "maybe"}, "true or false"),
        ({"learning_rate": "nan"}, "a number"),
        ({"output_dir": ["a"]}, "must be text"),
        ({"device": "tpu"}, "must be auto, cpu"),
        ({"save_steps": 2.5}, "whole number, or a fraction"),
        ({"load_best_model_at_end": True}, "needs scores"),
        ({"do_train": False}, "nothing to do"),
        ({"lora": False, "lora_path": "a"}, "lora is false"),
        ({"model_name_or_path": "./missing"}, "no such folder"),
        ({"eval_strategy": "no", "evaluation_strategy": "epoch"}, "given twice"),
    ],
)
def test_bad_values(parse, keys, message):
    with pytest.raises(InputError, match=message):
        parse(**keys)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{\n"lora": true,\n}', "line 3"),
        ("a.json", '{"seed": 1, "seed": 2}', "seed is given twice"),
        ("a.json", '{"columns": {"a": "src", "a": "tgt"}}', "a is given twice"),
        ("a.yaml", "columns: {a: src, a: tgt}", "a is given twice"),
        ("a.json", '{"columns": [{"hub_token": "SECRET"}]}', "columns: must be"),
        ("a.json", "[1]", "keys and values"),
        ("a.yaml", "", "keys and values"),
        ("a.yaml", "a: 1\naistudio_token: SECRET: x", "line 2"),
        ("a.json", '{"aistudio_token": "SECRET x"}', "aistudio_token: must be one word"),
    ],
)
def test_bad_files_are_named_and_show_no_secret(name, text, message, tmp_path, capsys):
    (tmp_path / name).write_text(text)
    assert main([str(tmp_path / name)]) == 2
    printed = capsys.readouterr().err
    assert message in printed and "SECRET" not in printed


def test_deprecated_aliases_override_their_new_names(caplog):
    data = DataArgument(dataset_name_or_path="new", task_name_or_path="old", intokens=True)
    assert (data.dataset_name_or_path, data.zero_padding) == ("old", True)
    assert "intokens is deprecated" in caplog.text


def test_other_tools_spellings(parse):
    model, _, training = parse(model_name_or_path="gpt2-medium-en", eval_strategy="epoch")
    assert model.model_name_or_path == "openai-community/gpt2-medium"
    assert (training.evaluation_strategy, training.do_eval) == ("epoch", True)


def test_fields_that_follow_from_others():
    assert TrainingArguments(do_eval=True).evaluation_strategy == "steps"
    assert not TrainingArguments(do_eval=True, evaluation_strategy="no").evaluates_in_training
    assert not TrainingArguments(do_eval=False, evaluation_strategy="epoch").do_eval
    assert ModelArgument(lora_path="adapter").lora


def test_a_missing_extra_gives_its_install_line(parse, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match="pip install wandb"):
        parse(report_to="wandb")


def test_degrees_count_only_with_several_processes(parse, monkeypatch):
    assert parse(sharding="stage2", tensor_parallel_degree=2)
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(InputError, match="does not divide the 3 processes"):
        parse(tensor_parallel_degree=2)


def test_usage_and_help(capsys):
    assert main([]) == 0
    assert "sculler:config/qwen/lora.json" in capsys.readouterr().out
    assert main(["--help"]) == 0
    assert "--lora_rank (default: 8)" in capsys.readouterr().out


def test_a_misspelt_key_is_reported_before_torch_is_imported():
    command = [sys.executable, "-X", "importtime", "run_finetune.py", "config/qwen/lora.json"]
    run = subprocess.run([*command, "--lora_rnak=4"], cwd=ROOT / "llm", capture_output=True)
    assert run.returncode == 2 and b"Did you mean lora_rank?" in run.stderr
    assert not {b"torch", b"transformers", b"Traceback"} & set(run.stderr.split())
