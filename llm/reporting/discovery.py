"""Finds the records under some folders, and joins each evaluation to the run that it scored."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llm.arguments.paths import looks_local
from llm.errors import InputError, first_line
from llm.outputs import inventory
from llm.reporting import record, run_entries, swift_entries
from llm.reporting.entries import EXPORT, TUNING, Entry

logger = logging.getLogger(__name__)

SWEEP_FILE, SWEEP_FORMAT, SWEEP_VERSION = "sweep_state.json", "sculler-sweep", 1
_NEWEST_VERSIONS = {record.FORMAT: record.VERSION, SWEEP_FORMAT: SWEEP_VERSION}
# In a folder with one of these, the other JSON files belong to the model and are not records.
_MODEL_FOLDER_FILES = {record.NAME, "config.json", "adapter_config.json", "trainer_state.json"}
# What a record of the wrong shape raises as it is read.
MALFORMED_RECORD_ERRORS = (
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)


@dataclass
class _Run:
    file: Path
    content: dict[str, Any]
    entry: Entry | None


def find_entries(folders: Sequence[Path]) -> list[Entry]:
    entries: list[Entry] = []
    runs: dict[Path, _Run] = {}
    sweeps = []
    for file in dict.fromkeys(file.resolve() for folder in folders for file in _files(folder)):
        with _skipping_bad_record(file):
            content = json.loads(file.read_bytes())
            if swift_entries.is_swift_record(content):
                entries.append(swift_entries.entry_of(content))
                continue
            kind = content.get("format") if isinstance(content, dict) else None
            if kind not in _NEWEST_VERSIONS:
                raise InputError("it is not a Sculler or ms-swift record")
            if content["version"] > _NEWEST_VERSIONS[kind]:
                raise InputError("a newer Sculler wrote it")
            if kind == SWEEP_FORMAT:
                sweeps.append((file, content))
            else:
                has_row = content["command"] not in ("merge", "convert")
                run = _Run(
                    file, content, run_entries.entry_of(content, file.parent) if has_row else None
                )
                runs[file.parent if file.name == record.NAME else file] = run
    entries += _EvaluationJoiner(runs).entries()
    for file, content in sweeps:
        with _skipping_bad_record(file):
            entries += _unstarted_entries(file.parent, content, runs)
    if not entries:
        raise InputError(
            f"There is no record under {', '.join(map(str, folders))}. Give a run's folder."
        )
    return entries


def _files(folder: Path) -> Iterator[Path]:
    if folder.is_file():
        yield folder
    for location, inner, names in os.walk(folder):
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        wanted = [record.NAME, SWEEP_FILE] if _MODEL_FOLDER_FILES.intersection(names) else names
        chosen = (name for name in sorted(names) if name in wanted and not name.startswith("."))
        records = (name for name in chosen if name.lower().endswith(".json"))
        yield from (Path(location, name) for name in records if name != inventory.NAME)


@contextmanager
def _skipping_bad_record(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, *MALFORMED_RECORD_ERRORS) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        logger.warning(f"{file} is skipped: {cause:.200}.")


def _unstarted_entries(
    root: Path, sweep: dict[str, Any], runs: dict[Path, _Run]
) -> Iterator[Entry]:
    """A sweep's runs that failed before they could write a record."""
    for path, job in sweep["jobs"].items():
        kind = {"finetune": TUNING, "quant": EXPORT}.get(job["command"])
        if kind and job["status"] != "finished" and root / path not in runs:
            yield Entry(str(job["name"]), str(sweep["group"]), kind, {"status": str(job["status"])})


class _EvaluationJoiner:
    """Puts each evaluation's scores in the row of the run that produced the evaluated model."""

    def __init__(self, runs: dict[Path, _Run]) -> None:
        self.runs = sorted(runs.values(), key=lambda run: str(run.content.get("started")))
        self.producers = {
            path: run for path, run in runs.items() if run.content["command"] != "eval"
        }

    def entries(self) -> Iterator[Entry]:
        for run in self.runs:
            with _skipping_bad_record(run.file):
                if run.entry and not self._join(run, run.entry):
                    yield run.entry

    def _join(self, run: _Run, entry: Entry) -> bool:
        """Adds an evaluation to its producer's row, and returns whether it did.

        It keeps a row of its own if that row already has a score for one of its tasks.
        """
        model, is_eval = run.content["model"], run.content["command"] == "eval"
        adapter = model.get("adapter")
        if isinstance(adapter, str):
            producer = self._producer_of_adapter(adapter, model["name"], run)
        else:
            producer = self._producer_of(model["name"], run)
        if (
            producer
            and producer.entry
            and "model" in producer.entry.texts
            and not run.content["trained"]
        ):
            entry.texts["model"] = producer.entry.texts["model"]
        if not is_eval or run.content["status"] != "finished":
            return False
        owner = producer.entry if producer else self._untuned_entry(run)
        tasks = entry.measures.keys() - {"inference", "bits"}
        if owner is None or tasks & owner.measures.keys():
            return False
        owner.measures = entry.measures | owner.measures
        owner.details += entry.details
        return True

    def _untuned_entry(self, run: _Run) -> Entry | None:
        """A sweep's untuned variant has a loss and scores, but no model of its own."""
        other = self.producers.get(run.file.parent.with_name("finetune"))
        is_same = (
            other and not other.content["trained"] and other.content["name"] == run.content["name"]
        )
        return other.entry if other and is_same else None

    def _producer_of(self, name: str | None, consumer: _Run) -> _Run | None:
        """The run whose result is at this path, which may have moved since, or been merged."""
        path = Path(name or "")
        producer = self.producers.get(path.resolve())
        if producer is None and looks_local(name or "") and not path.exists():
            producer = self._find_moved(path, consumer)
        if (
            producer is None
            or producer is consumer
            or producer.content["started"] > consumer.content["started"]
        ):
            return None  # a later run has replaced the model that was used
        if producer.content["command"] == "merge":
            arguments = producer.content["arguments"]
            adapter, base = arguments["lora_path"], arguments["model_name_or_path"]
            return self._producer_of_adapter(
                adapter if looks_local(adapter) else f"./{adapter}", base, producer
            )
        return (
            producer
            if producer.content["trained"] or producer.content["command"] == "quant"
            else None
        )

    def _producer_of_adapter(self, adapter: str, base: str, consumer: _Run) -> _Run | None:
        """The run that made an adapter, unless that was on another base."""
        producer = self._producer_of(adapter, consumer)
        is_same = producer and Path(producer.content["model"]["name"]).name == Path(base).name
        return producer if is_same else None

    def _find_moved(self, path: Path, consumer: _Run) -> _Run | None:
        """The only run whose `output_dir` was this path, which no longer exists."""
        near = (folder / path.name for folder in consumer.file.parents[1:3])
        beside = [location for location in near if location in self.producers]
        for locations in (beside, (each for each in self.producers if each.name == path.name)):
            found = [each for each in locations if _wrote_to(self.producers[each], path)]
            if len(found) == 1:
                return self.producers[found[0]]
        return None


def _wrote_to(run: _Run, path: Path) -> bool:
    parts = Path(run.content["arguments"]["output_dir"] or "").parts
    return path.parts[-len(parts) :] == parts
