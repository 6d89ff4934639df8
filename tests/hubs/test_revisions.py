"""A hub that fails, or changes, never changes a result."""

import json
import shutil

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir
from peft import LoraConfig
from safetensors.torch import load, save
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from llm import cli
from llm.arguments import ModelArgument
from llm.data.sources.source import find_sources, hub_sources
from llm.errors import InputError
from llm.hub.snapshots import forget_commits, pinned_commits, prefer_commits
from llm.modeling import load_tokenizer
from llm.modeling.hub.download import fetch
from llm.modeling.loading.saved_adapter import SavedAdapter
from tests.support import hub_servers, tiny
from tests.support.hub_servers import DATASETS, DROP
from tests.support.hub_uploads import contents

BASE, DATA = "me/base", "me/data"


def source(hub):
    return {"from_aistudio": isinstance(hub, hub_servers.AIStudio)}


def change_weights(hub):
    files = hub.repos[BASE].files
    for name in [name for name in files if name.endswith(".safetensors")]:
        files[name] = save({k: v + 1 for k, v in load(files[name]).items()}, {"format": "pt"})
    hub.repos[BASE].head()


@pytest.fixture
def data_hub(face, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", face.url)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "downloads")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return face


def rows(*words):
    return "".join(json.dumps({"src": word, "tgt": word}) + "\n" for word in words).encode()


def words_in(sources):
    (only,) = sources.values()
    return [row.content["src"] for row in only.rows(None)]


def test_shards_of_two_commits_are_never_mixed(hub, tmp_path):
    tiny.model().save_pretrained(tmp_path / "sharded", max_shard_size="20KB")
    first = dict(hub.add(BASE, tmp_path / "sharded", private=False))
    hub.after("GET .*model-00001", lambda: change_weights(hub))
    assert contents(fetch(BASE, ModelArgument(**source(hub)))) == first != hub.repos[BASE].files


@pytest.mark.parametrize("status", [429, 500, DROP])
def test_a_warm_cache_needs_no_hub(hub, status, model_dir, caplog):
    hub.add(BASE, model_dir, private=False)
    folder = fetch(BASE, args := ModelArgument(**source(hub)))
    forget_commits()
    hub.requests.clear()
    hub.fail("", status=status)
    assert fetch(BASE, args) == folder and len(hub.requests) == 1
    assert f"{BASE} is read from the cache" in caplog.text


def test_model_revision_picks_a_tag_or_a_commit(hub, model_dir):
    first = dict(hub.add(BASE, model_dir, private=False))
    commit = hub.repos[BASE].tags["v1"] = hub.repos[BASE].head()
    change_weights(hub)

    def read(revision):
        args = ModelArgument(model_name_or_path=BASE, model_revision=revision, **source(hub))
        return contents(fetch(BASE, args))

    assert read("v1") == read(commit) == first != read(None)
    with pytest.raises(InputError, match="has no branch, tag or commit 'v2'"):
        read("v2")


def test_a_run_records_its_commits_and_resumes_on_them(
    data_hub, job, model_dir, data_dir, tmp_path
):
    hub = data_hub
    hub.add(BASE, model_dir, private=False)
    hub.add(DATASETS + DATA, {"train.jsonl": (data_dir / "train.json").read_bytes()}, private=False)
    commits = {f"models/{BASE}": hub.repos[BASE].head()}
    commits[DATASETS + DATA] = hub.repos[DATASETS + DATA].head()
    job.keys |= {"model_name_or_path": BASE, "dataset_name_or_path": DATA, "lora": True}
    job.keys |= {"max_steps": 2, "save_steps": 1}
    job.run()
    assert job.record()["revisions"] == commits and job.record()["model"]["name"] == BASE
    config = json.loads((job.out / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == (
        BASE,
        commits[f"models/{BASE}"],
    )

    hub.requests.clear()
    job.run(dry_run=True, output_dir=tmp_path / "new")
    assert len(hub.requests) == 2  # a warm start asks for each repository's newest commit

    change_weights(hub)
    hub.add(DATASETS + DATA, {"train.jsonl": rows("new", "rows")}, private=False)
    job.run(dry_run=True, output_dir=tmp_path / "new")  # which makes those the cache's newest
    hub.requests.clear()
    job.run(
        output_dir=(again := tmp_path / "again"), resume_from_checkpoint=job.out / "checkpoint-1"
    )
    assert job.weights(again) == job.weights() and job.record(again)["revisions"] == commits
    # The adapter, too, finds the commit that it was tuned on.
    assert cli.main(["merge", f"--lora_path={job.out}", f"--output_dir={tmp_path}/merged"]) == 0
    assert not hub.requests


def test_a_commit_that_is_gone_gives_way_to_the_newest(face, model_dir, caplog):
    face.add(BASE, model_dir, private=False)
    prefer_commits({f"models/{BASE}": "a" * 40})
    fetch(BASE, ModelArgument(), weights=False)
    assert pinned_commits() == {f"models/{BASE}": face.repos[BASE].head()}
    assert "no longer has the commit" in caplog.text


@pytest.mark.parametrize("failure", [429, DROP, "offline"])
def test_a_failed_request_does_not_mean_that_a_file_is_absent(
    face, failure, tmp_path, monkeypatch, capsys
):
    LoraConfig(target_modules=["q_proj"]).save_pretrained(tmp_path / "adapter")
    changes = {"version": 1, "packing": None, "config": {"max_position_embeddings": 99}}
    files = contents(tmp_path / "adapter") | {"base_changes.json": json.dumps(changes).encode()}
    face.add("me/adapter", files | {"adapter_model.safetensors": save({})}, private=False)
    for name in ("adapter_config.json", "adapter_model.safetensors"):  # as PEFT leaves the cache
        hf_hub_download("me/adapter", name)

    def merge():
        assert cli.main(["merge", "--lora_path=me/adapter", f"--output_dir={tmp_path}/out"]) == 2
        return capsys.readouterr().err

    with monkeypatch.context() as patch:
        if failure == "offline":
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
        else:
            face.fail("base_changes", status=failure)
            assert "cannot be downloaded from Hugging Face" in merge()
            shutil.rmtree(tmp_path / "hf/models--me--adapter/sculler")
            face.fail("", status=failure)
        assert "does not say whether me/adapter has base_changes.json" in merge()
    face.failures.clear()
    face.fail("", times=3, status=500 if failure == "offline" else failure)  # these pass
    shutil.rmtree(tmp_path / "hf")
    forget_commits()
    adapter = SavedAdapter("lora_path", ModelArgument(lora_path="me/adapter"))
    assert adapter.changes.config == changes["config"]


def test_caches_are_shared_with_transformers_offline(face, job, model_dir, monkeypatch):
    for name in (BASE, "me/ours"):
        face.add(name, model_dir, private=False)
    AutoModelForCausalLM.from_pretrained(BASE), AutoTokenizer.from_pretrained(BASE)
    fetch("me/ours", ModelArgument())
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    job.run(model_name_or_path=BASE, max_steps=1)
    assert "HF_HUB_OFFLINE is set" in job.record()["read_from_cache"][0]
    assert AutoConfig.from_pretrained("me/ours").model_type == "llama"
    assert len(scan_cache_dir(constants.HF_HUB_CACHE).repos) == 2


def test_a_tokenizer_is_the_one_that_its_name_gives(face, model_dir):
    name = "deepseek-ai/DeepSeek-R1-Distill-Llama-8B"  # transformers corrects this one's class
    files = face.add(name, model_dir, private=False)
    config = json.loads(files["tokenizer_config.json"]) | {"tokenizer_class": "LlamaTokenizerFast"}
    files["tokenizer_config.json"] = json.dumps(config).encode()
    ours = load_tokenizer(ModelArgument(model_name_or_path=name))
    stock = AutoTokenizer.from_pretrained(name)
    assert (type(ours), ours.name_or_path) == (type(stock), name)


def test_a_data_set_with_configurations_and_slices(data_hub):
    configs = [{"config_name": name, "data_dir": name} for name in ("easy", "hard")]
    files = {f"{name}/train.jsonl": rows(f"{name}0", f"{name}1") for name in ("easy", "hard")}
    card = f"---\nconfigs: {json.dumps(configs)}\n---\n".encode()
    data_hub.add(DATASETS + DATA, files | {"README.md": card}, private=False)
    data_hub.add(DATASETS + "me/plain", files, private=False)
    with pytest.raises(InputError, match=r"needs a task_name out of \['easy', 'hard'\]"):
        find_sources(DATA)
    assert words_in(find_sources(DATA, "hard", lazy=True)) == ["hard0", "hard1"]
    for _ in ("from the hub", "from the cache"):
        assert words_in(find_sources(DATA, "hard")) == ["hard0", "hard1"]
        assert words_in(hub_sources(DATA, False, "train[1:]", name="easy")) == ["easy1"]
        assert words_in(hub_sources("me/plain", False, "train", data_dir="easy")) == [
            "easy0",
            "easy1",
        ]
        forget_commits()
        data_hub.fail("", status=429)


def test_a_failure_does_not_bring_another_commit_of_a_data_set(data_hub):
    data_hub.add(DATASETS + DATA, {"train.jsonl": rows("old")}, private=False)
    find_sources(DATA)
    data_hub.add(DATASETS + DATA, {"train.jsonl": rows("new")}, private=False)
    forget_commits()
    data_hub.fail("README", status=500)
    with pytest.raises(InputError, match="the cache has only another"):
        find_sources(DATA)
