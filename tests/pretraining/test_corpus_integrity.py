"""A corpus has all of its files and no held-out one, and is used only for what it was made for."""

import json
import os
import stat

import numpy as np
import pytest
from safetensors.torch import load

from llm import cli
from llm.arguments.commands.pretrain import parse_pretrain
from llm.data.indexed.files import IndexedFile
from llm.errors import InputError
from llm.pretraining import corpus as corpora
from llm.pretraining.preflight import prepare
from tests.checkpoint.test_resume import stop_at
from tests.support import tiny

NO_SHAPE = dict.fromkeys(("num_layers", "hidden_size", "num_attention_heads", "num_query_groups"))


@pytest.fixture
def index(model_dir, tmp_path):
    def run(*inputs, flags=(), status=0):
        words = ["preprocess", "--input", *map(str, inputs), f"--output_prefix={tmp_path}/c/a"]
        words += [f"--tokenizer_name_or_path={model_dir}", "--workers=1", "--overwrite_output"]
        assert cli.main([*words, *flags]) == status
        return tmp_path / "c/a_text_document"

    return run


def texts(prefix):
    file = IndexedFile(prefix)
    return [tiny.tokenizer().decode(file[number]) for number in range(len(file))]


def write_texts(path, texts):
    return tiny.write_rows(path, ({"text": text} for text in texts))


def prepared(pretrain, **keys):
    return prepare(parse_pretrain(pretrain.argv(**keys)))


def rewrite_keeping_size_and_time(file, old, new):
    before = file.stat()
    file.write_bytes(file.read_bytes().replace(old, new, 1))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size


def test_markdown_files_are_documents(index, tmp_path, capsys):
    (folder := tmp_path / "notes").mkdir()
    pages = {name: f"# {name}\n\nText." for name in ("a", "b", "c", "d", "e", "how_to_test")}
    for name, text in pages.items():
        (folder / f"{name}.md").write_text(text + "\n")
    (folder / "z.txt").write_text("One.\n\nTwo.\n")
    (folder / "README.md").write_text("About these notes.")
    wanted = ["About these notes.", *pages.values(), "One.\n\nTwo."]
    assert texts(index(folder)) == [text + "<|endoftext|>" for text in wanted]
    (folder / "more.pdf").write_text("%PDF")
    index(folder, status=2)
    assert "more.pdf cannot be read" in capsys.readouterr().err


def test_dev_and_test_files_stay_out_of_the_corpus(index, pretrain, tmp_path):
    files = [
        write_texts(tmp_path / f"d/{name}.jsonl", [f"{name} {n}" for n in range(20)])
        for name in ("train", "dev", "test")
    ]
    for inputs in ([tmp_path / "d"], [tmp_path / "d/*.jsonl"], files):
        assert texts(index(*inputs)) == [f"train {n}<|endoftext|>" for n in range(20)]
    assert len(texts(index(files[2]))) == 20

    keys = {"input_dir": tmp_path / "d", "split": None, "do_eval": True, "do_predict": True}
    for name, split in prepared(pretrain, **keys).splits.items():
        (windows,) = split.windows
        assert len(windows.documents) == 20 and texts(windows.file.prefix)[0].startswith(name)


def test_megatrons_flags_end_no_document_unasked(index, tmp_path):
    file = write_texts(tmp_path / "a.jsonl", ["one"])
    assert texts(index(file)) == ["one<|endoftext|>"]
    assert texts(index(file, flags=["--tokenizer-type=PretrainedFromHF"])) == ["one"]


def test_another_tokenizers_corpus_is_refused(index, pretrain, corpus, tokenizer, tmp_path):
    pretrain.keys["input_dir"] = prefix = index(corpus)
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(other := tmp_path / "other")
    assert not prepared(pretrain, tokenizer_name_or_path=other).fallbacks

    content = json.loads((other / "tokenizer.json").read_text())
    vocabulary = content["model"]["vocab"]
    a, b = tokenizer.convert_ids_to_tokens(IndexedFile(prefix)[0][:2].tolist())
    vocabulary[a], vocabulary[b] = vocabulary[b], vocabulary[a]
    (other / "tokenizer.json").write_text(json.dumps(content))
    assert "made with another tokenizer" in pretrain.run(2, tokenizer_name_or_path=other)


def test_a_change_that_keeps_the_size_and_time_is_noticed(index, pretrain, tmp_path):
    file = write_texts(tmp_path / "a.jsonl", [f"order {n}" for n in range(40)])
    before = prepared(pretrain, input_dir=file).splits["train"].fingerprint()
    rewrite_keeping_size_and_time(file, b"order", b"other")
    assert prepared(pretrain, input_dir=file).splits["train"].fingerprint() != before

    prepared(pretrain, input_dir=(prefix := index(file)))
    data = prefix.with_suffix(".bin")
    rewrite_keeping_size_and_time(data, data.read_bytes()[:2], np.uint16(60_000).tobytes())
    with pytest.raises(InputError, match="has token 60000"):
        prepared(pretrain, input_dir=prefix)


def test_a_resume_notices_any_changed_token(index, pretrain, corpus, monkeypatch):
    monkeypatch.setattr(corpora, "_PROBED_BLOCKS", 1)
    pretrain.keys["input_dir"] = prefix = index(corpus)
    stop_at(pretrain, 1)
    np.memmap(prefix.with_suffix(".bin"), "<u2", "r+")[-2] ^= 1
    assert "the corpus's checksums" in pretrain.run(2)


def test_text_that_is_not_indexed_is_not_left_out(index, pretrain, tmp_path):
    index(write_texts(tmp_path / "c/old.jsonl", [f"order {n}" for n in range(40)]))
    assert prepared(pretrain, input_dir=tmp_path / "c").splits
    write_texts(tmp_path / "c/new.jsonl", ["more"])
    assert "new.jsonl would be left out" in pretrain.run(2, input_dir=tmp_path / "c")


def test_weights_that_are_there_are_not_ignored(pretrain, model_dir):
    pretrain.keys |= NO_SHAPE | {
        "model_name_or_path": model_dir,
        "learning_rate": 0,
        "max_steps": 1,
    }
    assert "--continue_training false" in pretrain.run(2) and not pretrain.out.exists()
    saved = load(pretrain.weights(model_dir))
    for continues in (True, False):
        weights = prepared(pretrain, continue_training=continues).load().state_dict()
        assert all(weights[k].equal(v) for k, v in saved.items()) == continues


def test_the_final_score_has_every_sample_and_a_periodic_one_a_fixed_few(pretrain, monkeypatch):
    monkeypatch.setattr(corpora, "_PERIODIC_TOKENS", 20 * 24)
    pretrain.keys |= {"split": "50,50", "do_eval": True, "eval_steps": 1, "max_steps": 1}
    found = []
    for size in (1, 8):
        pretrain.run(per_device_eval_batch_size=size, overwrite_output_dir=True)
        record = pretrain.record()
        (dev,) = record["data"]["dev"]["data_sets"].values()
        periodic, final = (log for log in record["history"] if "eval_loss" in log)
        assert (
            periodic["eval_samples"] == 20 and record["results"]["eval_loss"] == final["eval_loss"]
        )
        assert final["eval_samples"] == final["eval_samples_total"] == dev["examples"] > 80
        found.append([periodic["eval_loss"], final["eval_loss"]])
    assert found[0] == pytest.approx(found[1], rel=1e-5)
    assert "the first 5 of" in pretrain.run(eval_samples=5, overwrite_output_dir=True)


def test_a_dev_document_that_is_trained_on_leaves_the_score(pretrain, tmp_path):
    documents = [f"order {n}" for n in (*range(10), 3, 4, 10, 11, 12)]
    file = write_texts(tmp_path / "a.jsonl", documents)
    dev = prepared(pretrain, input_dir=file, split="10,5", do_eval=True).splits["dev"]
    assert dev.windows[0].documents.tolist() == [12, 13, 14]
    assert dev.summary()["data_sets"][str(file)]["documents_also_in_train"] == 2


def test_what_is_made_of_a_private_file_is_private(index, pretrain, tmp_path, token_cache):
    (file := write_texts(tmp_path / "a.jsonl", [f"order {n}" for n in range(40)])).chmod(0o600)
    prepared(pretrain, input_dir=file)
    prepared(pretrain, input_dir=index(file))
    made = [*(tmp_path / "c").rglob("*"), *(token_cache.parent / "corpora").glob("*/*")]
    modes = {path.suffix: stat.S_IMODE(path.stat().st_mode) for path in made if path.is_file()}
    assert modes == dict.fromkeys((".bin", ".idx", ".meta", ".index", ".json"), 0o600)
