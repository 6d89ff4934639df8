"""What commands print: no access token, and nothing that a terminal would act on."""

import json
import os
import shutil
import sys

import pytest

from llm import cli
from llm.arguments.parsing.credentials import split_token_flags
from llm.parallel import launch
from tests.checkpoint.test_resume import stop_at
from tests.support.resource_limits import refusal_message, run_with_limits

HF_TOKEN = "hf_" + "Secret" * 5 + "1234"
# AI Studio's have no prefix to be told by.
PLAIN_TOKEN = "secret" + "0123456789abcdef" * 2
ESCAPES = "\x1b[2J\x1b]0;title\x07\x9b31m\r"


@pytest.mark.parametrize("token", [HF_TOKEN, PLAIN_TOKEN])
def test_a_token_beside_the_wrong_hub_key_is_not_printed(token, capsys):
    assert token not in refusal_message("finetune", "--push_to_hub", token)
    for words in (
        f"finetune --save_to_aistudio={token}",
        f"finetune --push_to_hub --hub_model_id {token}",
        f"finetune --hub_tokne {token}",
        f"finetune --hub_token:{token}",
        f"finetune --hub_token {token} {token}",
        f"finetune sculler:config/qwen/lora.json -hub_token {token}",
        f"finetune sculler:config/qwen/lora.json -hub_token={token}",
        f"finetune --hub_revision {token}",
        f'sweep --output_dir x --grid {{"hub_token":["{token}"]}}',
        f"--hub_token={token} finetune",
    ):
        assert cli.main(words.split()) == 2
        assert "secret" not in "".join(capsys.readouterr()).lower(), words


def test_a_token_that_can_be_told_is_masked_anywhere(job, monkeypatch):
    monkeypatch.setenv("AISTUDIO_ACCESS_TOKEN", PLAIN_TOKEN)
    for token in (HF_TOKEN, PLAIN_TOKEN):
        for key in ("seed", "device", "dataset_name_or_path", token):
            assert "secret" not in job.run(2, **{key: token}).lower()
    assert "looks like an access token" in job.run(2, run_name=HF_TOKEN)


@pytest.mark.parametrize(
    ("words", "public", "private"),
    [
        ("a.json --hub_token T --lora", "a.json --lora", "--hub_token T"),
        (
            "--Hub-Token=T --aistudio_token U --seed 1",
            "--seed 1",
            "--Hub-Token=T --aistudio_token U",
        ),
        ("a.yaml hf_hub_token=T seed=1", "a.yaml seed=1", "--hf_hub_token=T"),
        ("hub_token.json --run_name hub_token=x", "hub_token.json --run_name hub_token=x", ""),
    ],
)
def test_token_flags_are_told_in_every_spelling(words, public, private):
    assert split_token_flags(words.split()) == (public.split(), private.split())


def launch_one_rank(words):
    """Returns the ranks' command line, and the tokens that a rank has when it starts from it."""
    found = {}

    def run_a_rank(options, slots):
        found["command"] = options
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "environ", dict(os.environ))
            patch.setattr("llm.run_finetune.run_on_all_ranks", lambda work, *_: work())
            patch.setattr("llm.run_finetune.dispatch", lambda run: found.update(model=run.model))
            assert cli.main(options[options.index("llm.cli") + 1 :]) == 0

    launch._torchrun, sys.argv = run_a_rank, ["sculler", *words]
    assert cli.main(words) == 0
    seen_by_others = [*found["command"], *sys.argv, *os.environ.values()]
    return " ".join(seen_by_others), found["model"].hub_token, found["model"].aistudio_token


def test_ranks_get_their_tokens_without_a_command_line(job):
    words = [*job.words(nproc_per_node=2, hub_token=HF_TOKEN), "--aistudio_token", PLAIN_TOKEN]
    (visible, *tokens), _ = run_with_limits(launch_one_rank, words)
    assert tokens == [HF_TOKEN, PLAIN_TOKEN]
    assert "--nproc_per_node=2" in visible and "secret" not in visible.lower()


def assert_shown_as_text(printed):
    assert r"\x1b[2J" in printed and not set(printed) & set("\x1b\x07\x9b\r"), printed


def test_names_of_files_print_as_text(job, data_dir, tmp_path):
    data = shutil.copytree(data_dir, tmp_path / f"data{ESCAPES}")
    (data / f"notes{ESCAPES}.json").write_text("{}")
    job.keys |= {"dataset_name_or_path": data, "output_dir": tmp_path / f"out{ESCAPES}"}
    assert_shown_as_text(job.run(dry_run=True))
    stop_at(job, 1, max_steps=2)
    assert_shown_as_text(job.run(max_steps=2))
    assert_shown_as_text(job.run(2, max_steps=2))
    (data / "train.json").write_text("[")
    assert_shown_as_text(job.run(2, output_dir=tmp_path / "other"))


def test_names_of_variants_print_as_text(job, tmp_path):
    base = {key: str(value) for key, value in job.keys.items() if key != "output_dir"}
    words = ["sweep", f"--output_dir={tmp_path}", f"--base={json.dumps(base)}", "--dry_run"]
    status, printed = run_with_limits(cli.main, [*words, f"--variants={json.dumps({ESCAPES: {}})}"])
    assert status == 0
    assert_shown_as_text(printed)
    assert_shown_as_text(
        refusal_message(*words, f"--variants={json.dumps({ESCAPES: {'seed': -1}})}")
    )
