"""Runs a sweep's jobs, each in its own process, and records their status in a file."""

import json
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import IO, Any, cast

from llm.arguments.paths import PACKAGE_DIR
from llm.arguments.scheduler import usable_cpus
from llm.errors import Faults, InputError, StoppedError
from llm.outputs import Output
from llm.outputs.inventory import checkpoint_folders
from llm.reporting import record
from llm.reporting.discovery import SWEEP_FILE, SWEEP_FORMAT, SWEEP_VERSION
from llm.stored import read_versioned
from llm.sweeping.input_digests import InputDigests
from llm.sweeping.jobs import Job, SweepPlan
from llm.sweeping.ranking import measured_on, ranking_fault

logger = logging.getLogger(__name__)

_VISIBLE = {
    "cuda": "CUDA_VISIBLE_DEVICES",
    "gpu": "CUDA_VISIBLE_DEVICES",
    "npu": "ASCEND_RT_VISIBLE_DEVICES",
    "xpu": "ZE_AFFINITY_MASK",
}
_WORKER = (
    f"import sys; sys.path[0] = {str(PACKAGE_DIR.parent)!r}; from llm import cli; "
    "from llm.sweeping import worker; sys.exit(cli.main(worker.receive_command()))"
)


def _own_process_group() -> dict[str, Any]:
    """Popen's arguments for a job that Ctrl-C reaches only once, through the sweep."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"process_group": 0}


class SweepRunner:
    def __init__(self, plan: SweepPlan, output: Output) -> None:
        self.plan, self.jobs, self.file = plan, plan.jobs, plan.root / SWEEP_FILE
        self.output = output
        self.entries: dict[str, Any] = self._read()
        earlier = (entry.get("inputs") or {} for entry in self.entries.values())
        self.inputs = InputDigests(plan.root, earlier)
        # An earlier sweep was killed while these ran, and they with it.
        self.killed = [job for job in self.jobs if self._entry(job).get("status") == "running"]
        if output.is_locked:
            for job in self.killed:
                with Output(job.command, path=job.folder).locked():  # completes its last change
                    pass
        self.free = list(plan.args.devices or ["any"])
        self.running: dict[Job, tuple[subprocess.Popen[bytes], list[str]]] = {}
        # A run that stopped between saving its model and its records can only start again.
        for job in (job for job in self.jobs if job.command == "finetune"):
            was_stopped = self._entry(job).get("status") in ("running", "interrupted")
            job.starts_anew = was_stopped and not checkpoint_folders(job.folder)
        self.done = [job for job in self.jobs if self._is_finished(job)]
        self.failed: list[Job] = []
        # Why quant_best could not choose.
        self.unranked: str | None = None
        Faults(self._faults()).raise_any()

    @property
    def waiting(self) -> list[Job]:
        busy = (*self.done, *self.failed, *self.running)
        return [job for job in self.jobs if job not in busy and self._is_wanted(job)]

    def run(self, stop: Any) -> None:
        """`stop.signal` is passed on to the jobs, which save before they end."""
        for job in (job for job in self.killed if job in self.done):
            self._save_status(job, "finished")
        while self.running or (self.waiting and not stop.signal):
            for job in self.waiting:
                if stop.signal:
                    break
                if job.source in self.failed:
                    self._end(job, "failed", f"Its {job.source.command} failed.")
                elif self._is_ready(job):
                    self._start(job)
            if stop.signal and not stop.missed:
                stop.missed = stop.signal
                for job, (process, _) in self.running.items():
                    number = signal.SIGTERM if job.command == "finetune" else signal.SIGINT
                    with suppress(OSError):  # it has just ended
                        os.write(cast(IO[bytes], process.stdin).fileno(), bytes([number]))
            time.sleep(0.05)
            for job in [job for job, each in self.running.items() if each[0].poll() is not None]:
                self._collect(job, bool(stop.signal))
        if stop.signal:
            raise StoppedError("Stopped by a signal. Run the same command to resume.", stop.signal)

    def _key(self, job: Job) -> str:
        return job.folder.relative_to(self.plan.root).as_posix()

    def _entry(self, job: Job) -> dict[str, Any]:
        return self.entries.get(self._key(job), {})

    def _read(self) -> dict[str, Any]:
        saved = read_versioned(self.file, SWEEP_FORMAT, SWEEP_VERSION)
        if self.file.exists() and "jobs" not in saved:
            raise InputError(f"{self.file} is damaged. Choose another output_dir.")
        return saved.get("jobs", {})

    def _finish_time(self, job: Job | None) -> str | None:
        """When a job finished."""
        found = record.read_record(job.folder) if job else None
        return found["updated"] if found and found["status"] == "finished" else None

    def _is_finished(self, job: Job) -> bool:
        """Whether the job has finished, and the job that made its model has not run again since."""
        entry = self._entry(job)
        is_fresh = not job.source or (
            self._is_finished(job.source) and entry.get("source") == self._finish_time(job.source)
        )
        return bool(self._finish_time(job) and entry and is_fresh)

    def _faults(self) -> Iterator[str]:
        for log in (job.log for job in self.jobs if not self._entry(job) and job.log.exists()):
            yield f"{log} is not this sweep's, and a job's log would replace it. Move it."
        for job in self.done:
            old, new = (
                self.entries[self._key(job)]["settings"],
                json.loads(json.dumps(job.settings())),
            )
            if changed := [key for key in old | new if old.get(key) != new.get(key)]:
                yield (
                    f"{job.name} ({job.command}) has finished with another {changed[0]}. Undo "
                    f"that, rename the run, or remove {job.folder}."
                )
        stale: list[Job | None] = []
        for job in self.done:
            earlier = self._entry(job).get("inputs")
            if job.source in stale:
                stale.append(job)
            elif earlier is not None and (file := self.inputs.change(job, earlier)):
                stale.append(job)
                yield (
                    f"{file} has changed since {job.name} ({job.command}) ran, so its result is "
                    f"stale. Undo that, or remove {job.folder} to run it again."
                )

    def outdated(self) -> Iterator[str]:
        """Warnings for jobs from version 0.1. They have no digests, so file dates are used."""
        outdated: list[Job | None] = []
        for job in (job for job in self.done if self._entry(job).get("inputs") is None):
            finished = datetime.fromisoformat(self._finish_time(job) or "").timestamp() + 1
            inputs = self.inputs.files(job)
            later = next((file for file in inputs if file.stat().st_mtime > finished), None)
            outdated += [job] if later or job.source in outdated else []
            if later and job.source not in outdated:
                yield (
                    f"{later} was written after {job.name} ({job.command}) finished. Its result "
                    f"stands; remove {job.folder} to run it again."
                )

    def _candidates(self) -> list[Job]:
        """The jobs whose results say which variant is best."""
        variants = {job.variant for job in self.jobs if job.is_for_best}
        own = (
            job for job in self.jobs if not job.is_for_best and job.command in ("finetune", "eval")
        )
        return [job for job in own if job.variant in variants]

    def _is_decided(self) -> bool:
        return all(job in self.done or job in self.failed for job in self._candidates())

    def _is_wanted(self, job: Job) -> bool:
        return not (job.is_for_best and self._is_decided()) or job.variant == self._best

    def _scored(self) -> dict[str, dict[str, Any]]:
        """The record of each variant that has the score of `quant_best` so far."""
        done = (job for job in self._candidates() if job in self.done)
        records = ((job.variant, record.read_record(job.folder)) for job in done)
        metric = self.plan.args.quant_best
        return {name: found for name, found in records if found["results"].get(metric) is not None}

    def measures(self) -> dict[str, str]:
        metric = self.plan.args.quant_best or ""
        return {name: measured_on(metric, found) for name, found in self._scored().items()}

    @cached_property
    def _best(self) -> str:
        """The variant that `quant_best` chooses, or "" if it cannot choose."""
        metric = self.plan.args.quant_best or ""
        self.unranked = ranking_fault(metric, self.measures())
        if self.unranked:
            return ""
        sign = 1 if metric.endswith(("loss", "ppl", "perplexity")) else -1
        scores = {name: sign * found["results"][metric] for name, found in self._scored().items()}
        best = min(scores, key=scores.__getitem__, default="")
        logger.info(f"The best {metric} is that of {best or 'no run'}.")
        return best

    def _is_ready(self, job: Job) -> bool:
        has_room = len(self.free) >= (job.processes if self.plan.args.devices else 1)
        has_input = job.source is None or job.source in self.done
        return has_room and has_input and (self._is_decided() or not job.is_for_best)

    def _start(self, job: Job) -> None:
        devices = [self.free.pop(0) for _ in range(job.processes if self.plan.args.devices else 1)]
        entry = self._entry(job)
        is_stale = job.source and entry and entry.get("source") != self._finish_time(job.source)
        more = {"overwrite_output_dir": True} if is_stale or job.starts_anew else {}
        words = [job.command, *job.words(job.inputs | more)]
        self._save_status(job, "running")
        job.folder.parent.mkdir(parents=True, exist_ok=True)
        with job.log.open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-u", "-c", _WORKER],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=os.environ | self._environment(devices),
                **_own_process_group(),
            )
        pipe = cast(IO[bytes], process.stdin)
        pipe.write(json.dumps(words).encode() + b"\n")
        pipe.flush()
        self.running[job] = process, devices
        where = f" on {', '.join(devices)}" if self.plan.args.devices else ""
        logger.info(f"{job.name}: {job.command} starts{where}.")

    def _environment(self, devices: list[str]) -> dict[str, str]:
        if not (every := self.plan.args.devices):
            return {}
        threads = os.environ.get("OMP_NUM_THREADS") or max(usable_cpus() // len(every), 1)
        variables = {"OMP_NUM_THREADS": str(threads)}
        if name := _VISIBLE.get(devices[0].partition(":")[0]):
            numbers, known = (d.partition(":")[2] for d in devices), os.environ.get(name)
            variables[name] = ",".join(known.split(",")[int(n)] if known else n for n in numbers)
        return variables

    def _collect(self, job: Job, was_stopped: bool) -> None:
        process, devices = self.running.pop(job)
        cast(IO[bytes], process.stdin).close()
        self.free += devices
        if not process.returncode:
            self._end(job, "finished")
        elif was_stopped:
            self._save_status(job, "interrupted")
        else:
            lines = job.log.read_text("utf-8", "replace").splitlines()
            said = next((line[7:] for line in reversed(lines) if line.startswith("error: ")), None)
            self._end(
                job, "failed", f"{said or f'Its status was {process.returncode}.'} See {job.log}"
            )

    def _end(self, job: Job, status: str, error: str | None = None) -> None:
        (self.failed if error else self.done).append(job)
        self._save_status(job, status, error)
        (logger.warning if error else logger.info)(
            f"{job.name}: {job.command} {status}. {error or ''}"
        )

    def _save_status(self, job: Job, status: str, error: str | None = None) -> None:
        earlier = self._entry(job)
        # An old result is stale until a new one has taken its place.
        is_old = status != "finished" and self._finish_time(job)
        self.entries[self._key(job)] = {
            "name": job.name,
            "command": job.command,
            "status": status,
            "error": error,
            "settings": job.settings(),
            "inputs": self.inputs.digests(job) if status == "running" else earlier.get("inputs"),
            "source": earlier.get("source") if is_old else self._finish_time(job.source),
        }
        heading = {"format": SWEEP_FORMAT, "version": SWEEP_VERSION, "group": self.plan.group}
        with self.output.writing(keeps_earlier=True) as staged:
            (staged / SWEEP_FILE).write_text(
                record.to_json(heading | {"jobs": self.entries}), "utf-8"
            )
