"""A file of running text, such as WikiText, as consecutive windows of tokens."""

from llm.arguments import DataArgument
from llm.data.blocks import Block, BlockBuilder, Tokenizing
from llm.data.encoder import Encoded
from llm.data.formats import read_text, suffix_of
from llm.data.formats.rows import Row
from llm.data.formats.tables import NoHeaderError
from llm.data.sources import Source
from llm.errors import InputError

SHAPE = "running text, in windows of max_length tokens"


def is_corpus(source: Source, args: DataArgument) -> bool:
    """A `.txt` file may also hold JSON, or a table."""
    if source.table is not None or args.columns or set(map(suffix_of, source.files)) != {".txt"}:
        return False
    try:
        next(source.rows(args.encoding), None)
    except NoHeaderError:
        return True
    return False


def windows(source: Source, tokenizing: Tokenizing) -> Block:
    """Each window is a row, which starts with BOS if the model has one. The last may be short."""
    args, built = tokenizing.args, BlockBuilder()
    text = "".join(read_text(file, args.encoding) for file in source.files)
    tokens = tokenizing.encoder.text_tokens(text)
    opening = tokenizing.encoder.opening
    room = max(tokenizing.encoder.lengths.window - len(opening), 1)
    for number, start in enumerate(range(0, len(opening + tokens) - 1, room)[: source.limit]):
        window = opening + tokens[start : start + room]
        built.account.read += 1
        encoded = Encoded([(window, [True] * len(window))], truncated=False)
        built.keep(encoded, Row(0, "", item=number + 1, number=number))
    if not built.account.read:
        raise InputError(f"{source.label} has fewer than two tokens. Give a longer text.")
    built.account.shapes[SHAPE] = built.account.read
    return built.build()
