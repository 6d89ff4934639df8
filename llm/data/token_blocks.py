"""Tokenizes a chunk of rows into a block of examples, and accounts for every row."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from llm.arguments import DataArgument
from llm.data.account import TOO_LONG, TRUNCATED, RowAccount
from llm.data.chains import HISTORY_DTYPE, ChatHashes
from llm.data.chat.chat_encoder import make_encoder
from llm.data.chat.encoder import LOOKS_TEMPLATED, EncodedRow, Preference
from llm.data.formats.json_text import record_of
from llm.data.formats.rows import Row, RowError, SkippedLine, check_whole_characters, in_chunks
from llm.data.preference.encoder import encode_preferences
from llm.data.preference.rows import PreferenceRow
from llm.data.schemas.conversation import Conversation
from llm.data.schemas.messages import is_supervised
from llm.data.schemas.values import normalize_key
from llm.data.sources.source import Source
from llm.display import printable
from llm.errors import InputError

# One entry for each example. `digest` is a hash of its tokens and labels, `key` a hash of its row's
# text, `largest` its largest token id, and `cut` whether it was truncated. `is_later_turn`
# marks all but the first example of a conversation. Four fields are its row's `ChatHashes` at the
# last two replies, and the last four are those of a `Preference`.
INDEX_DTYPE = np.dtype(
    [
        *((name, "<i8") for name in ("start", "row", "line", "item")),
        *((name, "<i4") for name in ("length", "supervised", "largest", "file")),
        *((name, "<u8") for name in ("digest", "key")),
        *(("cut", "?"), ("is_later_turn", "?")),
        *((name, "<u8") for name in ("exact_before", "exact", "said_before", "said")),
        *(("second", "<i4"), ("shared", "<i4"), ("margin", "<f4"), ("rating", "i1")),
    ]
)
BAD, NO_ROOM = "bad", "without room for a reply"
# The bits of a preference row's `key` that depend on its replies. The rest are its prompt's.
REPLY_BITS = 2**32 - 1
MAX_ERRORS_SHOWN = 10
_LIST = re.compile(r"""\[[{'"].*[}'"]\]""", re.DOTALL)
_CHUNK_ROWS, _CHUNK_CHARACTERS = 512, 2**20
# Fewer rows than this say nothing about a data set's format.
_MIN_TEMPLATED = 20


class _HasFaults(Protocol):
    faults: list[str]


_B = TypeVar("_B", bound=_HasFaults)


@dataclass
class TokenBlock:
    """Many examples' tokens, end to end. `index` says where each example starts."""

    tokens: NDArray[np.int32]
    # Which tokens the model learns to predict. An example's first never is.
    supervised: NDArray[np.bool_]
    index: NDArray[Any]
    # See `HISTORY_DTYPE`. It may have rows that `index` leaves out.
    history: NDArray[Any]
    account: RowAccount
    faults: list[str] = field(default_factory=list)

    def arrays(self) -> tuple[NDArray[Any], ...]:
        return self.tokens, self.supervised, self.index, self.history


class BlockBuilder:
    def __init__(self) -> None:
        self.account = RowAccount()
        self.faults: list[str] = []
        self._tokens: list[NDArray[np.int32]] = [np.empty(0, np.int32)]
        self._supervised: list[NDArray[np.bool_]] = [np.empty(0, bool)]
        self._index: list[tuple[Any, ...]] = []
        self._history: list[tuple[int | None, int, int]] = []

    def keep(
        self, encoded: EncodedRow, row: Row, key: int | None = None, chat: ChatHashes | None = None
    ) -> bool:
        """Adds a row's sequences. False if none of them has a supervised token.

        `chat` is given if the sequences are the turns of one conversation.
        """
        account, before = self.account, len(self._index)
        hashes = (chat or ChatHashes()).last_two()
        for (ids, flags), preference in itertools.zip_longest(
            encoded.sequences, encoded.preferences
        ):
            tokens, supervised = np.array(ids, np.int32), np.array(flags, bool)
            supervised[:1] = False
            if learned := int(np.count_nonzero(supervised)):
                details = repr(tuple(preference)).encode() if preference else b""
                digest = _hash(tokens.tobytes() + supervised.tobytes() + details)
                place = (account.tokens, row.number, row.line, row.item)
                sizes = (len(tokens), learned, tokens.max(), row.file)
                entry = (*place, *sizes, digest, key or digest, encoded.truncated)
                turn = (chat is not None and len(self._index) > before, *hashes)
                self._index.append((*entry, *turn, *(preference or Preference())))
                self._tokens.append(tokens)
                self._supervised.append(supervised)
                account.examples += 1
                account.tokens += len(tokens)
                account.supervised += learned
        kept = len(self._index) > before
        if kept and chat:
            self._history += [(key, *pair) for pair in itertools.pairwise(chat.said)]
        account.kept += kept
        account.truncated += kept and encoded.truncated
        return kept

    def build(self) -> TokenBlock:
        arrays = np.concatenate(self._tokens), np.concatenate(self._supervised)
        tables = np.array(self._index, INDEX_DTYPE), np.array(self._history, HISTORY_DTYPE)
        return TokenBlock(*arrays, *tables, self.account, self.faults)


class RowTokenizer:
    """Turns rows into token blocks, with one tokenizer and one set of arguments."""

    def __init__(self, tokenizer: Any, args: DataArgument, positions: int | None = None) -> None:
        self.tokenizer, self.args = tokenizer, args
        self.encoder = make_encoder(tokenizer, args, positions)

    def check(self, account: RowAccount, label: str, is_trained: bool) -> None:
        """Raises if a default that suits a few odd rows would apply to much of this data."""
        if is_trained:
            self.encoder.lengths.check_few_left_out(account, label)
        templated = account.remarks.get(LOOKS_TEMPLATED, 0)
        is_most = templated >= max(_MIN_TEMPLATED, account.kept / 2)
        if is_most and self.args.already_templated is None:
            raise InputError(
                f"{label}: {templated:,} of {account.kept:,} rows start with a control token's "
                "spelling. Set already_templated to true to read such spellings as tokens, or to "
                "false to keep them as text."
            )

    def chunks(self, rows: Iterable[Row]) -> Iterator[list[Row]]:
        return in_chunks(rows, _CHUNK_ROWS, _CHUNK_CHARACTERS, self.args.skip_bad_rows)

    def block(self, source: Source, rows: Sequence[Row]) -> TokenBlock:
        built = BlockBuilder()
        account, unread = built.account, set[str]()
        parsed_rows = [parse_row(source, row) for row in rows]
        good = [parsed.conversation for parsed in parsed_rows if isinstance(parsed, ParsedRow)]
        preferences = [row for row in good if isinstance(row, PreferenceRow)]
        results = iter(
            encode_preferences(self.encoder, preferences)
            if preferences
            else self.encoder.encode(good)
        )
        for row, parsed in zip(rows, parsed_rows, strict=True):
            place = source.place(row.file, row.line, row.item)
            if isinstance(parsed, SkippedLine):
                account.count(account.remarks, parsed.remark, place)
                continue
            account.read += 1
            encoded = parsed if isinstance(parsed, RowError) else next(results)
            if isinstance(encoded, RowError):
                if not self.args.skip_bad_rows:
                    built.faults.append(printable(f"{place}: {encoded}."))
                account.count(account.dropped, BAD, f"{place}: {str(encoded).split('. ')[0]}")
            elif isinstance(parsed, ParsedRow):
                unread |= parsed.conversation.unread_keys | encoded.unread_keys
                self._keep_or_drop(built, row, place, parsed, encoded)
        for key in filter(None, source.schema.columns.values()):
            account.columns[key] = any(normalize_key(key) in row.keys for row in good)
        account.add(RowAccount(unread_keys=[*unread], fallbacks=[*self.encoder.fallbacks]))
        return built.build()

    def _keep_or_drop(
        self, built: BlockBuilder, row: Row, place: str, parsed: "ParsedRow", encoded: EncodedRow
    ) -> None:
        account, conversation = built.account, parsed.conversation
        account.shapes[conversation.shape] = account.shapes.get(conversation.shape, 0) + 1
        is_refused = self.args.long_rows in ("drop", "fail")
        has_nothing = not (encoded.sequences or self.encoder.lengths.cuts)
        if encoded.truncated and (is_refused or has_nothing):
            account.count(account.dropped, TOO_LONG, place)
            if self.args.long_rows == "fail":
                built.faults.append(
                    f"{place}: it is too long. Raise max_length, or set long_rows to truncate or "
                    "drop."
                )
        elif not built.keep(encoded, row, parsed.key, parsed.chat):
            account.count(account.dropped, NO_ROOM, place)
        else:
            cut = [TRUNCATED] if encoded.truncated else []
            for remark in sorted({*encoded.remarks, *self._warnings(conversation), *cut}):
                account.count(account.remarks, remark, place)

    def _warnings(self, conversation: Conversation) -> Iterator[str]:
        if sum(bool(_LIST.fullmatch(m["content"])) for m in conversation.messages[-2:]) == 2:
            yield "a prompt and its reply look like lists, and are learned as text"
        for message in conversation.messages:
            content = message["content"]
            if not content.strip() and message["role"] == "user":
                yield "a prompt is empty"
            elif (
                not content.strip()
                and is_supervised(message)
                and not message.keys() & {"tool_calls", "reasoning_content"}
            ):
                yield "a reply is empty"


def raising_row_errors(blocks: Iterable[_B], label: str) -> Iterator[_B]:
    """Yields the blocks, and raises for their bad rows: at the end, or early if there are many."""
    faults: list[str] = []
    has_bad_rows, more = False, ""
    for block in blocks:
        faults += block.faults
        has_bad_rows |= any("set long_rows" not in fault for fault in block.faults)
        if len(faults) > MAX_ERRORS_SHOWN:
            more = f"\n{label} has more such rows."
            break
        yield block
    if faults:
        *first, last = faults[:MAX_ERRORS_SHOWN]
        advice = (
            "\nTo leave bad rows out and count them, set skip_bad_rows." if has_bad_rows else ""
        )
        raise InputError(*first, last + more + advice)


def concatenate_blocks(blocks: Iterable[TokenBlock]) -> TokenBlock:
    pieces, account = [BlockBuilder().build()], RowAccount()
    for block in blocks:
        block.index["start"] += account.tokens
        account.add(block.account)
        pieces.append(block)
    columns = zip(*(block.arrays() for block in pieces), strict=True)
    tokens, supervised, index, history = map(np.concatenate, columns)
    return TokenBlock(tokens, supervised, index, history, account)


def check_not_empty(account: RowAccount, label: str) -> None:
    if not account.read:
        raise InputError(f"{label} has no rows.")
    if not account.kept:
        advice = "Raise max_length"
        if BAD in account.dropped:
            advice = f"The first: {printable(account.places[BAD][0])}"
        elif TOO_LONG in account.dropped:
            advice = "Set long_rows to truncate, or raise max_length if the model takes more"
        raise InputError(f"No row of {label} is left: {account.balance()}. {advice}.")


@dataclass
class ParsedRow:
    conversation: Conversation
    key: int
    # None unless the row is one conversation.
    chat: ChatHashes | None = None


def parse_row(source: Source, row: Row) -> ParsedRow | RowError | SkippedLine:
    if isinstance(row.content, SkippedLine):
        return row.content
    try:
        conversation = source.schema.read(record_of(row.content))
        content: list[Any] = [conversation.text, conversation.messages, conversation.variables]
        content += conversation.tokenized
        if isinstance(conversation, PreferenceRow):
            content += [conversation.replies[-1].messages, conversation.ratings]
        text = json.dumps(content, ensure_ascii=False, sort_keys=True, default=str)
        check_whole_characters(text)
        key = _hash(text.encode())
        if isinstance(conversation, PreferenceRow):  # so that rows with one prompt sort together
            prompt = json.dumps(conversation.prompt, sort_keys=True, default=str)
            key = _hash(prompt.encode()) & ~REPLY_BITS | key & REPLY_BITS
            return ParsedRow(conversation, key)
        chat = ChatHashes.of(conversation) if conversation.messages else None
        return ParsedRow(conversation, key, chat)
    except RowError as error:
        return error


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")
