"""The token cache: a source's tokens on disk, under a hash of everything they depend on."""

import hashlib
import importlib.metadata
import json
import logging
import os
import re
import shutil
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
from tqdm import tqdm

from llm import atomic
from llm.arguments.paths import cache_home, resolve_path
from llm.data.account import RowAccount
from llm.data.chains import HISTORY_DTYPE
from llm.data.node import once_per_node
from llm.data.sources.source import Source
from llm.data.token_blocks import (
    INDEX_DTYPE,
    RowTokenizer,
    TokenBlock,
    check_not_empty,
    raising_row_errors,
)
from llm.data.workers import source_blocks
from llm.display import printable
from llm.errors import InputError, ScullerError
from llm.locks import file_lock
from llm.stored import digest

logger = logging.getLogger(__name__)

FORMAT, VERSION = "sculler-tokens", 1
_MANIFEST = "tokens.json"
_FILES = ("tokens.bin", "supervised.bin", "index.bin", "history.bin")
_ARGUMENTS = (
    *("already_templated", "skip_bad_rows", "encoding", "plain_text_prompts"),
    *("default_system", "enable_thinking", "ignore_empty_think", "train_on_prompt", "mask_history"),
)
_KEEP_SECONDS = 30 * 24 * 3600


def load_tokens(row_tokenizer: RowTokenizer, source: Source) -> TokenBlock:
    """All of a source's examples, mapped from disk."""
    args = row_tokenizer.args
    root = resolve_path(args.data_cache) if args.data_cache else cache_home() / "tokens"
    stamps = _sizes_and_times(source)
    if reason := _why_uncached(row_tokenizer, source, root):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            account = _write(row_tokenizer, source, Path(scratch))
            block = _memory_map(Path(scratch), account)  # a mapped file outlives its name
        if not isinstance(source.table, list):  # nobody expects a list in memory to be cached
            block.account.fallbacks.append(f"Tokens are not cached: {reason}.")
        return block

    folder = root / _key(row_tokenizer, source)

    def build(staged: Path) -> None:
        account = _write(row_tokenizer, source, staged)
        if _sizes_and_times(source) != stamps:
            raise InputError(f"{source.label} changed while it was read. Run again.")
        _write_manifest(staged, account)

    def prepare() -> str:
        with atomic.locked(folder):
            if not args.overwrite_cache and _is_whole(folder):
                os.utime(folder)
                return "cached"
            _remove_unused(root)
            atomic.build_entry(folder, build, lambda: _is_whole(folder), _MANIFEST)
        return "built"

    if once_per_node(f"{folder!a} {args.overwrite_cache}", prepare) == "cached":
        logger.info(f"{source.label}: its tokens are cached in {folder}")
    account = json.loads((folder / _MANIFEST).read_bytes())["account"]
    return _memory_map(folder, RowAccount(**account))


def _why_uncached(row_tokenizer: RowTokenizer, source: Source, root: Path) -> str | None:
    tokenizer = row_tokenizer.tokenizer
    is_stock = type(tokenizer).__module__.startswith("transformers.")
    if not (is_stock and hasattr(tokenizer, "backend_tokenizer")):
        return "this tokenizer is Python code, so a change to it could go unnoticed"
    if not source.files:
        return f"{source.label} has no files, so a change to it could go unnoticed"
    try:
        root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        if row_tokenizer.args.data_cache:
            raise InputError(f"data_cache: cannot write to {root}: {error.strerror}.") from None
        return f"cannot write to {root}. Set data_cache"
    return None


def _key(row_tokenizer: RowTokenizer, source: Source) -> str:
    tokenizer = row_tokenizer.tokenizer
    switches = ("split_special_tokens", "sanitize_control_tokens")
    inputs = [
        [source.label, source.schema, source.limit, source.sheets, source.reads_documents],
        [(path, source_digest(path)) for path in source.files],
        # Slices of one data set have the same files.
        [getattr(source.table, name, None) for name in ("num_rows", "_fingerprint")],
        [
            row_tokenizer.encoder.lengths,
            *(getattr(row_tokenizer.args, name) for name in _ARGUMENTS),
        ],
        [tokenizer.backend_tokenizer.to_str(), type(tokenizer), tokenizer.special_tokens_map],
        [getattr(tokenizer, name, None) for name in switches],
        [tokenizer.chat_template, row_tokenizer.encoder.day, row_tokenizer.encoder.start_tokens],
        [importlib.metadata.version(name) for name in ("transformers", "tokenizers", "jinja2")],
        [file_digest(path) for path in sorted(Path(__file__).parent.rglob("*.py"))],
        os.getuid() if hasattr(os, "getuid") else None,  # no other user can read the entry
    ]
    return digest(json.dumps(inputs, default=repr), 32)


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def source_digest(path: Path) -> str:
    """The same for a data file, which only one rank of each node reads."""
    stat = path.stat()
    name = f"{path.absolute()!a} {stat.st_ino} {stat.st_size} {stat.st_ctime_ns}"
    return once_per_node(name, lambda: file_digest(path))


def _sizes_and_times(source: Source) -> list[tuple[int, int]]:
    return [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, source.files)]


def _write(row_tokenizer: RowTokenizer, source: Source, folder: Path) -> RowAccount:
    account = RowAccount()
    try:
        with ExitStack() as stack:
            files = [stack.enter_context(_private(folder / name).open("wb")) for name in _FILES]
            title = printable(source.label[-40:])
            bar = stack.enter_context(
                tqdm(desc=title, unit=" rows", delay=3, leave=False, disable=None)
            )
            for block in raising_row_errors(source_blocks(row_tokenizer, source), source.label):
                block.index["start"] += account.tokens
                for file, array in zip(files, block.arrays(), strict=True):
                    file.write(array.tobytes())
                account.add(block.account)
                bar.update(block.account.read)
    except OSError as error:
        raise ScullerError(
            f"Cannot write tokens to {folder.parent}: {error.strerror}. Free some space, or set "
            "data_cache or lazy."
        ) from None
    check_not_empty(account, source.label)
    return account


def _memory_map(folder: Path, account: RowAccount) -> TokenBlock:
    tokens, supervised, index, history = (folder / name for name in _FILES)
    arrays = np.memmap(tokens, np.int32, "r"), np.memmap(supervised, np.bool_, "r")
    tables = np.fromfile(index, INDEX_DTYPE), np.fromfile(history, HISTORY_DTYPE)
    return TokenBlock(*arrays, *tables, account)


def _write_manifest(folder: Path, account: RowAccount) -> None:
    """The manifest is written last. An entry without one, or with other digests, is rebuilt."""
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "files": _digests(folder),
        "account": vars(account),
    }
    _private(folder / _MANIFEST).write_text(json.dumps(manifest))


def _digests(folder: Path) -> dict[str, str]:
    return {name: file_digest(folder / name) for name in _FILES}


def _private(path: Path) -> Path:
    path.touch(0o600)
    return path


def _is_whole(folder: Path) -> bool:
    with suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        RowAccount(**manifest["account"])
        return manifest["files"] == _digests(folder)
    return False


def _remove_unused(root: Path) -> None:
    for folder in root.iterdir():
        with suppress(OSError):  # this includes Timeout: the entry is in use
            if not re.fullmatch(r"[0-9a-f]{32}", folder.name):
                continue
            is_ours = {path.name for path in folder.iterdir()} <= {_MANIFEST, *_FILES}
            if is_ours and time.time() - folder.stat().st_mtime > _KEEP_SECONDS:
                with file_lock(Path(f"{folder}.lock")).acquire(timeout=0):
                    shutil.rmtree(folder)
