"""Applies `ddp_timeout`: ends a run that is stuck, and names the rank that holds it up.

A process group's own timeout cannot tell a stuck rank from one that is saving, and names neither.
So each rank samples its own call stack, and tells the others through their store what it is doing.
A run is stuck once a rank has stood still for the timeout while no rank was loading or saving.
"""

import itertools
import json
import os
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import ClassVar, NamedTuple

import torch.distributed as dist

from llm.display import sanitized

# A rank whose stack has one of these modules is loading, tokenizing, saving or uploading.
BUSY_MODULES = (
    *("llm.data", "llm.modeling.loading", "llm.hub", "llm.weight_formats"),
    *("llm.training.preflight", "llm.pretraining.preflight", "llm.inference.loading"),
    *("llm.evaluation.benchmarks.loading", "llm.export.job", "llm.atomic", "llm.outputs"),
    *("llm.checkpoint", "llm.training.checkpointing", "llm.training.records.run_record"),
    *("importlib", "huggingface_hub", "wandb", "safetensors", "torch.serialization"),
)
# A rank whose innermost call is in one of these is waiting for other ranks.
_WAITING_MODULES = ("torch.distributed", "llm.parallel", "llm.data.node")
_READING_MODULES = ("torch.distributed.checkpoint",)
_SAMPLE_SECONDS = 0.2
_VERDICT = "verdict"


class _Status(NamedTuple):
    """What a rank tells the others."""

    beat: int = 0
    seconds_since_busy: float = 0.0
    is_waiting: bool = False
    place: str = ""


class Watchdog:
    """Watches the thread that starts it."""

    running: ClassVar["Watchdog | None"] = None
    # Two waits at the same line look alike on the stack, so `Ranks` counts its collectives here.
    collectives: ClassVar[int] = 0

    def __init__(self, store: dist.Store, rank: int, size: int, node: str, timeout: float) -> None:
        self.store, self.rank, self.size, self.node, self.timeout = store, rank, size, node, timeout
        self.verdict = ""
        # True in a command. A script's rank may also be silent because it has finished.
        self.ranks_end_together = False
        self._watched, self._status = threading.get_ident(), _Status()
        # All times are on this clock, which stops while the process is suspended.
        self._clock = self._moved = self._any_busy = self._store_answered = 0.0
        # Each rank's latest status, and when that was first seen.
        self._seen: dict[int, tuple[_Status, float]] = {}
        self._stopped, self._reported = threading.Event(), threading.Event()
        # A call to the store never returns if its host is frozen, so that has its own thread.
        jobs = (self._watch, self._exchange)
        self._threads = [threading.Thread(target=job, daemon=True) for job in jobs]

    def start(self) -> None:
        Watchdog.running = self
        for thread in self._threads:
            thread.start()

    @classmethod
    def has_fired(cls) -> bool:
        return bool(cls.running and cls.running.verdict)

    @classmethod
    def stop_running(cls) -> None:
        if watchdog := cls.running:
            watchdog._stopped.set()
            watchdog._threads[0].join()
            watchdog._threads[1].join(2)
            cls.running = None

    @property
    def _beat_seconds(self) -> float:
        return min(self.timeout / 10, 1.0)

    def _watch(self) -> None:
        before, last_position, busy = time.monotonic(), None, 0.0
        while not (self._stopped.wait(_SAMPLE_SECONDS) or self.verdict):
            now = time.monotonic()
            self._clock, before = self._clock + min(now - before, 1.0), now
            sample = _sample(self._watched)
            position = (sample.position, Watchdog.collectives)
            if position != last_position or not sample.is_ours:
                self._moved, last_position = self._clock, position
            if sample.is_busy:
                self._any_busy = busy = self._clock
            beat = self._status.beat + 1
            self._status = _Status(beat, self._clock - busy, sample.is_waiting, sample.place)
            if self._clock - max(self._moved, self._any_busy) >= self.timeout:
                self.verdict = self._blame()
        if self.verdict:
            if not self._reported.wait(3):
                self._report()
            time.sleep(2 * self._beat_seconds)  # for all ranks to read the verdict
            os._exit(1)

    def _exchange(self) -> None:
        store, last_read = self.store, 0.0
        with suppress(RuntimeError):  # the store ends with its host, which other code reports
            while not self._stopped.wait(self._beat_seconds):
                store.set(str(self.rank), json.dumps(self._status))
                if self.verdict or store.check([_VERDICT]):
                    self.verdict = store.compare_set(_VERDICT, "", self.verdict).decode()
                    if store.add(f"reported/{self.node}", 1) == 1:
                        self._report()
                    self._reported.set()
                    return
                self._store_answered = self._clock
                # Only a rank that stands still reads, and rarely: there may be thousands.
                if self._clock - max(self._moved, last_read) >= min(self.timeout / 20, 30):
                    self._read_statuses()
                    last_read = self._clock

    def _read_statuses(self) -> None:
        ranks = [n for n in range(self.size) if n in self._seen or self.store.check([str(n)])]
        for rank, text in zip(ranks, self.store.multi_get(list(map(str, ranks))), strict=True):
            status = _Status(*json.loads(text))
            if rank not in self._seen or status.beat != self._seen[rank][0].beat:
                self._seen[rank] = status, self._clock
                self._any_busy = max(self._any_busy, self._clock - status.seconds_since_busy)
            elif self.ranks_end_together and self._clock - self._seen[rank][1] >= self.timeout:
                self.verdict = self._blame()  # the busy ones may be waiting for its lock

    def _blame(self) -> str:
        seen, long_ago = dict(self._seen), self._clock - self.timeout / 2
        others = (rank for rank in range(self.size) if rank != self.rank)
        silent = [rank for rank in others if rank not in seen or seen[rank][1] < long_ago]
        statuses = {rank: status for rank, (status, _) in seen.items()} | {self.rank: self._status}
        places = {rank: each.place for rank, each in statuses.items() if not each.is_waiting}
        if self._store_answered < long_ago:
            rank, state = 0, "It does not answer, or its launcher does not"
        elif silent:
            rank, state = silent[0], "It does not answer"
            state += f", and nor do {len(silent) - 1} more" if silent[1:] else ""
        elif places:
            # Ranks that wait for their GPUs look active too, but they are all at the same line.
            counts = Counter(places.values())
            rank = min(places, key=lambda rank: (counts[places[rank]], rank))
            state = f"It is stuck at {places[rank]}"
        else:
            rank, state = self.rank, f"All ranks wait for each other, it at {self._status.place}"
        return (
            f"rank {rank}: {state}. The run has stood still for {self.timeout:,} seconds, which is "
            "ddp_timeout. Run the same command to resume, or raise ddp_timeout."
        )

    def _report(self) -> None:
        with suppress(OSError):  # not through `print`, whose lock the stuck thread may hold
            os.write(2, f"error: {sanitized(self.verdict)}\n".encode(errors="replace"))


class _Sample(NamedTuple):
    # Equal in two samples if the thread has not moved.
    position: tuple[tuple[int, int], ...]
    place: str
    is_waiting: bool
    is_busy: bool
    # False in a script's own code, which may take as long as it likes if no rank waits for it.
    is_ours: bool


def _sample(thread: int) -> _Sample:
    frames: list[FrameType] = []
    frame = sys._current_frames().get(thread)
    while frame:
        if not _is_in(frame, ("threading",)):
            frames.append(frame)
        frame = frame.f_back
    if not frames:
        return _Sample((), "", False, False, False)
    inner = frames[0]
    is_waiting = _is_in(inner, _WAITING_MODULES) and not _is_in(inner, _READING_MODULES)
    # What has called the training loop, such as a tracker's agent, says nothing about a step.
    in_step = itertools.takewhile(lambda each: not _is_in(each, ("llm.training.loop",)), frames)
    shown = next((each for each in frames if not _is_in(each, ("torch",))), inner)
    return _Sample(
        position=tuple((id(each), each.f_lasti) for each in frames),
        place=f"{Path(shown.f_code.co_filename).name}:{shown.f_lineno} ({shown.f_code.co_name})",
        is_waiting=is_waiting,
        is_busy=not is_waiting and any(_is_in(each, BUSY_MODULES) for each in in_step),
        is_ours=is_waiting or any(_is_in(each, ("llm",)) for each in frames),
    )


def _is_in(frame: FrameType, packages: tuple[str, ...]) -> bool:
    return f"{frame.f_globals.get('__name__')}.".startswith(tuple(f"{p}." for p in packages))
