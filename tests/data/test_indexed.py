"""Preprocessing, Megatron's indexed files, and the samples that are cut from them."""

import gzip
import json
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from llm import cli
from llm.arguments.batch_rampup import BatchRampup
from llm.data.indexed.files import IndexedFile
from llm.data.indexed.samples import IndexCache, SampleWindows, blend_indices
from llm.errors import InputError
from tests.support import tiny
from tests.support.processes import Process

WORDS = ["the", "order", "ticket", "is", "late", "naïve", "你好", "please", "help", "42"]
TEXTS = [" ".join(random.Random(n).choices(WORDS, k=1 + n % 23)) for n in range(60)]


@pytest.fixture
def preprocess(model_dir, tmp_path):
    def run(file, *flags, name="corpus", status=0):
        words = [f"--input={file}", f"--output-prefix={tmp_path / name}", "--append-eod"]
        words += [] if "--vocab-file" in flags else [f"--tokenizer-name-or-path={model_dir}"]
        assert cli.main(["preprocess", *words, "--workers=1", *flags]) == status
        return tmp_path / f"{name}_text_document"

    return run


@pytest.fixture
def rows(tmp_path):
    return tiny.write_rows(tmp_path / "rows.jsonl", ({"text": text} for text in TEXTS))


def pair(prefix):
    return [prefix.with_name(prefix.name + ending).read_bytes() for ending in (".bin", ".idx")]


def documents(prefix):
    file = IndexedFile(prefix)
    return [file[number].tolist() for number in range(len(file))]


def through_megatron(ours, theirs, wanted, kind):
    from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{theirs}.bin", kind)
    for tokens in wanted:
        builder.add_document(torch.tensor(tokens), [len(tokens)])
    builder.finalize(f"{theirs}.idx")
    dataset = IndexedDataset(str(ours))
    return [dataset[number].tolist() for number in range(len(dataset))]


@pytest.mark.parametrize("kind", [np.uint16, np.int32])
def test_the_files_are_megatrons_byte_for_byte(preprocess, rows, tokenizer, kind, tmp_path):
    pytest.importorskip("megatron")
    if kind is np.int32:
        tokenizer.add_tokens([f"<{number}>" for number in range(65_000)])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    ours = preprocess(rows, f"--tokenizer-name-or-path={tmp_path / 'tokenizer'}")
    wanted = [[*tokenizer.encode(text), 0] for text in TEXTS]
    reader = Process(through_megatron, ours, tmp_path / "theirs", wanted, kind)
    assert reader.result() == wanted, reader.printed
    assert documents(tmp_path / "theirs") == wanted
    assert pair(ours) == pair(tmp_path / "theirs")


def test_the_format_and_the_workers_change_no_byte(preprocess, rows, tmp_path, monkeypatch):
    monkeypatch.setattr("llm.data.indexed.preprocessing._CHUNK_ROWS", 7)
    pq.write_table(pa.table({"text": TEXTS, "id": range(60)}), tmp_path / "a.parquet")
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(rows.read_bytes()))
    (tmp_path / "c.txt").write_bytes("\r\n\r\n".join(TEXTS).encode("utf-8-sig"))
    (tmp_path / "d.csv").write_text("\n".join(["Text", *TEXTS]), "utf-8-sig")
    (tmp_path / "e.json").write_text(json.dumps([{"text": text} for text in TEXTS], indent=1))
    wanted = pair(preprocess(rows))
    for name in ("a.parquet", "b.jsonl.gz", "c.txt", "d.csv", "e.json"):
        assert pair(preprocess(tmp_path / name, name=name)) == wanted, name
    assert pair(preprocess(rows, "--workers=3", name="three")) == wanted


def test_a_tokenizer_from_its_plain_files(preprocess, rows, tokenizer, tmp_path):
    tokenizer.backend_tokenizer.model.save(str(tmp_path))
    (tmp_path / "special.txt").write_text("<|endoftext|>\n</s>\n")
    files = ["--vocab-file", tmp_path / "vocab.json", "--merge-file", tmp_path / "merges.txt"]
    files += ["--special-tokens-file", tmp_path / "special.txt"]
    prefix = preprocess(rows, *map(str, files), "--tokenizer-type=AquilaTokenizer")
    assert documents(prefix) == [[*tokenizer.encode(text), len(tokenizer)] for text in TEXTS]


def test_every_row_is_accounted_for_and_nothing_is_lost(preprocess, rows, tmp_path, capsys):
    before = pair(preprocess(rows))
    preprocess(rows, status=2)
    assert "set overwrite_output" in capsys.readouterr().err
    rows.write_text(rows.read_text() + '{"body": "x"}\n{"text": ""}\n')
    assert pair(preprocess(rows, "--overwrite_output", status=2)) == before
    assert "rows.jsonl, line 61" in capsys.readouterr().err
    assert pair(preprocess(rows, "--overwrite_output", "--skip_bad_rows")) == before
    assert "62 rows" in capsys.readouterr().err
    assert not list(tmp_path.glob(".sculler*"))


@pytest.mark.parametrize(
    ("ending", "damage", "message"),
    [
        (".idx", lambda data: data[:-9], "cut short"),
        (".idx", lambda data: b"TNTIDX\0\0" + data[8:], "not in Megatron's mmap format"),
        (".bin", lambda data: data[:-2], "describes"),
        (".bin", lambda data: b"", "no tokens"),
    ],
)
def test_a_damaged_pair_is_refused(preprocess, rows, ending, damage, message):
    prefix = preprocess(rows)
    file = prefix.with_name(prefix.name + ending)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(InputError, match=message):
        IndexedFile(prefix)


def test_a_pass_predicts_each_token_once(preprocess, rows, tmp_path):
    file, cache = IndexedFile(preprocess(rows)), IndexCache(tmp_path / "cache")
    windows = SampleWindows(file, range(60), 16, 0, cache, keep_remainder=True)
    passes = [
        [np.concatenate(windows[first + n]).tolist() for n in range(len(windows))]
        for first in (0, len(windows))
    ]
    for samples in passes:
        assert sorted(map(len, samples))[1:] == [17] * (len(windows) - 1)
        targets = Counter(token for sample in samples for token in sample[1:])
        assert (Counter(file.tokens.tolist()) - targets).total() == 1 and targets.total() == len(
            file.tokens
        ) - 1
    assert passes[0] != passes[1]
    again = SampleWindows(file, range(60), 16, 0, cache, keep_remainder=True)
    assert np.concatenate(again[3]).tolist() == passes[0][3]
    assert isinstance(again._pass[1], np.memmap)


def test_a_blend_has_its_shares_in_every_stretch():
    weights = [0.6, 0.3, 0.099, 0.001]
    whole = blend_indices(weights, range(3000))
    assert (
        whole
        == [pick for n in range(0, 3000, 7) for pick in blend_indices(weights, range(n, n + 7))][
            :3000
        ]
    )
    for source, weight in enumerate(weights):
        own = [number for each, number in whole if each == source]
        assert own == list(range(round(3000 * weight)))
        assert abs(sum(each == source for each, _ in whole[1234:1334]) - 100 * weight) < 2


def test_the_ramp_is_megatrons():
    ramp, consumed = BatchRampup(1024, 32, 32, 2_000_000), 0
    for step in range(ramp.steps + 3):
        size = min(32 + int(consumed / (2_000_000 / 31)) * 32, 1024)
        assert ramp.samples(step) == range(consumed, consumed + size)
        consumed += size
    assert ramp.steps_within(consumed + 1023) == ramp.steps + 3
