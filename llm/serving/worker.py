"""The one thread that runs the models, and the way from a request's coroutine to it and back."""

import asyncio
import logging
import queue
import threading
import traceback
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from llm.errors import ScullerError
from llm.inference.engine import Engine
from llm.inference.requests import SamplingParams, StepOutput
from llm.serving.errors import ApiError, as_api_error

logger = logging.getLogger(__name__)


class Choice(NamedTuple):
    """One reply to generate. A request has one for each of its prompts and samples."""

    tokens: list[int]
    params: SamplingParams


@dataclass(eq=False)
class Job:
    """One HTTP request. In the engine, each choice has the id `(job, index)`."""

    places: int = 0
    engine: Engine | None = None
    unfinished: int = 0
    news: asyncio.Queue[tuple[int, StepOutput] | ApiError] = field(default_factory=asyncio.Queue)

    async def outputs(self) -> AsyncIterator[tuple[int, StepOutput]]:
        """Each choice's index and new output, until all have finished or one has failed."""
        while self.unfinished:
            if isinstance(item := await self.news.get(), ApiError):
                raise item
            if item[1].error:
                raise as_api_error(item[1].error)
            self.unfinished -= item[1].finished
            yield item


class Worker:
    """Call its public methods on the event loop. Only its thread touches the engines."""

    def __init__(self, engines: Sequence[Engine], capacity: int) -> None:
        """`capacity` is the most choices at a time, running or waiting."""
        self._engines, self._capacity = engines, capacity
        self._jobs: set[Job] = set()
        self._commands = queue.SimpleQueue[Callable[[], None] | None]()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._is_stopping = self.has_failed = False

    @property
    def places_taken(self) -> int:
        return sum(job.places for job in self._jobs)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    async def stop(self) -> None:
        """Ends every request with an error, and waits for the forward pass in progress."""
        self._is_stopping = True
        self._fail_all(_stopping())
        self._commands.put(None)
        await asyncio.to_thread(self._thread.join)

    @contextmanager
    def job(self) -> Iterator[Job]:
        """However the request ends, its places and its memory are freed."""
        self._jobs.add(job := Job())
        try:
            yield job
        finally:
            self._jobs.remove(job)
            if job.unfinished:
                self._commands.put(lambda: self._abort(job))

    def reserve(self, job: Job, places: int) -> None:
        if places > self._capacity:
            raise ApiError(
                f"The request asks for {places:,} replies, and the server takes {self._capacity:,} "
                "at a time. Split it, or raise max_waiting."
            )
        if self.places_taken + places > self._capacity:
            raise ApiError("The queue is full. Try again later.", status=429, code="queue_full")
        job.places = places

    def submit(self, job: Job, engine: Engine, choices: Sequence[Choice]) -> None:
        if self._is_stopping:
            raise _stopping()
        job.engine, job.unfinished = engine, len(choices)
        self._commands.put(lambda: self._add(job, engine, choices))

    def _fail_all(self, error: ApiError, engine: Engine | None = None) -> None:
        for job in self._jobs:
            if engine in (None, job.engine):
                job.news.put_nowait(error)

    def _deliver(self, outputs: list[StepOutput]) -> None:
        for output in outputs:
            job, index = cast(tuple[Job, int], output.id)
            job.news.put_nowait((index, output))

    # The methods below run on the thread.

    def _run(self) -> None:
        try:
            with ExitStack() as stack:
                for engine in self._engines:
                    stack.enter_context(engine.running())
                while self._do_next():
                    pass
        except Exception as error:  # even the recovery from a failed step has failed
            self.has_failed = True
            self._loop.call_soon_threadsafe(self._fail_all, _logged(error))

    def _do_next(self) -> bool:
        """Runs a command, or else a step of each engine that has work. False means stop."""
        busy = [engine for engine in self._engines if engine.has_work]
        if busy and self._commands.empty():
            for engine in busy:
                self._step(engine)
        elif command := self._commands.get():
            command()
        else:
            return False
        return True

    def _add(self, job: Job, engine: Engine, choices: Sequence[Choice]) -> None:
        try:
            for index, choice in enumerate(choices):
                engine.add_request((job, index), *choice)
        except Exception as error:
            self._loop.call_soon_threadsafe(job.news.put_nowait, _logged(error))

    def _abort(self, job: Job) -> None:
        assert job.engine
        for index in range(job.places):
            job.engine.abort((job, index))

    def _step(self, engine: Engine) -> None:
        try:
            if outputs := engine.step():
                self._loop.call_soon_threadsafe(self._deliver, outputs)
        except Exception as error:  # the requests in progress fail, and the server goes on
            self._loop.call_soon_threadsafe(self._fail_all, _logged(error), engine)
            for job in [job for job in tuple(self._jobs) if job.engine is engine]:
                self._abort(job)
            engine.reset_cache()


def _logged(error: Exception) -> ApiError:
    if not isinstance(error, ScullerError):
        logger.error("".join(traceback.format_exception(error)))
    return as_api_error(error)


def _stopping() -> ApiError:
    return ApiError("The server is shutting down.", status=503)
