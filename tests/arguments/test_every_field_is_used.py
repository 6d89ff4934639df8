"""Every argument of every command is read by some code, or says that it does nothing."""

import ast
import dataclasses

import pytest

from llm.arguments import data, hub
from llm.arguments.commands.preprocess import parse_preprocess
from llm.arguments.commands.pretrain import parse_pretrain
from llm.arguments.commands.table import COMMANDS
from llm.arguments.paths import PACKAGE_DIR

FIELDS = {f.name for row in COMMANDS.values() for c in row.classes for f in dataclasses.fields(c)}
# Other tools' configs have these, and nothing under torch answers to them.
IDLE = {"eval_accumulation_steps": 2, "unified_checkpoint": False, "amp_master_grad": False}
IDLE |= {"dataloader_num_workers": 2, "distributed_dataloader": True}
IDLE |= {"pipeline_parallel_config": "a", "fuse_sequence_parallel_allreduce": True}


def names_read(node, in_arguments):
    """Attributes, and text that a getattr may take. Finding a field unused is not reading it."""
    if isinstance(node, ast.FunctionDef) and "unused" in node.name:
        return
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
        yield node.attr
    elif isinstance(node, ast.Constant) and isinstance(node.value, str) and not in_arguments:
        yield node.value
    for child in ast.iter_child_nodes(node):
        yield from names_read(child, in_arguments)


def test_every_field_is_read():
    files = ((ast.parse(f.read_bytes()), "arguments" in f.parts) for f in PACKAGE_DIR.rglob("*.py"))
    read = {name for file in files for name in names_read(*file)}
    read |= {*data._DEPRECATED, *(name for names in hub.UPLOAD_FIELDS.values() for name in names)}
    assert FIELDS - read == IDLE.keys()


@pytest.mark.parametrize("name", IDLE)
def test_an_idle_field_says_so(name, job):
    assert name in job.run(dry_run=True, **{name: IDLE[name]}).partition("do not apply")[2]


def test_every_command_takes_the_common_names():
    flags = ["--output_dir=out", "--num_layers=1", "--hidden_size=8", "--num_attention_heads=1"]
    flags += ["--vocab_size=9", f"--input_dir={__file__}", "--max_steps=1", "--do_train"]
    assert parse_pretrain([*flags, "--max_length=7"]).corpus.max_seq_length == 7
    flags = ["--output_prefix=a", "--tokenizer_name_or_path=a/b", "--overwrite_output_dir=true"]
    flags += [f"--dataset_name_or_path={__file__}", "--preprocessing_num_workers=3"]
    args, _ = parse_preprocess(flags)
    assert (args.input, args.workers, args.overwrite_output) == ([__file__], 3, True)
