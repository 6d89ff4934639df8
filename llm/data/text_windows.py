"""A file of running text, such as WikiText, as consecutive windows of tokens."""

import dataclasses

from llm.arguments import DataArgument
from llm.data.chat.encoder import EncodedRow
from llm.data.formats import read_text, suffix_of
from llm.data.formats.rows import Row
from llm.data.formats.tables import NoHeaderError
from llm.data.sources.source import Source
from llm.data.token_blocks import BlockBuilder, RowTokenizer, TokenBlock
from llm.errors import InputError

SHAPE = "running text, in windows of max_length tokens"


def is_running_text(source: Source, args: DataArgument) -> bool:
    """Whether its `.txt` files hold prose, and not JSON or a table."""
    if source.table is not None or args.columns or set(map(suffix_of, source.files)) != {".txt"}:
        return False
    try:
        next(dataclasses.replace(source, reads_documents=False).rows(args.encoding), None)
    except NoHeaderError:
        return True
    return False


def tokenize_in_windows(source: Source, row_tokenizer: RowTokenizer) -> TokenBlock:
    """Each window is a row, which starts with BOS if the model has one. The last may be short."""
    args, built = row_tokenizer.args, BlockBuilder()
    text = "".join(read_text(file, args.encoding) for file in source.files)
    tokens = row_tokenizer.encoder.text_tokens(text)
    start_tokens = row_tokenizer.encoder.start_tokens
    room = max(row_tokenizer.encoder.lengths.window - len(start_tokens), 1)
    for number, start in enumerate(range(0, len(start_tokens + tokens) - 1, room)[: source.limit]):
        window = start_tokens + tokens[start : start + room]
        built.account.read += 1
        encoded = EncodedRow([(window, [True] * len(window))], truncated=False)
        built.keep(encoded, Row(0, "", item=number + 1, number=number))
    if not built.account.read:
        raise InputError(f"{source.label} has fewer than two tokens. Give a longer text.")
    built.account.shapes[SHAPE] = built.account.read
    return built.build()
