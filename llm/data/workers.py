"""Tokenizes a source in several processes. The blocks are the same whatever their number."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from llm.data.blocks import Block, BlockBuilder, Tokenizing
from llm.data.formats.rows import Aside, Row
from llm.data.sources import Source, first_rows
from llm.errors import ScullerError

_PAST_LIMIT = "past max_samples"
_job: tuple[Tokenizing, Source]  # set in each worker


def source_blocks(tokenizing: Tokenizing, source: Source) -> Iterator[Block]:
    rows = source.rows(tokenizing.args.encoding)
    used = first_rows(rows, source.limit) if source.limit else rows
    yield from _tokenized(tokenizing, source, tokenizing.runs(used))
    if source.limit:
        yield _left_out(source, rows)


def _left_out(source: Source, rows: Iterable[Row]) -> Block:
    """Counts rows, without parsing them."""
    built = BlockBuilder()
    for row in rows:
        if not isinstance(row.content, Aside):
            place = source.place(row.file, row.line, row.item)
            built.account.read += 1
            built.account.count(built.account.dropped, _PAST_LIMIT, place)
    return built.build()


def _tokenized(
    tokenizing: Tokenizing, source: Source, runs: Iterable[list[Row]]
) -> Iterator[Block]:
    workers = min(tokenizing.args.preprocessing_num_workers, os.cpu_count() or 1)
    if workers == 1:
        yield from (tokenizing.block(source, run) for run in runs)
        return
    # A forked worker need not import transformers again, which takes seconds.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pool = ProcessPoolExecutor(workers, context, _start, (tokenizing, source))
    waiting: deque[Future[Block]] = deque()
    try:
        for run in runs:
            waiting.append(pool.submit(_work, run))
            if len(waiting) > 2 * workers:  # so the file is never read far ahead
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    except BrokenProcessPool:
        raise ScullerError(
            "A tokenizing process died, perhaps for lack of memory. Lower "
            "preprocessing_num_workers."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start(tokenizing: Tokenizing, source: Source) -> None:
    global _job
    _job = (tokenizing, source)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent acts on it
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """An orphan would wait for work for ever, and hold the cache's lock."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _work(run: list[Row]) -> Block:
    tokenizing, source = _job
    return tokenizing.block(source, run)
