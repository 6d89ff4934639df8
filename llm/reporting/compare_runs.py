"""Compares training runs: what differs, whether they are comparable, and the gap in their loss."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from llm.errors import InputError, ScullerError
from llm.reporting import record
from llm.reporting.discovery import MALFORMED_RECORD_ERRORS
from llm.reporting.markdown import escaped, grid
from llm.stored import read_versioned

_NAME_KEYS = ("output_dir", "run_name", "logging_dir")
# Arguments that do not change the losses, except by rounding. The data and the model are compared
# by their fingerprints instead, and the batch by its global size.
_NEUTRAL_KEYS = re.compile(
    r"run_.*|report_to|logging_.*|save_.*|eval.*|do_eval|do_predict|load_best_.*|metric_for_.*"
    r"|greater_is_.*|plot_loss|disable_tqdm|benchmark|overwrite_.*|resume_from_.*|.*hub.*"
    r"|.*aistudio.*|device|.*bf16|fp16.*|scale_loss|fast_path|use_(flash|fused|quick)_.*|fuse_.*"
    r"|.*recompute.*|pad_to_.*|per_device_.*|gradient_accumulation_steps|global_batch_size"
    r"|sharding|.*_parallel.*|virtual_pp_degree|nproc_per_node|hostfile|master_port|ddp_timeout"
    r"|.*_name_or_path|dataset.*|input_dir|.*_data_path|.*_file|"
    r"tokenizer_model|.*cache.*|.*workers"
    r"|peak_tflops|rampup_save_interval|trust_remote_code|allow_other_base"
)
_BATCH = "global batch"


class _Window(NamedTuple):
    """The steps between two logs. `start` and `end` count the tokens trained on so far."""

    start: float
    end: float
    steps: int
    loss: float


class _Run:
    def __init__(self, path: Path) -> None:
        self.label, file = str(path), path / record.NAME if path.is_dir() else path
        if not file.exists() and (in_sweep := path / "finetune" / record.NAME).exists():
            file = in_sweep
        self.record = content = read_versioned(file, record.FORMAT, record.VERSION)
        if not content.get("trained", True):
            raise InputError(f"{path} trained nothing. `sculler report FOLDER` shows scores.")
        try:
            self.facts, self.windows = dict(_facts(content)), list(_windows(content["history"]))
            self.measures = _measures(content)
        except MALFORMED_RECORD_ERRORS:
            raise InputError(f"{file} is not a complete run record. Give a run's folder.") from None


def is_training_run(path: Path) -> bool:
    folder = path.parent if path.name == record.NAME else path
    content = record.read_record(folder) or record.read_record(folder / "finetune")
    return bool(content and content.get("trained"))


class RunComparison:
    """Compares each run with the first."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.first, *self.others = self.runs = list(map(_Run, paths))

    def __str__(self) -> str:
        labels = [escaped(run.label) for run in self.runs]
        keys = dict.fromkeys(key for run in self.runs for key in run.facts)
        rows = ([key, *(_shown(run.facts.get(key)) for run in self.runs)] for key in keys)
        differing = [list(map(escaped, row)) for row in rows if len(set(row[1:])) > 1]
        measures = [[key, *(run.measures[key] for run in self.runs)] for key in self.first.measures]
        blocks = ["## What differs", grid(["", *labels], differing) if differing else "Nothing."]
        blocks += ["## Measures", grid(["", *labels], measures), "## Losses at equal tokens"]
        for run in self.others:
            blocks.append(f"{escaped(run.label)}: {_describe_gaps(_loss_gaps(self.first, run))}")
            if reasons := list(_why_not_comparable(self.first, run)):
                lines = (f"- {escaped(reason)}" for reason in reasons)
                blocks += ["It is **not comparable** with the first:", "\n".join(lines)]
        return "\n\n".join(blocks)

    def check(self, tolerance: float) -> None:
        for run in self.others:
            if reason := next(_why_not_comparable(self.first, run), None):
                raise ScullerError(
                    f"{run.label} is not comparable with {self.first.label}. {reason}"
                )
            if not (gaps := _loss_gaps(self.first, run)):
                raise ScullerError("The runs logged no loss to compare. Lower logging_steps.")
            if (largest := max(gaps.values())) > tolerance:
                raise ScullerError(
                    f"{run.label}'s loss is off by {largest:.3g}, above {tolerance:g}."
                )


def _facts(content: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """All that the comparison lists if it differs, each with the label of its row."""
    execution, code = dict(content["execution"]), dict(content["code"])
    yield _BATCH, execution.pop("global_batch_size")
    yield "model: weights", content["model"].get("fingerprint")
    yield from ((f"data: {split}", each["fingerprint"]) for split, each in content["data"].items())
    code |= code.pop("packages")
    arguments = {key: value for key, value in content["arguments"].items() if key not in _NAME_KEYS}
    parts = {
        "argument": arguments,
        "code": code,
        "hardware": content["hardware"],
        "ran with": execution,
    }
    for title, part in parts.items():
        yield from ((f"{title}: {key}", value) for key, value in part.items())
    yield "fallbacks", " ".join(content["fallbacks"])
    yield "status", content["status"]


def _measures(content: dict[str, Any]) -> dict[str, str]:
    results, speed = content["results"], content["results"].get("train_tokens_per_second")
    found = {
        "tokens/s per device": (speed and speed / content["hardware"]["devices"], ",.0f"),
        "training time, s": (results.get("train_runtime"), ",.1f"),
        "peak memory per device, GiB": (results.get("peak_memory_gib"), ".2f"),
        "steps": (results.get("train_steps"), ","),
        "tokens": (results.get("train_tokens"), ","),
        "train loss": (results.get("train_loss"), ".4f"),
        "eval loss": (results.get("eval_loss"), ".4f"),
    }
    return {
        key: "" if value is None else format(value, form) for key, (value, form) in found.items()
    }


def _shown(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)


def _why_not_comparable(first: _Run, other: _Run) -> Iterator[str]:
    ours, theirs = first.facts, other.facts
    if ours[_BATCH] != theirs[_BATCH]:
        devices = (ours["hardware: devices"], theirs["hardware: devices"])
        why = (
            f", as it has {devices[1]} devices against {devices[0]}"
            if len(set(devices)) > 1
            else ""
        )
        yield (
            f"Its global batch is {theirs[_BATCH] / ours[_BATCH]:.3g} times as large, "
            f"{theirs[_BATCH]} against {ours[_BATCH]}{why}. Change gradient_accumulation_steps."
        )
    if ours.get("data: train") != theirs.get("data: train"):
        yield "Its training data differs, in text, template or lengths."
    # Weights that were loaded in another dtype have another fingerprint.
    models = (run.record["model"] for run in (first, other))
    names = {(Path(model["name"] or "").name, model["type"]) for model in models}
    casts = [
        [run.record["arguments"].get(k) for k in ("bf16", "fp16", "fp16_opt_level")]
        for run in (first, other)
    ]
    is_recast = (
        casts[0] != casts[1] or ours["ran with: compute_dtype"] != theirs["ran with: compute_dtype"]
    )
    fingerprints = ours["model: weights"], theirs["model: weights"]
    is_known = not (is_recast or None in fingerprints or fingerprints == ("random", "random"))
    if fingerprints[0] != fingerprints[1] if is_known else len(names) > 1:
        yield "It starts from another model."
    elif fingerprints == ("random", "random"):
        sizes = [run.record["model"]["parameters"] for run in (first, other)]
        if sizes[0] != sizes[1]:
            yield f"Its model has {sizes[1]:,} parameters against {sizes[0]:,}."
    a, b = first.record["arguments"], other.record["arguments"]
    changed = (key for key in a if key in b and a[key] != b[key] and key not in _NAME_KEYS)
    if relevant := [key for key in changed if not _NEUTRAL_KEYS.fullmatch(key)]:
        yield f"These arguments change what is learned: {', '.join(relevant)}."
    for run in (first, other):
        if run.facts["status"] not in ("finished", "trained"):
            yield f"{run.label} is {run.facts['status']}, not finished."


def _windows(history: list[dict[str, Any]]) -> Iterator[_Window]:
    tokens = step = 0
    for log in (log for log in history if "loss" in log):
        end = log.get("tokens") or log["consumed_tokens"]
        yield _Window(
            tokens, end, log["step"] - step, math.nan if log["loss"] is None else log["loss"]
        )
        tokens, step = end, log["step"]


def _loss_gaps(first: _Run, other: _Run) -> dict[float, float]:
    """Maps the tokens trained on so far to the difference in loss at that point.

    The run that logs more often is averaged over the other's logging windows.
    """
    if not (first.windows and other.windows):
        return {}
    coarse, fine = sorted((first.windows, other.windows), key=lambda each: len(each) / each[-1].end)
    gaps, at = {}, 0
    for window in (window for window in coarse if window.end <= fine[-1].end):
        total = weight = 0.0
        while at < len(fine) and (part := fine[at]).start < window.end:
            overlap = min(part.end, window.end) - max(part.start, window.start)
            share = part.steps * overlap / (part.end - part.start)
            total, weight = total + share * part.loss, weight + share
            if part.end > window.end:
                break
            at += 1
        gap = abs(total / weight - window.loss)
        gaps[window.end] = math.inf if math.isnan(gap) else gap
    return gaps


def _describe_gaps(gaps: dict[float, float]) -> str:
    if not gaps:
        return "no logged losses overlap."
    worst, last = max(gaps, key=gaps.__getitem__), max(gaps)
    return (
        f"over {len(gaps)} logs, the gap is at most {gaps[worst]:.3g}, at {worst:,} tokens; "
        f"{sum(gaps.values()) / len(gaps):.3g} on average; and {gaps[last]:.3g} at the last."
    )
