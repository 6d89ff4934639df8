"""Writes what a run was, and how it went: `run.json`, `all_results.json` and the state."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from peft import PeftModel

from llm.display import print_sanitized
from llm.modeling.devices import describe_hardware
from llm.modeling.loading.builder import origin_of
from llm.modeling.multimodal import stock_class_name
from llm.modeling.precision import dtype_name
from llm.modeling.structure import unwrap_peft
from llm.reporting import record
from llm.reporting.model_card import write_card
from llm.reporting.plots import plot_loss
from llm.training.checkpointing.state import STATE_FILE
from llm.training.records.task_records import task_files, task_record, task_tables
from llm.training.records.tuning_method import describe_model

if TYPE_CHECKING:
    from llm.training.trainer import SFTTrainer

RESULTS_FILE = "all_results.json"


def write_records(trainer: "SFTTrainer", status: str) -> None:
    """Writes `run.json`. A finished run's other records are published together with it."""
    report = trainer.generation_evaluator.report
    content = _record(trainer, status) | {"tasks": report and report.tasks} | task_record(trainer)
    if status != "finished":
        write_json(trainer, record.NAME, content)
    elif trainer.ranks.rank == 0:
        files = {record.NAME: content, RESULTS_FILE: trainer.results}
        files[STATE_FILE] = dataclasses.asdict(trainer.state)
        with trainer.output.finishing() as staged:
            for name, values in files.items():
                (staged / name).write_text(record.to_json(values), "utf-8")
            if content["trained"] and trainer.output.inventory.holds_model:
                write_model_card(trainer, staged, trainer.output.path)
            for name, text in task_files(trainer).items():
                (staged / name).write_text(text, "utf-8")
            if trainer.settings.plot_loss:
                plot_loss(trainer.state.log_history, staged)
            if report:
                report.write(staged)
        if tables := task_tables(trainer):
            print_sanitized(f"\n{tables}\n")


def write_model_card(trainer: "SFTTrainer", staged: Path, destination: Path) -> None:
    model, origin = trainer.full_model, origin_of(trainer.full_model)
    config = getattr(model, "active_peft_config", None)
    # PEFT knows nothing of a change to the base's config, or of rows that were added to it.
    adds_rows = getattr(config, "trainable_token_indices", None) or (
        origin.args and origin.args.resize_vocab
    )
    changed = origin.changes.config.keys() - {"num_labels", "pad_token_id"}  # the card passes these
    needs_sculler = config and (changed or adds_rows or origin.scheme)
    model_class = None if needs_sculler else stock_class_name(unwrap_peft(model))
    write_card(_record(trainer, "finished"), model_class, staged, destination)


def write_json(trainer: "SFTTrainer", name: str, content: Any) -> None:
    write_text(trainer, name, record.to_json(content))


def write_text(trainer: "SFTTrainer", name: str, text: str) -> None:
    if trainer.ranks.rank == 0 and not trainer.settings.autotuner_benchmark:
        trainer.output.write_record(name, text)


def _record(trainer: "SFTTrainer", status: str) -> dict[str, Any]:
    is_adapter = isinstance(trainer.model, PeftModel)
    state, precision = trainer.state, trainer.runner.precision
    name, group = trainer.args.run_name, trainer.settings.run_group
    return record.record_header(trainer.command, name, group, status, trainer.started) | {
        "trained": bool(trainer.identity),
        "resumed_from": trainer.resumed_from,
        "arguments": trainer.args.resolved,
        "given": trainer.output.given,
        "hardware": describe_hardware(trainer.args.device) | {"devices": trainer.ranks.size},
        "model": describe_model(trainer.full_model, trainer.settings)
        | {"fingerprint": trainer.identity.get("model (its weights)")},
        "data": {split: examples.summary() for split, examples in trainer.splits.items()},
        "execution": {
            "compute_dtype": dtype_name(precision.compute),
            "trainable_dtype": dtype_name(precision.trainable),
            "save_dtype": None if is_adapter else dtype_name(trainer.save_dtype),
            "optimizer": trainer.optimizer and type(trainer.optimizer).__name__,
            "global_batch_size": trainer.get_total_train_batch_size(trainer.args),
            "micro_batch_tokens": trainer.token_budget,
            "layout": trainer.ranks.parallel_dims.to_dict(),
            **trainer.runner.describe(),
        },
        "checks": [dataclasses.asdict(check) for check in trainer.runner.checks],
        "fallbacks": trainer.fallbacks,
        "progress": {
            "step": state.global_step,
            "max_steps": state.max_steps,
            "epoch": state.epoch,
            "best_step": state.best_global_step,
            "best_metric": state.best_metric,
        },
        "results": trainer.results,
        "history": state.log_history,
    }
