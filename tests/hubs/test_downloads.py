"""Downloading models from Hugging Face and AI Studio."""

import multiprocessing
import shutil
import sys

import pytest
import torch
from safetensors.torch import save

from llm.arguments import ModelArgument
from llm.checkpoint.upload import check_upload
from llm.errors import InputError
from llm.hub.snapshots import forget_commits
from llm.modeling.hub.download import fetch
from tests.support import tiny
from tests.support.hub_uploads import STUDIO, contents, failure, keys, to

file_download = pytest.importorskip("aistudio_sdk.file_download")


def test_hub_token_opens_a_private_model(face, model_dir):
    face.add("me/base", model_dir)
    with pytest.raises(InputError, match="is not there, or is private"):
        fetch("me/base", ModelArgument())
    assert contents(fetch("me/base", ModelArgument(hub_token=face.token))) == contents(model_dir)


def test_a_local_folder_wins(studio, model_dir, tmp_path, monkeypatch):
    shutil.copytree(model_dir, tmp_path / "me/base")
    monkeypatch.chdir(tmp_path)
    assert fetch("me/base", STUDIO) == str(tmp_path / "me/base")
    assert not studio.requests


def test_only_usable_files_come_and_only_once(studio, model_dir, monkeypatch, capsys):
    monkeypatch.setattr(file_download, "AISTUDIO_PARALLEL_DOWNLOAD_THRESHOLD_MB", 1)
    usable = contents(model_dir) | {"model.safetensors": save({"w": torch.rand(600_000)})}
    spare = ("pytorch_model.bin", "model_state.pdparams", "onnx/config.json", "README.md")
    studio.add("me/base-0.5B", usable | dict.fromkeys(spare, b"spare"))
    light = contents(fetch("me/base-0.5B", STUDIO, weights=False))
    assert light.keys() == usable.keys() - {"model.safetensors"}
    assert contents(fetch("me/base-0.5B", STUDIO)) == usable
    assert len(studio.seen("/cdn/")) == 3  # the weights, in parts of 1 MiB
    studio.requests.clear()
    fetch("me/base-0.5B", STUDIO)
    assert not studio.seen("/media/") and not capsys.readouterr().out


def test_a_dry_run_downloads_no_weights(studio, job, model_dir):
    studio.add("me/base", model_dir, private=False)
    job.run(model_name_or_path="me/base", from_aistudio=True, dry_run=True, **keys(studio))
    assert studio.seen("/media/config.json") and not studio.seen("safetensors|POST")


def test_the_cache_follows_the_repository(studio, model_dir, tmp_path):
    studio.add("me/base", model_dir)
    fetch("me/base", STUDIO)
    model = tiny.model(num_hidden_layers=1)
    model.save_pretrained(tmp_path / "sharded", max_shard_size="20KB")
    files = studio.add("me/base", tmp_path / "sharded")
    forget_commits()
    assert contents(fetch("me/base", STUDIO)) == files and "model.safetensors" not in files

    files["config.json"] += b"\n"
    forget_commits()
    studio.fail("/media/config.json")
    with pytest.raises(InputError, match=r"config\.json did not arrive whole"):
        fetch("me/base", STUDIO)


def test_a_broken_download_is_an_error_and_the_next_one_works(studio, model_dir):
    files = studio.add("me/base", model_dir)
    studio.fail("/cdn/", times=3)  # both tries of the first call, and one of the second
    with pytest.raises(InputError, match=r"model\.safetensors did not arrive whole"):
        fetch("me/base", STUDIO)
    assert contents(fetch("me/base", STUDIO)) == files


@pytest.mark.filterwarnings("ignore:.*fork")
def test_ranks_download_together(studio, model_dir):
    files = studio.add("me/base", model_dir)

    def rank():
        assert contents(fetch("me/base", STUDIO)) == files

    ranks = [multiprocessing.get_context("fork").Process(target=rank) for _ in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(60)
    assert [process.exitcode for process in ranks] == [0, 0, 0]
    assert len(studio.seen("/cdn/")) == 1


def test_an_adapter_is_fetched(studio):
    files = {"adapter_config.json": b"{}", "adapter_model.safetensors": save({"w": torch.ones(1)})}
    studio.add("me/adapter", files)
    assert contents(fetch("me/adapter", STUDIO)) == files


@pytest.mark.parametrize(
    ("files", "weights", "message"),
    [
        ({"model_state.pdparams": b"x"}, False, r"only PaddlePaddle's weights \(.pdparams"),
        ({"model.safetensors": save({"w": torch.ones(1)}, {"format": "np"})}, True, "s layout"),
        ({"model.safetensors.index.json": b'{"weight_map": {"w": "a"}}'}, True, "it lacks a,"),
        ({"model.gguf": b"x"}, True, "holds no weights"),
    ],
)
def test_unusable_repositories(studio, files, weights, message):
    studio.add("me/base", files)
    with pytest.raises(InputError, match=message):
        fetch("me/base", STUDIO, weights)


def test_a_paddle_repository_can_lend_its_tokenizer(studio):
    studio.add("me/base", {"model_state.pdparams": b"x", "vocab.txt": b"a"}, private=False)
    args = ModelArgument(from_aistudio=True, tokenizer_name_or_path="me/base")
    assert contents(fetch("me/base", args, weights=False)) == {"vocab.txt": b"a"}


@pytest.mark.parametrize(
    ("name", "token", "message"),
    [
        ("me/base", None, "is not there, or is private"),
        ("me/base", "wrong-SECRET", "refuses the token"),
        ("base", None, "owner/name"),
    ],
)
def test_unreachable_repositories(studio, job, model_dir, name, token, message):
    studio.add("me/base", model_dir)
    printed = job.run(2, model_name_or_path=name, from_aistudio=True, aistudio_token=token)
    assert message in printed and "SECRET" not in printed


def test_a_missing_sdk_is_named(studio, result, monkeypatch):
    monkeypatch.setitem(sys.modules, "aistudio_sdk.file_download", None)
    for call in (lambda: fetch("me/base", STUDIO), lambda: check_upload(to(studio))):
        with pytest.raises(InputError, match="pip install aistudio-sdk"):
            call()
    assert "pip install aistudio-sdk" in failure(result, to(studio))
