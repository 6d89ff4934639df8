"""Tokenizes a source in several processes. The blocks are the same whatever their number."""

import functools
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from llm.arguments.scheduler import usable_cpus
from llm.data.account import PAST_LIMIT
from llm.data.formats.rows import Row, SkippedLine
from llm.data.sources.source import Source, first_rows
from llm.data.token_blocks import BlockBuilder, RowTokenizer, TokenBlock
from llm.errors import ScullerError

T = TypeVar("T")
_job: Callable[[list[Row]], Any]  # set in each worker


def source_blocks(row_tokenizer: RowTokenizer, source: Source) -> Iterator[TokenBlock]:
    rows = source.rows(row_tokenizer.args.encoding)
    used = first_rows(rows, source.limit or -1)
    work, field = functools.partial(row_tokenizer.block, source), "preprocessing_num_workers"
    yield from parallel_map(
        work, row_tokenizer.chunks(used), getattr(row_tokenizer.args, field), field
    )
    if source.limit:
        yield _left_out(source, rows)


def _left_out(source: Source, rows: Iterable[Row]) -> TokenBlock:
    """Counts rows, without parsing them."""
    built = BlockBuilder()
    for row in rows:
        if not isinstance(row.content, SkippedLine):
            place = source.place(row.file, row.line, row.item)
            built.account.read += 1
            built.account.count(built.account.dropped, PAST_LIMIT, place)
    return built.build()


def parallel_map(
    work: Callable[[list[Row]], T], chunks: Iterable[list[Row]], workers: int, field: str
) -> Iterator[T]:
    """`map` over worker processes, in order. `field` names the argument that set `workers`."""
    if (workers := min(workers, usable_cpus())) == 1:
        yield from map(work, chunks)
        return
    # A forked worker need not import transformers again, which takes seconds.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pool = ProcessPoolExecutor(workers, context, _start, (work,))
    waiting: deque[Future[T]] = deque()
    try:
        for chunk in chunks:
            waiting.append(pool.submit(_work, chunk))
            if len(waiting) > 2 * workers:  # so the file is never read far ahead
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    except BrokenProcessPool:
        raise ScullerError(
            f"A tokenizing process died, perhaps for lack of memory. Lower {field}."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start(work: Callable[[list[Row]], Any]) -> None:
    global _job
    _job = work
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent acts on it
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """An orphan would wait for work for ever, and hold the cache's lock."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _work(chunk: list[Row]) -> Any:
    return _job(chunk)
