"""Ranks that see other files under one path stop, and say which rank and what differs."""

import os
import shutil

import pytest
from safetensors.torch import load_file, save_file

from llm import cli
from llm.data import stream
from llm.errors import InputError
from llm.parallel import process_group
from llm.parallel.agreement import check_same
from tests.parallel.test_layouts import PIPELINE, STAGE3
from tests.support import tiny
from tests.support.processes import on_ranks
from tests.support.rows import chat


def from_own_folder(folder, commands):
    """A relative path leads to another file on each rank, as a path may on each node."""
    rank, printed = os.environ["RANK"], []
    os.chdir(folder / rank)
    process_group.join_process_group("cpu")
    process_group._SAME_ERROR_WAIT, stream.WINDOW_ROWS, stream._HEAD_ROWS = 0, 8, 8
    for words in commands:
        status = cli.main([word.replace("RANK", rank) for word in words])
        print("-----", flush=True)
        printed.append(status)
    return printed


def with_one_other_weight(model, name):
    weights = load_file(model / "model.safetensors")
    weights[name] = weights[name] + 0.01
    save_file(weights, model / "model.safetensors", {"format": "pt"})


def test_ranks_that_differ_are_named_before_anything_is_saved(job, model_dir, tmp_path):
    job.keys |= {"max_steps": 4, "do_eval": None}
    for rank in (0, 1):
        own = tmp_path / str(rank)
        for name in ("head", "layer"):
            shutil.copytree(model_dir, own / name)
        rows = [chat("q", f"a{n + rank * (n == 12)}") for n in range(40)]
        tiny.write_rows(own / "rows.json", rows)
        tiny.write_rows(own / "longer.json", [chat("q", "a")] * (40 + rank))
        (own / "quiz.csv").write_text(f"Why {rank}?,a,b,c,d,A\n")
    with_one_other_weight(tmp_path / "1/head", "model.embed_tokens.weight")
    with_one_other_weight(tmp_path / "1/layer", "model.layers.0.mlp.up_proj.weight")
    job.run(max_steps=1, gradient_accumulation_steps=4, output_dir=tmp_path / "0/earlier")
    checkpoint = shutil.copytree(tmp_path / "0/earlier", tmp_path / "1/earlier") / "checkpoint-1"
    with_one_other_weight(checkpoint, "model.norm.weight")
    cases = {
        "seed is 1, but 0 on rank 0": {"seed": "RANK"},
        "the train data's fingerprint": {"dataset_name_or_path": "rows.json"},
        "the size of the train data's files": {"dataset_name_or_path": "longer.json", "lazy": True},
        "the checksum of the rows so far": {"dataset_name_or_path": "rows.json", "lazy": True},
        "weight model.layers.0.mlp.up_proj.weight": {"model_name_or_path": "layer"},
        "weight model.embed_tokens.weight": {"model_name_or_path": "head"} | STAGE3,
        "a sample of the model's files": {"model_name_or_path": "layer"} | PIPELINE,
        "its earlier/checkpoint-1 is": {"resume_from_checkpoint": "earlier/checkpoint-1"},
    }
    commands = [job.words(**k, output_dir=job.out / str(n)) for n, k in enumerate(cases.values())]
    scoring = ["eval", f"--model_name_or_path={model_dir}", "--task=mmlu", "--data_path=quiz.csv"]
    commands.append([*scoring, "--num_fewshot=0", "--device=cpu", f"--output_dir={job.out}/eval"])
    statuses, printed = on_ranks(2, from_own_folder, tmp_path, commands)
    assert statuses == [[2] * len(commands)] * 2, printed
    for text, message in zip(printed.split("-----"), [*cases, "the questions'"], strict=False):
        assert "error: Rank 1 differs" in text and message in text
    assert not list(job.out.rglob("*.safetensors")) and "Traceback" not in printed


def test_the_rank_that_differs_from_most_is_the_one_named():
    with pytest.raises(InputError, match=r"^Rank 0 .*: a is 1, but 2 on rank 1\. So do ranks 4\."):
        check_same([{"a": 1}, {"a": 2}, {"a": 2, "b": 0}, {"a": 2}, {"a": 3}])
    check_same([{"first stage": 1}, {"second stage": 2}])
