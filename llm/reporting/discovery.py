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
_NEWEST = {record.FORMAT: record.VERSION, SWEEP_FORMAT: SWEEP_VERSION}
# Beside one of these, other JSON files are a model's or a run's own, and no records.
_SIGNS = {record.NAME, "config.json", "adapter_config.json", "trainer_state.json"}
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
        with _skipping(file):
            content = json.loads(file.read_bytes())
            if swift_entries.is_swift_record(content):
                entries.append(swift_entries.entry_of(content))
                continue
            kind = content.get("format") if isinstance(content, dict) else None
            if kind not in _NEWEST:
                raise InputError("it is no record of Sculler's or ms-swift's")
            if content["version"] > _NEWEST[kind]:
                raise InputError("a newer Sculler wrote it")
            if kind == SWEEP_FORMAT:
                sweeps.append((file, content))
            else:
                has_row = content["command"] not in ("merge", "convert")
                run = _Run(file, content, run_entries.entry_of(content) if has_row else None)
                runs[file.parent if file.name == record.NAME else file] = run
    entries += _Joiner(runs).entries()
    for file, content in sweeps:
        with _skipping(file):
            entries += _unstarted(file.parent, content, runs)
    if not entries:
        raise InputError(
            f"There is no record under {', '.join(map(str, folders))}. Give a run's folder."
        )
    return entries


def _files(folder: Path) -> Iterator[Path]:
    if folder.is_file():
        yield folder
    for place, inner, names in os.walk(folder):
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        wanted = [record.NAME, SWEEP_FILE] if _SIGNS.intersection(names) else names
        chosen = (name for name in sorted(names) if name in wanted and not name.startswith("."))
        records = (name for name in chosen if name.lower().endswith(".json"))
        yield from (Path(place, name) for name in records if name != inventory.NAME)


@contextmanager
def _skipping(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, *MALFORMED_RECORD_ERRORS) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        logger.warning(f"{file} is skipped: {cause:.200}.")


def _unstarted(root: Path, sweep: dict[str, Any], runs: dict[Path, _Run]) -> Iterator[Entry]:
    """A sweep's runs that failed before they could write a record."""
    for path, job in sweep["jobs"].items():
        kind = {"finetune": TUNING, "quant": EXPORT}.get(job["command"])
        if kind and job["status"] != "finished" and root / path not in runs:
            yield Entry(str(job["name"]), str(sweep["group"]), kind, {"status": str(job["status"])})


class _Joiner:
    def __init__(self, runs: dict[Path, _Run]) -> None:
        self.runs = sorted(runs.values(), key=lambda run: str(run.content.get("started")))
        self.makers = {path: run for path, run in runs.items() if run.content["command"] != "eval"}
        self.by_name: dict[str, list[Path]] = {}
        for path in self.makers:
            self.by_name.setdefault(path.name, []).append(path)

    def entries(self) -> Iterator[Entry]:
        for run in self.runs:
            with _skipping(run.file):
                if run.entry and not self._is_joined(run, run.entry):
                    yield run.entry

    def _is_joined(self, run: _Run, entry: Entry) -> bool:
        """An evaluation is added to its run's row, unless that has one of its tasks already."""
        model, is_eval = run.content["model"], run.content["command"] == "eval"
        adapter = model.get("adapter")
        if isinstance(adapter, str):
            maker = self._tuner(adapter, model["name"], run)
        else:
            maker = self._maker(model["name"], run)
        if maker and maker.entry and "model" in maker.entry.texts and not run.content["trained"]:
            entry.texts["model"] = maker.entry.texts["model"]
        if not is_eval or run.content["status"] != "finished":
            return False
        owner = maker.entry if maker else self._scorer(run)
        tasks = entry.measures.keys() - {"inference", "bits"}
        if owner is None or tasks & owner.measures.keys():
            return False
        owner.measures = entry.measures | owner.measures
        return True

    def _scorer(self, run: _Run) -> Entry | None:
        """A sweep's untuned variant has a loss and scores, but no model of its own."""
        other = self.makers.get(run.file.parent.with_name("finetune"))
        is_same = (
            other and not other.content["trained"] and other.content["name"] == run.content["name"]
        )
        return other.entry if other and is_same else None

    def _maker(self, name: str | None, user: _Run) -> _Run | None:
        """The run whose result is at this path, which may have moved since, or been merged."""
        path = Path(name or "")
        maker = self.makers.get(path.resolve())
        if maker is None and looks_local(name or "") and not path.exists():
            maker = self._moved(path, user)
        if maker is None or maker is user or maker.content["started"] > user.content["started"]:
            return None  # then it has replaced the model that was meant
        if maker.content["command"] == "merge":
            typed = maker.content["arguments"]
            adapter, base = typed["lora_path"], typed["model_name_or_path"]
            return self._tuner(adapter if looks_local(adapter) else f"./{adapter}", base, maker)
        return maker if maker.content["trained"] or maker.content["command"] == "quant" else None

    def _tuner(self, adapter: str, base: str, user: _Run) -> _Run | None:
        """The run that made an adapter, unless that was on another base."""
        maker = self._maker(adapter, user)
        is_same = maker and Path(maker.content["model"]["name"]).name == Path(base).name
        return maker if is_same else None

    def _moved(self, path: Path, user: _Run) -> _Run | None:
        """The one run that was told to write there."""
        near = (folder / path.name for folder in user.file.parents[1:3])
        beside = [place for place in near if place in self.makers]
        for places in (beside, self.by_name.get(path.name, [])):
            found = []
            for place in places:
                told = Path(self.makers[place].content["arguments"]["output_dir"] or "").parts
                found += [place] * (path.parts[-len(told) :] == told)
            if len(found) == 1:
                return self.makers[found[0]]
        return None
