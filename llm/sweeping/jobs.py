"""Turns a sweep into jobs: one command each, with its folder and the job that it waits for."""

import dataclasses
import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llm.arguments import DataArgument
from llm.arguments.commands.finetune import FinetuneConfig
from llm.arguments.commands.quantize import BATCHING_FIELDS
from llm.arguments.commands.sweep import Keys, SweepArgument, as_word
from llm.arguments.commands.table import COMMANDS
from llm.arguments.paths import MODEL_PATH_FIELDS, resolve_path
from llm.arguments.quant import QUANT_SWITCHES
from llm.errors import Faults, InputError

_ACCESS = ("trust_remote_code", "hub_token", "from_aistudio", "aistudio_token")
# How a model is loaded. A tuned one has these in its folder.
_LOADING = (
    *("tokenizer_name_or_path", "dequantize", "allow_other_base"),
    *("weight_quantize_algo", "weight_blocksize", "weight_double_quant"),
)
_NOT_FOR_MERGING = ("tokenizer_name_or_path", "dequantize")
_DATA = [field.name for field in dataclasses.fields(DataArgument)]
_NOT_FOR_CALIBRATING = (*BATCHING_FIELDS, "eval_with_do_generation", "save_generation_output")
# These keys do not affect a job's result.
_INCIDENTAL = ("device", "disable_tqdm", "run_group", "output_dir")


@dataclass(eq=False)
class Job:
    command: str
    # Its row in the report, and the variant that it belongs to.
    name: str
    variant: str
    folder: Path
    keys: Keys
    # The job that makes its model, and the keys that point there.
    source: "Job | None" = None
    inputs: Keys = dataclasses.field(default_factory=dict)
    config: str | None = None
    # Whether it runs only for the best variant.
    is_for_best: bool = False
    # Whether it replaces what an earlier try of its own left.
    starts_anew: bool = False
    # Its arguments, as if its input were the base model.
    parsed: Any = ()

    def words(self, more: Keys) -> list[str]:
        flags = [f"--{key}={as_word(value)}" for key, value in (self.keys | more).items()]
        return [self.config, *flags] if self.config else flags

    @property
    def log(self) -> Path:
        return self.folder.with_suffix(".log")

    @property
    def processes(self) -> int:
        return max(getattr(group, "processes", 1) for group in self.parsed)

    def settings(self) -> Keys:
        """The non-default arguments that affect the job's result. Secrets are masked."""
        found = {
            k: v
            for group in self.parsed
            for k, v in group.to_dict().items()
            if group.is_non_default(k)
        }
        found |= {} if self.source else self.inputs
        return {k: v for k, v in found.items() if k not in _INCIDENTAL}


class SweepPlan:
    """All jobs of a sweep. Building it parses each job's keys, and reports all faults together."""

    def __init__(self, args: SweepArgument) -> None:
        self.args, self.root = args, resolve_path(args.output_dir or "").absolute()
        self.group = args.run_group or self.root.name
        self.jobs: list[Job] = []
        self.remarks: list[str] = []
        self._faults: dict[str, list[str]] = {}
        for name, keys in args.runs():
            self._add_variant(name, keys)
        folders = Counter(str(job.folder).casefold() for job in self.jobs)
        for job in (job for job in self.jobs if folders[str(job.folder).casefold()] > 1):
            self._faults[f"Two runs would share {job.folder.parent}. Rename one."] = [job.name]
        self.raise_faults()

    @contextmanager
    def collecting_faults(self, job: Job) -> Iterator[None]:
        """Collects a job's faults, and hides the warnings that its own log will repeat."""
        logging.disable(logging.WARNING)
        try:
            yield
        except InputError as error:
            for fault in error.faults:
                self._faults.setdefault(fault, []).append(f"{job.name} ({job.command})")
        finally:
            logging.disable(logging.NOTSET)

    def raise_faults(self) -> None:
        Faults(
            f"{names[0]}{f' and {len(names) - 1} more' if names[1:] else ''}: {fault}"
            for fault, names in self._faults.items()
        ).raise_any()

    def _add_variant(self, name: str, keys: Keys) -> None:
        args, folder = self.args, self.root / _folder_name(name)
        tuning = Job("finetune", name, name, folder / "finetune", keys, config=args.base_config)
        tunes = "finetune" in args.chain
        if not self._add(tuning, {}, is_run=tunes):
            return
        run: FinetuneConfig = tuning.parsed
        model, is_trained = run.model, tunes and run.training.do_train
        shared = {key: getattr(model, key) for key in _ACCESS if model.is_non_default(key)}
        base = {"model_name_or_path": model.model_name_or_path}
        has_adapter = bool(model.has_adapter if is_trained else model.adapter_field)
        field = "prefix_path" if model.prefix_tuning else "lora_path"
        if is_trained:
            inputs = {field if has_adapter else "model_name_or_path": str(tuning.folder)}
        else:
            inputs = {field: getattr(model, field)} if has_adapter else {}
        loading = {key: getattr(model, key) for key in _LOADING if model.is_non_default(key)}

        def after(source: Job | None, command: str, name: str, where: Path, keys: Keys) -> Job:
            made = {"model_name_or_path": str(source.folder)} if source else {}
            given = inputs if source in (None, tuning) else made
            if given is inputs and not is_trained:
                taken = (k for k in loading if command != "merge" or k not in _NOT_FOR_MERGING)
                keys = {key: loading[key] for key in taken} | keys
            keys = base | shared | keys
            job = Job(command, name, tuning.name, where / command, keys, source, given)
            job.is_for_best = bool(args.quant_best) and where != folder
            self._add(job, {"lora_path": "owner/adapter"} if command == "merge" else {})
            return job

        latest = tuning if tunes else None
        if "eval" in args.chain:
            after(latest, "eval", name, folder, args.eval or {})
        if model.prefix_tuning and args.chain & {"merge", "quant"}:
            self.remarks.append(f"{name} is a prefix, which is neither merged nor quantized.")
            return
        if "merge" in args.chain and has_adapter:
            latest = after(latest, "merge", name, folder, args.merge or {})
        elif "merge" in args.chain:
            self.remarks.append(f"{name} has no adapter, so there is nothing to merge.")
        if "quant" not in args.chain:
            return
        for label, own in args.exports():
            title, where = f"{name} {label}", folder / f"export-{_folder_name(label)}"
            export = after(latest, "quant", title, where, _calibration(run, own) | own)
            if "eval" in args.chain:
                after(export, "eval", title, where, args.eval or {})

    def _add(self, job: Job, stand_ins: Keys, is_run: bool = True) -> bool:
        given = job.keys
        job.keys = given | {"output_dir": str(job.folder), "disable_tqdm": True}
        if job.config:  # a base config's own would start anew, or not at all
            job.keys |= {"overwrite_output_dir": False, "dry_run": False}
        if job.command != "merge":
            job.keys |= {"run_name": job.name, "run_group": self.group}
            if self.args.devices:
                job.keys["device"] = self.args.devices[0].partition(":")[0]
        with self.collecting_faults(job):
            if job.command == "finetune" and (switches := job.keys.keys() & set(QUANT_SWITCHES)):
                raise InputError(f"{min(switches)} belongs in quant or quant_variants. Move it.")
            if not is_run:  # only its model and any data are of use
                if unused := given.keys() - {
                    *_DATA,
                    *_ACCESS,
                    *MODEL_PATH_FIELDS,
                    "allow_other_base",
                }:
                    raise InputError(f"{min(unused)} is for finetune, which is not in stages.")
                stand_ins |= {"do_ptq": True, "quant_type": "weight_only_int8", "do_train": False}
            parsed = COMMANDS[job.command].parse(job.words(stand_ins))
            job.parsed = parsed if isinstance(parsed, tuple) else (parsed,)
            if self.args.devices and job.processes > len(self.args.devices):
                raise InputError(f"It needs {job.processes} devices. List more in devices.")
            if is_run:
                self.jobs.append(job)
        return bool(job.parsed)


def _calibration(run: FinetuneConfig, own: Keys) -> Keys:
    """The run's data keys, unless the export names its own data, or the rows are preferences."""
    has_own_data = own.keys() & {"dataset_name_or_path", "dataset"}
    if has_own_data or run.training.stage_spec.rows != "conversations":
        return {}
    given = [name for name in _DATA if run.data.was_given(name) and run.data.is_non_default(name)]
    return {name: getattr(run.data, name) for name in given if name not in _NOT_FOR_CALIBRATING}


def _folder_name(name: str) -> str:
    return re.sub(r"[^\w.+=-]+", "_", name).strip("._")[:120] or "_"
