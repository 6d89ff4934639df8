"""Opens what `input_dir` names. Text is preprocessed on the way, once."""

import hashlib
import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from llm import atomic
from llm.arguments.paths import cache_home, data_fault, locate
from llm.arguments.preprocess import NO_TOKENIZER
from llm.arguments.pretrain import CorpusArgument
from llm.data.account import Account
from llm.data.cache import file_digest
from llm.data.folders import INDEX_CACHE
from llm.data.indexed.documents import find_corpus
from llm.data.indexed.files import IndexedFile, prefix_of
from llm.data.indexed.preprocessing import preprocess
from llm.data.indexed.samples import IndexCache
from llm.data.sources import Source
from llm.errors import Faults, InputError

logger = logging.getLogger(__name__)

_VERSION = 1
_ACCOUNT = "account.json"
_SAMPLED, _ENOUGH_TOKENS = 32, 2000


@dataclass
class Ingredient:
    name: str
    file: IndexedFile
    cache: IndexCache
    # What became of its rows, if it was text.
    rows: dict[str, Any] = field(default_factory=dict)
    weight: float = 1.0

    def check_tokens(self, vocabulary: int) -> None:
        """Reading a large corpus through takes long, so the answer is cached."""
        tokens = self.file.tokens
        if tokens.dtype.kind == "u" and np.iinfo(tokens.dtype).max < vocabulary:
            return
        least, largest = self.cache.get(
            _stamps(self.file.files), lambda: np.array(self.file.extremes())
        )
        if least < 0 or largest >= vocabulary:
            raise InputError(
                f"{self.name} has token {least if least < 0 else largest}, and the vocabulary only "
                f"{vocabulary:,}. Preprocess it with this model's tokenizer."
            )

    def doubts(self, tokenizer: Any) -> Iterator[str]:
        """Signs, in the first documents, that another tokenizer made them."""
        documents = (self.file[number] for number in range(min(len(self.file), _SAMPLED)))
        ends = [int(tokens[-1]) for tokens in documents if len(tokens)]
        start, sign = self.file.tokens[: 100 * _ENOUGH_TOKENS], None
        end_alike = len(ends) > _SAMPLED // 2 and len(set(ends)) == 1
        if end_alike and ends[0] not in tokenizer.all_special_ids:
            sign = f"its documents end with token {ends[0]}, which is no end token here"
        elif len(start) >= _ENOUGH_TOKENS and 2 * (largest := int(start.max())) < len(tokenizer):
            sign = f"its tokens go up to {largest:,}, and this one has {len(tokenizer):,}"
        if sign:
            yield f"{self.name} may be another tokenizer's: {sign}. If so, preprocess it again."


def missing_inputs(args: CorpusArgument) -> Iterator[str]:
    for name, _ in args.sources:
        if not prefix_of(locate(name)) and data_fault(name):
            yield f"input_dir: {name!r} is no file, folder, or prefix of a .bin and .idx. Check it."


def open_inputs(args: CorpusArgument, tokenizer: Any, quiet: bool) -> list[Ingredient]:
    """A file weighs as its tokens do: within its folder, or among all if no weights are given."""
    found, faults = [], Faults()
    for name, weight in args.sources:
        with faults.gather():
            files = [_indexed(prefix, args) for prefix in _prefixes(locate(name))]
            files = files or [_tokenized(name, args, tokenizer, quiet)]
            total = sum(len(each.file.tokens) for each in files)
            for each in files:
                size = len(each.file.tokens)
                each.weight = size if weight is None else weight * (size / (total or 1))
            found += files
    faults.raise_any()
    return found


def _prefixes(path: Path) -> list[Path]:
    if not path.is_dir():
        return list(filter(None, [prefix_of(path)]))
    files = [file for file in sorted(path.iterdir()) if file.is_file() and file.name[0] != "."]
    indexed = {
        file: prefix_of(file) for file in files if file.suffix in (".bin", ".idx", ".npy", ".npz")
    }
    prefixes = list(dict.fromkeys(filter(None, indexed.values())))
    if prefixes and (others := [file.name for file in files if not indexed.get(file)]):
        logger.warning(
            f"{path} has indexed files, so these are not read: {', '.join(others):.200}."
        )
    return prefixes


def _indexed(prefix: Path, args: CorpusArgument) -> Ingredient:
    cache = IndexCache(locate(args.data_cache or str(prefix.parent / INDEX_CACHE)))
    return Ingredient(str(prefix), IndexedFile(prefix), cache)


def _tokenized(name: str, args: CorpusArgument, tokenizer: Any, quiet: bool) -> Ingredient:
    if tokenizer is None:
        raise InputError(f"{name} is text, and there is no tokenizer. {NO_TOKENIZER}")
    source = find_corpus(name)
    root = locate(args.data_cache) if args.data_cache else cache_home() / "corpora"
    folder = root / _key(source, args, tokenizer)
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if account := _cached_account(folder):
            logger.info(f"{name}: {account.balance()}. Its tokens are cached in {folder}")
        else:
            shutil.rmtree(folder, ignore_errors=True)
            with atomic.staging(folder) as staged:
                reading = args.for_preprocessing(quiet)
                account = preprocess([source], reading, tokenizer, [staged / "text"])
                saved = vars(account) | _checksums(staged)
                (staged / _ACCOUNT).write_text(json.dumps(saved), "utf-8")
                atomic.publish(staged, folder, last=[_ACCOUNT])
    rows = {key: value for key, value in account.summary().items() if key.startswith("rows_")}
    return Ingredient(name, IndexedFile(folder / "text"), IndexCache(folder), rows)


def _cached_account(folder: Path) -> Account | None:
    """None unless the folder's files are whole."""
    with suppress(OSError, ValueError, TypeError, AttributeError):
        saved = json.loads((folder / _ACCOUNT).read_bytes())
        if all(saved.pop(name, None) == digest for name, digest in _checksums(folder).items()):
            return Account(**saved)
    return None


def _checksums(folder: Path) -> dict[str, str]:
    return {name: file_digest(folder / name) for name in ("text.bin", "text.idx")}


def _key(source: Source, args: CorpusArgument, tokenizer: Any) -> str:
    if not (source.files and hasattr(tokenizer, "backend_tokenizer")):
        raise InputError(
            f"A change to {source.label} or its tokenizer would go unseen. Preprocess it first."
        )
    reading = [getattr(args, name) for name in args.READING]
    facts = [_VERSION, _stamps(source.files), reading, tokenizer.eos_token_id]
    return hashlib.sha256(f"{facts}{tokenizer.backend_tokenizer.to_str()}".encode()).hexdigest()[
        :32
    ]


def _stamps(files: Any) -> list[tuple[str, int, int]]:
    return [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
