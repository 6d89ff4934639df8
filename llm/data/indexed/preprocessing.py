"""Tokenizes a corpus into indexed files, a chunk of rows at a time."""

import functools
import itertools
import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from llm.arguments.commands.preprocess import PreprocessArgument
from llm.data.account import RowAccount
from llm.data.chat.control_tokens import ControlTokens, encode_escaped
from llm.data.chat.encoder import SPELLS_CONTROL
from llm.data.formats.json_text import record_of
from llm.data.formats.rows import Row, RowError, SkippedLine, check_whole_characters, in_chunks
from llm.data.indexed.documents import corpus_rows
from llm.data.indexed.files import IndexedWriter, mode_like, token_type
from llm.data.indexed.provenance import META_SUFFIX, write_provenance
from llm.data.long_texts import (
    PIECE_CHARACTERS,
    encode_in_pieces,
    plain_encoder,
    special_tokens_around,
)
from llm.data.schemas.values import as_text, normalize_key, with_normalized_keys
from llm.data.sources.source import Source
from llm.data.token_blocks import raising_row_errors
from llm.data.workers import parallel_map
from llm.display import printable
from llm.errors import InputError

logger = logging.getLogger(__name__)

_CHUNK_ROWS, _CHUNK_CHARACTERS = 2048, 2**19


@dataclass
class _TokenizedChunk:
    """A chunk of rows. For each key, all of its tokens and each document's length."""

    columns: list[tuple[NDArray[Any], NDArray[Any]]] = field(default_factory=list)
    account: RowAccount = field(default_factory=RowAccount)
    faults: list[str] = field(default_factory=list)


def preprocess(
    sources: Sequence[Source], args: PreprocessArgument, tokenizer: Any, prefixes: Sequence[Path]
) -> RowAccount:
    """Writes the files of each key. The caller makes them appear atomically."""
    if args.append_eod and tokenizer.eos_token_id is None:
        raise InputError("The tokenizer has no token to end a document with. Set eod_token.")
    kind, total = token_type(len(tokenizer)), RowAccount()
    mode = mode_like(files := [file for source in sources for file in source.files])
    controls = ControlTokens(tokenizer, args.already_templated)
    with ExitStack() as stack:
        writers = [stack.enter_context(closing(IndexedWriter(p, kind, mode))) for p in prefixes]
        bar = stack.enter_context(tqdm(unit=" rows", leave=False, disable=args.disable_tqdm))
        for source in sources:
            account = RowAccount()
            work = functools.partial(_tokenize, args, tokenizer, controls, source)
            rows = corpus_rows(source, args.keys, args.encoding, args.text_documents)
            chunks = in_chunks(rows, _CHUNK_ROWS, _CHUNK_CHARACTERS, args.skip_bad_rows)
            tokenized = parallel_map(work, chunks, args.processes, "workers")
            for chunk in raising_row_errors(tokenized, source.label):
                for writer, column in zip(writers, chunk.columns, strict=True):
                    writer.add(*column)
                before, every = total.read + account.read, args.log_interval
                account.add(chunk.account)
                bar.update(chunk.account.read)
                if every and (now := total.read + account.read) // every > before // every:
                    logger.info(f"{now:,} rows, {total.tokens + account.tokens:,} tokens")
            logger.info(f"{source.label}: {account.balance()}; {account.tokens:,} tokens")
            account.warn(source.label)
            total.add(account)
        if not total.kept:
            raise InputError(f"The input has no text: {total.balance()}. Check it, and json_keys.")
        for writer in writers:
            writer.finish()
            Path(f"{writer.prefix}{META_SUFFIX}").touch(mode)
            write_provenance(writer.prefix, writer.checksum, tokenizer, files, writer.ids.tolist())
    return total


def _tokenize(
    args: PreprocessArgument,
    tokenizer: Any,
    controls: ControlTokens,
    source: Source,
    rows: list[Row],
) -> _TokenizedChunk:
    result, kept = _TokenizedChunk(), []
    account = result.account
    for row in rows:
        place = functools.partial(source.place, row.file, row.line, row.item)
        if isinstance(row.content, SkippedLine):
            account.count(account.remarks, row.content.remark, place())
            continue
        account.read += 1
        try:
            texts = _texts(record_of(row.content), args.keys)
        except RowError as error:
            if not args.skip_bad_rows:
                result.faults.append(printable(f"{place()}: {error}."))
            account.count(account.dropped, "bad", f"{place()} ({error})")
            continue
        if any(texts):
            texts = list(map(controls.without_end, texts)) if args.append_eod else texts
            kept.append(escaped := controls.escape(texts))
            if escaped != texts:
                account.count(account.remarks, SPELLS_CONTROL, place())
        else:
            account.count(account.dropped, "empty", place())

    account.kept = len(kept)
    end = [tokenizer.eos_token_id] if args.append_eod else []
    for index in range(len(args.keys)):
        # A key's empty text stays as a document without tokens, so that the keys' files line up.
        texts = [each[index] for each in kept]
        documents = [
            (ids if ids[-1:] == end else ids + end) if text else []
            for text, ids in zip(texts, _documents(tokenizer, controls, texts), strict=True)
        ]
        lengths = np.fromiter(map(len, documents), np.int32, len(documents))
        tokens = np.fromiter(itertools.chain.from_iterable(documents), np.int32, lengths.sum())
        result.columns.append((tokens, lengths))
        account.tokens += len(tokens)
    return result


def _texts(record: Any, keys: Sequence[str]) -> list[str]:
    if not isinstance(record, dict):
        raise RowError("each row must be a JSON object")
    texts = []
    for key in keys:
        value = (
            record[key] if key in record else with_normalized_keys(record).get(normalize_key(key))
        )
        if value is None and normalize_key(key) not in map(normalize_key, record) and record:
            raise RowError(f"it has no `{key}`, only {', '.join(record):.100}. Set json_keys")
        texts.append("" if value is None else as_text(value, f"`{key}`"))
        check_whole_characters(texts[-1])
    return texts


def _documents(tokenizer: Any, controls: ControlTokens, texts: list[str]) -> list[list[int]]:
    """The tokens of escaped texts, with what the tokenizer adds, such as BOS, as in Megatron."""
    short = [t for t in texts if len(t) <= PIECE_CHARACTERS and not controls.is_escaped(t)]
    known = dict(zip(short, _encode_together(tokenizer, short), strict=True))
    before, after = special_tokens_around(tokenizer)

    def alone(text: str) -> list[int]:
        encode = functools.partial(encode_in_pieces, plain_encoder(tokenizer))
        return (
            before
            + (encode_escaped(encode, text) if controls.is_escaped(text) else encode(text))
            + after
        )

    return [known[text] if text in known else alone(text) for text in texts]


def _encode_together(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    if not type(tokenizer).__module__.startswith("transformers.") or not tokenizer.is_fast:
        return [tokenizer.encode(text, verbose=False) for text in texts]
    backend = tokenizer.backend_tokenizer  # its offsets would take a fifth of the time
    backend.no_truncation()
    backend.no_padding()
    return [encoding.ids for encoding in backend.encode_batch_fast(texts)]
