"""Opens what `input_dir` names. Text is preprocessed on the way, once."""

import functools
import json
import logging
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from llm import atomic
from llm.arguments.commands.preprocess import NO_TOKENIZER
from llm.arguments.commands.pretrain import SPLITS, CorpusArgument
from llm.arguments.paths import cache_home, data_fault, resolve_path
from llm.data.account import RowAccount
from llm.data.cache import file_digest, source_digest
from llm.data.indexed.documents import find_corpus
from llm.data.indexed.files import IndexedFile, mode_like, prefix_of
from llm.data.indexed.preprocessing import preprocess
from llm.data.indexed.provenance import read_provenance
from llm.data.indexed.samples import IndexCache
from llm.data.node import once_per_node
from llm.data.sources.folders import INDEX_CACHE, is_document_file, text_files
from llm.data.sources.source import Source
from llm.data.sources.split_names import HELD_OUT, group_by_split
from llm.errors import Faults, InputError
from llm.stored import digest, may_change_unnoticed, read_json_object

logger = logging.getLogger(__name__)

_VERSION = 2
_INDEXED_FILES = ("text.bin", "text.idx")
_ACCOUNT = "account.json"
_SAMPLED, _ENOUGH_TOKENS = 32, 2000


@dataclass
class CorpusSource:
    name: str
    file: IndexedFile
    cache: IndexCache
    # What became of its rows, if it was text.
    rows: dict[str, Any] = field(default_factory=dict)
    weight: float = 1.0
    # `dev` or `test` if all of it is held out, by its name.
    split: str = "train"
    # Whether it is running text, whose documents may be few and of any length.
    is_prose: bool = False

    @functools.cached_property
    def scan(self) -> list[int]:
        """The least and largest token, and a checksum. They are slow to find, so cached."""
        # A copy may keep a file's size and modification time, but no program can set the ctime.
        stats = ((str(file.resolve()), file.stat()) for file in self.file.files)
        facts = [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats]

        def scanned() -> str:
            if any(map(may_change_unnoticed, self.file.files)):
                return json.dumps(self.file.scan())
            return json.dumps(self.cache.get(facts, lambda: np.array(self.file.scan())).tolist())

        return json.loads(once_per_node(ascii(facts), scanned))

    def check_tokens(self, vocabulary: int) -> None:
        least, largest, _ = self.scan
        if least < 0 or largest >= vocabulary:
            raise InputError(
                f"{self.name} has token {least if least < 0 else largest}, and the vocabulary only "
                f"{vocabulary:,}. Preprocess it with this model's tokenizer."
            )

    def check_tokenizer(self, tokenizer: Any) -> list[str]:
        """Raises if another tokenizer made this file. If that is unknown, returns warnings."""
        made = read_provenance(self.file.prefix)
        if made is None or made.checksum != self.scan[2]:
            return list(self._mismatch_warnings(tokenizer))
        if difference := made.difference(tokenizer):
            raise InputError(
                f"{self.name} was made with another tokenizer ({made.tokenizer or 'unnamed'}): "
                f"{difference}. Preprocess it with this model's tokenizer, or use that one."
            )
        return []

    def _mismatch_warnings(self, tokenizer: Any) -> Iterator[str]:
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
    for split in SPLITS:
        for name, _ in args.sources_of(split):
            if not prefix_of(resolve_path(name)) and data_fault(name):
                yield (
                    f"{args.path_key(split)}: {name!r} is not a file, a folder, or the prefix of "
                    "indexed files."
                )


def open_inputs(
    args: CorpusArgument, tokenizer: Any, quiet: bool, splits: Collection[str]
) -> list[CorpusSource]:
    """Opens each source. Files are weighted by their tokens, within any weight that is given.

    Dev and test files are opened only if they are to be scored, in place of a share of the rest.
    """
    own = [split for split in HELD_OUT if args.sources_of(split)]
    wanted = {"train", *(() if args.is_set("split") else splits)} - {*own}
    roles = ["train", *(split for split in own if split in splits)]
    found, faults = [], Faults()
    for role, name, weight in ((r, *source) for r in roles for source in args.sources_of(r)):
        with faults.gather():
            files, contents = [], _contents(name, args.json_keys or ["text"])
            if role != "train":  # its files of that split if it has any, or else all of it
                named = [each for split, each in contents if split == role]
                contents = [(role, each) for each in named or [each for _, each in contents]]
            for split, each in contents:
                if role == "train" and split not in wanted:
                    label = each.label if isinstance(each, Source) else each
                    logger.info(f"{label} is {split} data, so it is not trained on.")
                    continue
                if isinstance(each, Source):
                    label = name if split == "train" else f"{name} ({split})"
                    files.append(_tokenized(label, each, args, tokenizer, quiet))
                else:
                    files.append(_indexed(each, args))
                files[-1].split = split
            for file in files:
                size = len(file.file.tokens)
                total = sum(len(other.file.tokens) for other in files if other.split == file.split)
                file.weight = size if weight is None else weight * (size / (total or 1))
            found += files
    faults.raise_any()
    return found


def _contents(name: str, keys: list[str]) -> list[tuple[str, Path | Source]]:
    """The indexed prefixes or else the text, each with its split."""
    if not (prefixes := _prefixes(resolve_path(name))):
        return list(find_corpus(name, keys=keys).items())
    splits = group_by_split([Path(f"{prefix}.idx") for prefix in prefixes])
    held_out = {file: split for split in HELD_OUT for file in splits.get(split, ())}
    return [(held_out.get(Path(f"{prefix}.idx"), "train"), prefix) for prefix in prefixes]


def _prefixes(path: Path) -> list[Path]:
    if not path.is_dir():
        return list(filter(None, [prefix_of(path)]))
    files = [file for file in sorted(path.iterdir()) if file.is_file() and file.name[0] != "."]
    indexed = {
        file: prefix_of(file) for file in files if file.suffix in (".bin", ".idx", ".npy", ".npz")
    }
    prefixes = list(dict.fromkeys(filter(None, indexed.values())))
    if prefixes:
        _check_unread(path, prefixes)
    return prefixes


def _check_unread(folder: Path, prefixes: list[Path]) -> None:
    """Text beside indexed files is usually their source. Our own indexed files record theirs."""
    known = [made for made in map(read_provenance, prefixes) if made]
    sources = {name for made in known for name in made.sources}
    texts = [file for file in text_files(folder) if file.name not in sources]
    nested = [file for file in folder.glob("[!.]*/*.idx") if not file.with_name(_ACCOUNT).exists()]
    is_certain = len(known) == len(prefixes)
    if lost := nested + (texts if is_certain else []):
        names = ", ".join(str(file.relative_to(folder)) for file in lost)
        raise InputError(
            f"{folder} has indexed files, so {names:.200} would be left out. List each prefix and "
            "text file to train on in input_dir."
        )
    if texts:
        names = ", ".join(file.name for file in texts)
        logger.warning(f"{folder} has indexed files, so these are not read: {names:.200}.")


def _indexed(prefix: Path, args: CorpusArgument) -> CorpusSource:
    file = IndexedFile(prefix)
    folder = resolve_path(args.data_cache or str(prefix.parent / INDEX_CACHE))
    return CorpusSource(str(prefix), file, IndexCache(folder, mode_like(file.files)))


def _tokenized(
    name: str, source: Source, args: CorpusArgument, tokenizer: Any, quiet: bool
) -> CorpusSource:
    if tokenizer is None:
        raise InputError(f"{name} is text, and there is no tokenizer. {NO_TOKENIZER}")
    root = resolve_path(args.data_cache) if args.data_cache else cache_home() / "corpora"
    folder = root / _key(source, args, tokenizer)

    def build(staged: Path) -> None:
        with atomic.explaining_write_errors(root):
            built = preprocess(
                [source], args.for_preprocessing(quiet), tokenizer, [staged / "text"]
            )
            (staged / _ACCOUNT).touch(mode_like(source.files))
            (staged / _ACCOUNT).write_text(json.dumps(vars(built) | _checksums(staged)), "utf-8")

    def prepare() -> str:
        with atomic.locked(folder):
            if _is_whole(folder):
                return "cached"
            atomic.build_entry(folder, build, lambda: _is_whole(folder), _ACCOUNT)
        return "built"

    is_cached, account = once_per_node(ascii(folder), prepare) == "cached", _account(folder)
    if is_cached:
        logger.info(f"{name}: {account.balance()}. Its tokens are cached in {folder}")
    rows = {key: value for key, value in account.summary().items() if key.startswith("rows_")}
    cache = IndexCache(folder, mode_like(source.files))
    return CorpusSource(
        name,
        IndexedFile(folder / "text"),
        cache,
        rows,
        is_prose=all(map(is_document_file, source.files)),
    )


def _account(folder: Path) -> RowAccount:
    saved = read_json_object(folder / _ACCOUNT)
    return RowAccount(**{key: value for key, value in saved.items() if key not in _INDEXED_FILES})


def _is_whole(folder: Path) -> bool:
    with suppress(OSError, ValueError, TypeError):
        saved = read_json_object(folder / _ACCOUNT)
        return bool(saved and _account(folder)) and _checksums(folder).items() <= saved.items()
    return False


def _checksums(folder: Path) -> dict[str, str]:
    return {name: file_digest(folder / name) for name in _INDEXED_FILES}


def _key(source: Source, args: CorpusArgument, tokenizer: Any) -> str:
    if not (source.files and hasattr(tokenizer, "backend_tokenizer")):
        raise InputError(
            f"A change to {source.label} or its tokenizer would go unseen. Preprocess it first."
        )
    reading = [getattr(args, name) for name in args.READING]
    content = [(file.name, source_digest(file)) for file in source.files]
    # Each user has their own entries, even in a shared data_cache.
    facts = [_VERSION, content, reading, tokenizer.eos_token_id, Path.home()]
    return digest(f"{facts}{tokenizer.backend_tokenizer.to_str()}", 32)
