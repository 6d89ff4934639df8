"""ArgumentParser and HfArgumentParser, as a user's own script calls them."""

from __future__ import annotations

import dataclasses
import enum
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Optional

import pytest
import transformers

from llm.arguments import ArgumentParser, DataArgument, ModelArgument, TrainingArguments, option
from llm.arguments.commands.table import COMMANDS
from llm.errors import InputError

OURS = (ModelArgument, DataArgument, TrainingArguments)


class Color(enum.Enum):
    RED, BLUE = "red", "blue"


@dataclass
class MyData(DataArgument):
    max_length: int = 512
    language: str = field(default="en", metadata={"help": "The rows' language."})
    tags: list[str] = field(default_factory=list)
    notes: Optional[Path] = None  # noqa: UP045
    api_key: str | None = option(None, "For the annotation service.", secret=True)


@dataclass
class Script:
    model: str
    template: Literal["short", "long"] = "short"
    color: Color = Color.RED
    topK: tuple[int, ...] = ()
    verbose: bool = True


def test_flags_override_a_file_and_reach_added_fields(tmp_path):
    (file := tmp_path / "run.yaml").write_text("lora_rank: 4\nlanguage: fr\ncutoff_len: 64\n")
    flags = ["--lora_rank", "16", "--tags", "a", "b", "--notes", "n.txt", "--api_key", "SECRET"]
    parser = ArgumentParser((ModelArgument, MyData))
    model, data = parser.parse_args_into_dataclasses([str(file), *flags])
    assert (model.lora_rank, data.max_length, data.language) == (16, 64, "fr")
    assert (data.tags, data.notes) == (["a", "b"], Path("n.txt"))
    assert "SECRET" not in json.dumps(data.to_dict()) + repr(data)
    assert parser.parse_yaml_file(file)[0].lora_rank == 4


def test_a_subclasss_new_default_takes_effect_and_keeps_the_checks():
    assert MyData().is_set("max_length") and not DataArgument().is_set("max_length")
    with pytest.raises(InputError, match="max_length = 1: must be at least 2"):
        MyData(max_length=1)


def test_a_plain_dataclass_keeps_names_that_other_tools_use():
    flags = "--model m --template long --color blue --topK 1 2 --no_verbose".split()  # noqa: SIM905
    script, model, args = ArgumentParser(
        (Script, ModelArgument, TrainingArguments)
    ).parse_args_into_dataclasses(flags)
    assert script == Script("m", "long", Color.BLUE, (1, 2), False)
    assert model == ModelArgument() and args == TrainingArguments()


def test_all_errors_come_together_without_a_traceback(capsys):
    with pytest.raises(SystemExit) as exit:
        ArgumentParser((Script, MyData)).parse_args_into_dataclasses(
            ["--color", "pink", "--langage", "fr"]
        )
    printed = capsys.readouterr().err
    assert exit.value.code == 2 and "must be one of red, blue" in printed
    assert "Did you mean language?" in printed and "model is required" in printed


def test_help_lists_added_fields(capsys):
    with pytest.raises(SystemExit) as exit:
        ArgumentParser((Script, MyData)).parse_args_into_dataclasses(["--help"])
    printed = capsys.readouterr().out
    assert exit.value.code == 0 and "--model (required)" in printed
    assert "The rows' language." in printed and "--max_length (default: 512)" in printed


def test_transformers_own_arguments_parse_as_its_parser_does(tmp_path):
    flags = f"--output_dir {tmp_path} --eval_strategy epoch --gradient_checkpointing --use_cpu "
    flags += "--warmup_steps 0.1 --report_to none --optim adafactor --learning_rate 1e-3"
    ours, theirs = (
        parser(transformers.TrainingArguments).parse_args_into_dataclasses(flags.split())[0]
        for parser in (ArgumentParser, transformers.HfArgumentParser)
    )
    assert ours.to_dict() == theirs.to_dict()


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--max_length 2048 --hidden_dropout_prob 0.1 --no_fast_path",
        "--use_dora --lora_target q_proj v_proj --evaluation_strategy epoch",
        '--columns {"prompt":"q","response":"a"} --eval_steps 0.5 --bf16 true',
    ],
)
def test_hf_argument_parser_gives_what_ours_does(flags):
    ours, theirs = (
        parser(OURS).parse_args_into_dataclasses(flags.split())
        for parser in (ArgumentParser, transformers.HfArgumentParser)
    )
    for own, other in zip(ours, theirs, strict=True):
        assert own.to_dict() == other.to_dict() and list(own.unused()) == list(other.unused())
        names = [each.name for each in dataclasses.fields(own)]
        assert list(filter(own.is_set, names)) == list(filter(other.is_set, names))


def test_hf_argument_parser_takes_every_class_and_object_field():
    for cls in {MyData, *(cls for command in COMMANDS.values() for cls in command.classes)}:
        parser = transformers.HfArgumentParser(cls)
        assert "--help" in parser.format_help()
        assert [a.dest for a in parser._actions if getattr(a.type, "__origin__", 0) is dict] == []


def test_replace_keeps_an_explicit_default():
    assert not dataclasses.replace(TrainingArguments(do_eval=True), do_eval=False).do_eval
