"""The token cache is never stale, and workers change nothing."""

import os

import pytest

from llm.data import token_blocks, workers
from llm.errors import InputError
from tests.support import tiny
from tests.support.rows import chat, load_path, replies


@pytest.fixture
def path(tmp_path):
    return tiny.write_rows(tmp_path / "train.json", [chat("q", f"a{n}") for n in range(1300)])


@pytest.fixture
def tokenized(monkeypatch):
    """The rows that have been tokenized."""
    seen, block = [], token_blocks.RowTokenizer.block
    monkeypatch.setattr(
        token_blocks.RowTokenizer, "block", lambda s, f, r: seen.extend(r) or block(s, f, r)
    )
    return seen


def test_a_second_load_tokenizes_nothing_and_says_the_same(path, tokenized, caplog):
    first = load_path(path, tiny.tokenizer(), max_length=14, long_rows="truncate")
    second = load_path(
        path, tiny.tokenizer(), max_length=14, long_rows="truncate", zero_padding=True
    )
    assert list(second) == list(first) and second.summary() == first.summary()
    assert len(tokenized) == 1300 and caplog.text.count("to fit (300): line 1001;") == 2
    load_path(path, tiny.tokenizer(), max_length=14, long_rows="truncate", overwrite_cache=True)
    assert len(tokenized) == 2600


def test_an_edit_that_keeps_the_size_and_the_time_is_seen(path, tokenizer):
    load_path(path, tokenizer)
    stat = path.stat()
    path.write_text(path.read_text().replace('"a0"', '"b0"'))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert replies(load_path(path, tokenizer), tokenizer)[0] == "b0<|im_end|>"


def test_whatever_changes_the_tokens_changes_the_key(path):
    extended = tiny.tokenizer()
    extended.add_tokens(["a1"])
    loads = [
        load_path(path, tiny.tokenizer()),
        load_path(path, extended),
        load_path(path, tiny.tokenizer("x" + tiny.CHATML)),
        load_path(path, tiny.tokenizer(), max_length=14, long_rows="truncate"),
        load_path(path, tiny.tokenizer(), max_length=14, long_rows="drop"),
    ]
    assert len({examples.fingerprint() for examples in loads}) == len(loads)


@pytest.mark.parametrize("name", ["tokens.bin", "supervised.bin", "index.bin", "tokens.json"])
def test_a_damaged_entry_is_built_anew(path, tokenizer, token_cache, name):
    expected = list(load_path(path, tokenizer))
    (file,) = token_cache.glob(f"*/{name}")
    file.write_bytes(bytes(file.stat().st_size))
    assert list(load_path(path, tokenizer)) == expected


def test_only_our_unused_entries_are_removed(path, tokenizer, token_cache):
    load_path(path, tokenizer)
    (old,) = token_cache.glob("*/")
    tiny.write_rows(foreign := token_cache / ("0" * 32) / "mine.json", [])
    for folder in (old, foreign.parent):
        os.utime(folder, (0, 0))
    load_path(path, tokenizer, max_length=99)
    assert not old.exists() and foreign.exists()


def test_without_a_cache_the_fallback_is_recorded(path, tokenizer, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    examples = load_path(path, tokenizer)
    assert replies(examples, tokenizer)[-1] == "a1299<|im_end|>"
    assert "not cached" in examples.fallbacks[0]


def test_data_cache_moves_the_cache(path, tokenizer, token_cache, tmp_path):
    load_path(path, tokenizer, data_cache=tmp_path / "mine")
    assert list(tmp_path.glob("mine/*/tokens.json")) and not token_cache.exists()
    with pytest.raises(InputError, match="data_cache: cannot write"):
        load_path(path, tokenizer, data_cache=path / "below")


def test_workers_give_the_same_tokens_and_the_same_errors(path, tokenizer, tokenized, monkeypatch):
    monkeypatch.setattr(workers, "usable_cpus", lambda: 2)
    alone = load_path(path, tokenizer)
    together = load_path(path, tokenizer, preprocessing_num_workers=4, overwrite_cache=True)
    assert list(together) == list(alone) and together.summary() == alone.summary()
    assert len(tokenized) == 1300  # none of the second load's were tokenized in this process
    path.write_text(path.read_text() + "{}\n")
    with pytest.raises(InputError, match="line 1301"):
        load_path(path, tokenizer, preprocessing_num_workers=4)
