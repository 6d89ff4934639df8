"""Uploading results to Hugging Face and AI Studio."""

import json
import logging
import shlex
import subprocess

import pytest
import torch
from huggingface_hub import constants
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load
from transformers import AutoModelForCausalLM

from llm.arguments import ModelArgument
from llm.checkpoint import upload as uploading
from llm.checkpoint.upload import check_upload, upload
from llm.errors import InputError
from llm.modeling.hub.download import fetch
from llm.outputs import Output
from tests.support import tiny
from tests.support.hub_uploads import NAME, RESULT, STUDIO, contents, failure, keys, saved, to

TEMPLATE = "additional_chat_templates/tools.jinja"


# Arguments


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"push_to_hub": True}, "push_to_hub needs hub_model_id"),
        ({"save_to_aistudio": True}, "save_to_aistudio needs aistudio_repo_id"),
        ({"save_to_aistudio": True, "aistudio_repo_id": "tuned"}, "must be owner/name"),
        ({"save_to_aistudio": True, "aistudio_repo_license": " "}, "license is empty"),
        ({"hub_token": "SECRET\n"}, "hub_token: must be one word"),
        ({"aistudio_token": ["SECRET"]}, "aistudio_token: must be"),
    ],
)
def test_bad_arguments(given, message):
    with pytest.raises(InputError, match=message) as caught:
        ModelArgument(**given)
    assert "SECRET" not in str(caught.value)


def test_tokens_are_masked():
    args = ModelArgument(hub_token="SECRET", aistudio_token="SECRET")
    assert "SECRET" not in repr(args) + str(args.to_dict())


def test_fields_without_effect_are_named(model_dir):
    def unused(model, **given):
        return dict(ModelArgument(model_name_or_path=str(model), **given).unused()).keys()

    tokens = {"hub_token": "a", "aistudio_token": "b"}
    idle = tokens | {"from_aistudio": True, "hub_model_id": NAME, "aistudio_repo_private": True}
    assert unused(model_dir, **idle) == idle.keys()
    assert unused("me/base", **tokens) == {"aistudio_token"}
    assert unused("me/base", from_aistudio=True, **tokens) == {"hub_token"}
    both = {"push_to_hub": True, "save_to_aistudio": True, "aistudio_repo_id": NAME}
    assert unused(model_dir, **idle, **both) == {"from_aistudio"}


# Uploads


def test_a_model_goes_to_both_hubs_and_comes_back(studio, face, job):
    job.out.mkdir()
    (job.out / "notes.txt").write_text("mine")
    printed = job.run(max_steps=2, save_steps=1, **keys(studio), **keys(face))
    assert "SECRET" not in printed and "do not apply" not in printed and job.checkpoints()
    wanted = {
        *("config.json", "generation_config.json", "model.safetensors"),
        *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    }
    for hub, names in ((studio, wanted), (face, {*wanted, "README.md"})):
        assert hub.repos[NAME].files == {name: (job.out / name).read_bytes() for name in names}
        assert hub.repos[NAME].private
    local = str(job.out.parents[1]).encode()
    assert not any(local in content for content in face.repos[NAME].files.values())
    for source in (fetch(NAME, STUDIO), NAME):
        model = AutoModelForCausalLM.from_pretrained(source, token=face.token)
        assert torch.equal(model.model.norm.weight, load(job.weights())["model.norm.weight"])


PROMPT = 'You are Zork\'s "house" assistant.'


def test_an_upload_holds_only_model_files_without_rows_or_paths(face, job, tmp_path):
    scoring = {"do_eval": True, "eval_with_do_generation": True, "save_generation_output": True}
    job.run(max_steps=1, lora=True, max_new_tokens=2, plot_loss=True, **scoring, **keys(face))
    assert (job.out / "generated_output.json").exists()
    assert face.repos[NAME].files.keys() == {
        *("adapter_config.json", "adapter_model.safetensors", "base_weights.json"),
        *("generation_config.json", "tokenizer.json", "tokenizer_config.json"),
        *("chat_template.jinja", "README.md"),
    }
    job.verb, job.keys = "quant", {"lora_path": job.out, "output_dir": tmp_path / "export"}
    job.run(do_ptq=True, **keys(face, "me/export"))
    assert {"model.safetensors", "base_weights.json"} <= face.repos["me/export"].files.keys()
    for repo in face.repos.values():
        assert not [n for n, text in repo.files.items() if bytes(tmp_path.parent) in text]


def test_a_card_that_is_on_the_hub_stays(face, job):
    face.add(NAME, private=True)
    face.repos[NAME].files["README.md"] = b"edited there"
    job.run(max_steps=1, **keys(face))
    assert face.repos[NAME].files["README.md"] == b"edited there"
    assert "model.safetensors" in face.repos[NAME].files


def test_paths_are_taken_out_of_every_config(face, tmp_path):
    config = {
        "text_config": {"_name_or_path": "/home/me/base"},
        "vocab_file": "/home/me/v",
        "a": "/",
    }
    names = ("config.json", "tokenizer_config.json", "base_changes.json")
    upload(saved(tmp_path / "out", dict.fromkeys(names, json.dumps(config).encode())), to(face))
    for name in names:
        found = json.loads(face.repos[NAME].files[name])
        assert found == {"text_config": {"_name_or_path": None}, "vocab_file": None, "a": "/"}


def test_the_system_prompt_is_announced_and_can_be_withheld(face, job):
    job.keys |= {"max_steps": 1, "default_system": PROMPT} | keys(face)
    assert "upload_system_prompt to false" in job.run(dry_run=True)
    assert "is uploaded with it" not in job.run(upload_system_prompt=False)
    assert not [name for name, text in face.repos[NAME].files.items() if b"Zork" in text]
    assert face.repos[NAME].files["chat_template.jinja"].decode() == tiny.CHATML
    assert b"Zork" in (job.out / "tokenizer_config.json").read_bytes()

    upload(Output("upload", path=job.out), to(face))
    assert b"Zork" in face.repos[NAME].files["tokenizer_config.json"]


def test_a_retry_still_withholds_the_system_prompt(face, result, tmp_path):
    face.fail("/commit/")
    args = to(face, upload_system_prompt=False)
    assert "--upload_system_prompt=false" in failure(result, args)
    with pytest.raises(InputError, match="out of a GGUF file"):
        upload(saved(tmp_path / "gguf", {"model-F16.gguf": b"weights"}), args)


@pytest.mark.parametrize("license", [None, "Apache License 2.0"])
def test_a_license_is_sent_only_if_it_was_set(studio, result, license):
    upload(result, to(studio, aistudio_repo_license=license))
    assert studio.repos[NAME].license == license


def test_an_adapter_names_its_base_only_where_that_name_holds(studio, face, job, model_dir):
    studio.add("me/base-0.5B", model_dir)
    base = {"model_name_or_path": "me/base-0.5B", "from_aistudio": True}
    printed = job.run(max_steps=1, lora=True, **base, **keys(studio), **keys(face))
    configs = [json.loads(hub.repos[NAME].files["adapter_config.json"]) for hub in (studio, face)]
    assert [config["base_model_name_or_path"] for config in configs] == ["me/base-0.5B", None]
    assert "has no name on Hugging Face" in printed
    assert AutoPeftModelForCausalLM.from_pretrained(job.out).peft_config["default"].r == 8


@pytest.mark.parametrize("base", ["a/b", "/cache/models--a--b/snapshots/0123"])
def test_a_base_from_hugging_face_keeps_its_name(hub, tmp_path, base):
    config = json.dumps({"base_model_name_or_path": base}).encode()
    upload(saved(tmp_path / "out", {"adapter_config.json": config}), to(hub))
    config = json.loads(hub.repos[NAME].files["adapter_config.json"])
    assert config["base_model_name_or_path"] == "a/b"


@pytest.mark.thorough
def test_a_failed_upload_loses_nothing_and_its_command_retries_it(
    studio, face, job, tmp_path, monkeypatch
):
    out = tmp_path / "it's $HOME; really"
    for hub in (studio, face):
        hub.fail("PUT /lfs/")
    license = {"aistudio_repo_license": "MIT License"}
    printed = job.run(1, max_steps=1, output_dir=out, **keys(studio, **license), **keys(face))
    assert f"The result is safe in {out}" in printed and "SECRET" not in printed
    assert job.record(out)["status"] == "finished"
    assert not studio.repos[NAME].files and not face.repos[NAME].files

    for hub in (studio, face):
        hub.failures.clear()
        hub.repos.clear()
    monkeypatch.setenv("AISTUDIO_ACCESS_TOKEN", studio.token)
    monkeypatch.setenv("HF_TOKEN", face.token)
    for scheme in ("http", "https"):  # out of the guard's reach, a stray request ends up here
        monkeypatch.setenv(f"{scheme}_proxy", studio.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    command = printed.splitlines()[-1]
    done = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Uploaded to") == 2 and "SECRET" not in done.stdout + done.stderr
    for hub in (studio, face):
        assert hub.repos[NAME].files["model.safetensors"] == job.weights(out)
    assert studio.repos[NAME].license == "MIT License"


@pytest.mark.parametrize(
    "step",
    ["POST .*/(add|create)$", "/preupload/", "/batch", "/verify", "POST .*/(contents|commit)"],
)
def test_a_failure_at_any_step_is_an_error(hub, step, result, capsys):
    hub.fail(step)
    message = failure(result, to(hub, private=False))
    assert contents(result.path).items() > RESULT.items()
    hub.failures.clear()
    words = shlex.split(message.splitlines()[-1])
    token = [f"--{key}={value}" for key, value in keys(hub).items() if "token" in key]
    assert uploading.main(words[words.index(str(result.path)) :] + token) == 0
    assert hub.repos[NAME].files == RESULT and not hub.repos[NAME].private
    assert "SECRET" not in "".join(capsys.readouterr())


def test_one_hubs_failure_spares_the_other(studio, face, result):
    face.fail("/commit/")
    message = failure(result, to(face, **keys(studio)))
    assert "over quota for ***" in message and "aistudio" not in message.splitlines()[-1]
    assert studio.repos[NAME].files == RESULT


def test_a_file_that_the_client_skips_is_an_error(studio, face, tmp_path):
    result = saved(tmp_path / "out", RESULT | {"chat_template.jinja": b"text"})
    studio.forbidden_suffixes = [".jinja"]
    assert "jinja did not arrive (file type forbidden)" in failure(result, to(studio))
    face.add(NAME, {".gitignore": b"tokenizer.json"})
    assert "tokenizer.json was left out" in failure(result, to(face))


def test_an_existing_repository_is_updated(hub, result):
    files = hub.add(NAME, {"README.md": b"mine", "model.safetensors": b"earlier"})
    hub.fail("PUT /lfs/", times=1)
    failure(result, to(hub))
    assert files == {"README.md": b"mine", "model.safetensors": b"earlier"}
    upload(result, to(hub))
    assert files == RESULT | {"README.md": b"mine"}


def test_what_an_existing_repository_keeps_is_said(studio, result, caplog):
    studio.add(NAME)
    upload(result, to(studio, private=False, aistudio_repo_license="MIT License"))
    assert "is private and stays so" in caplog.text
    assert f"aistudio_repo_license ({NAME} on AI Studio exists)" in caplog.text


def test_another_models_leftovers_are_refused(hub, result):
    files = hub.add(NAME, {"adapter_config.json": b"{}"})
    assert "another model's adapter_config.json" in failure(result, to(hub))
    assert list(files) == ["adapter_config.json"]


def test_nothing_private_goes_into_a_public_repository(hub, result, job):
    files = hub.add(NAME, private=False)
    assert "it is public" in job.run(2, **keys(hub)) and not job.out.exists()
    assert "it is public" in failure(result, to(hub)) and not files
    hub.forces_public = True
    assert "it is public" in failure(result, to(hub, "me/new")) and not hub.repos["me/new"].files
    upload(result, to(hub, private=False))
    assert files == RESULT


def test_ai_studio_creates_under_the_tokens_account_only(studio, result):
    assert "the token's own account" in failure(result, to(studio, "team/tuned"))
    assert not studio.repos[NAME].files


def test_large_files_and_subfolders(hub, tmp_path):
    files = RESULT | {"model.safetensors": bytes(range(256)) * 24_000, TEMPLATE: b"a"}
    upload(saved(tmp_path / "out", files), to(hub))
    assert hub.repos[NAME].files == files


@pytest.mark.parametrize(
    ("token", "message"), [(None, "there is no token"), ("wrong-SECRET", "refuses the token")]
)
def test_tokens_are_checked_before_training(hub, job, token, message):
    printed = job.run(2, **keys(hub, token=token))
    assert message in printed and "SECRET" not in printed and not job.out.exists()


def test_a_token_that_can_only_read_is_refused(face):
    face.role = "read"
    with pytest.raises(InputError, match="can only read"):
        check_upload(to(face))


def test_a_malformed_token_is_not_quoted(studio, result, monkeypatch):
    monkeypatch.setenv("AISTUDIO_ACCESS_TOKEN", "one-SECRET\nanother-SECRET")
    assert "***" in failure(result, to(studio, token=None))


def test_saved_logins_are_used(studio, face, result, tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
    (login := home / ".cache/aistudio/.auth/token").parent.mkdir(parents=True)
    login.write_text(studio.token + "\n")
    (home / "token").write_text(face.token + "\n")
    monkeypatch.setenv("AISTUDIO_CACHE_HOME", str(home))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))
    upload(result, to(studio, token=None, **keys(face, token=None)))
    assert studio.repos[NAME].files == face.repos[NAME].files == RESULT


def test_a_hub_that_is_down(hub, result):
    hub.__exit__()
    assert "the connection failed" in failure(result, to(hub))


def test_the_sdk_leaves_logging_as_it_was(studio, result, monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    upload(result, to(studio))
    assert logging.getLogger().handlers == [] and not logging.root.manager.disable


def test_the_command_refuses_what_it_cannot_upload(face, result, model_dir, capsys):
    flags = ["--push_to_hub", f"--hub_model_id={NAME}"]
    (result.path / "model.safetensors").unlink()
    for words, message in [
        (flags, "Give the result's folder"),
        ([str(result.path)], "nothing to do"),
        ([str(model_dir), *flags], "holds no result of Sculler's"),
        ([str(result.path), *flags], "has lost model.safetensors"),
    ]:
        assert uploading.main(words) == 2
        assert message in capsys.readouterr().err
    assert not face.requests


SHARDS = {f"model-0000{n}-of-00002.safetensors": b"shard" for n in (1, 2)}
SHARDED = SHARDS | {"model.safetensors.index.json": b"{}"}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (SHARDED | {"pytorch_model.bin": b"older"}, {"model.safetensors": b"one"}),
        ({"model.safetensors": b"one", "model-00003-of-00003.safetensors": b"shard"}, SHARDED),
        ({"adapter_model.bin": b"older"}, {"adapter_model.safetensors": b"adapter"}),
    ],
)
def test_an_upload_removes_the_weights_that_it_replaces_and_nothing_else(hub, old, new, tmp_path):
    others = ("model-q4.gguf", "onnx/model.safetensors", "model-ema.safetensors", "notes.txt")
    kept, new = dict.fromkeys(others, b"kept"), new | {"config.json": b"{}"}
    files = hub.add(NAME, old | kept)
    upload(saved(tmp_path / "out", new), to(hub))
    assert files == new | kept
    assert hub.commits == [old.keys() | new.keys()]
