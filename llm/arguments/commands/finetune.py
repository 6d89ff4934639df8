"""The arguments of `finetune` and `quant`, with the rules that span their classes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llm.arguments import (
    DataArgument,
    GenerateArgument,
    ModelArgument,
    QuantArgument,
    TrainingArguments,
)
from llm.arguments.commands.quantize import NO_SWITCH, needs_data, quantizing_faults
from llm.arguments.data import LAZY_NEEDS_STEPS
from llm.arguments.generate import DETAIL_FIELDS
from llm.arguments.methods import conflicts
from llm.arguments.parallel_dims import GENERATION_NEEDS_WHOLE_MODEL
from llm.arguments.parsing.parser import build, read, required
from llm.arguments.paths import data_fault, missing_folders
from llm.arguments.quant import QUANT_SWITCHES, implies_ptq
from llm.arguments.training import TEXT_METRICS
from llm.errors import Faults

FINETUNE_CLASSES = (ModelArgument, DataArgument, TrainingArguments, QuantArgument, GenerateArgument)


class FinetuneConfig(NamedTuple):
    model: ModelArgument
    data: DataArgument
    training: TrainingArguments
    quant: QuantArgument
    sampling: GenerateArgument


def parse_finetune(argv: Sequence[str], must_quantize: bool = False) -> FinetuneConfig:
    """Parses a command line. Raises one InputError with every fault that needs no torch."""
    faults = Faults()
    given = read(FINETUNE_CLASSES, argv, faults, command="quant" if must_quantize else None)
    if given.values.get("do_qat"):
        given.values["do_train"] = True
        if given.values.get("stage") == "distill":  # the float model teaches its quantized copy
            own = given.values.get("lora_path") or given.values.get("model_name_or_path")
            given.values.setdefault("teacher_model_name_or_path", own)
    if must_quantize and implies_ptq(given.values):
        given.values["do_ptq"] = True
    model, data, training, quant, sampling = build(FINETUNE_CLASSES, given, faults)
    quantizes = any(given.values.get(name) or name in given.rejected for name in QUANT_SWITCHES)
    rejected = set(given.rejected)
    if (quantizes or must_quantize) and not (quant and quantizes and needs_data(quant, training)):
        rejected.add("dataset")  # it is not required
    if must_quantize and not (quantizes or given.rejected):
        faults.append(NO_SWITCH)
    elif quantizes and model and data and training and quant and quant.quantizes:
        faults += map(given.as_typed, quantizing_faults(model, data, training, quant))
    faults += map(given.as_typed, _run_faults(model, data, training, rejected, quantizes))
    if training:
        faults += map(given.as_typed, training.stage_faults(model, data, sampling))
    faults.raise_any()
    model.fill_model_max_length(data.max_length)
    generates = data.eval_with_do_generation or bool(training.metrics)
    details = filter(sampling.is_non_default, DETAIL_FIELDS)
    training.add_unused(dict.fromkeys(details, "only `sculler generate` writes that"))
    training.add_unused(given.ignored | dict(training.unused_sampling(sampling, generates)))
    if not quantizes:
        training.add_unused(dict(quant.unused()))
    return FinetuneConfig(model, data, training, quant, sampling)


def parse_quant(argv: Sequence[str]) -> FinetuneConfig:
    return parse_finetune(argv, must_quantize=True)


def _run_faults(
    model: ModelArgument | None,
    data: DataArgument | None,
    training: TrainingArguments | None,
    rejected: set[str],
    quantizes: bool,
) -> Iterator[str]:
    needed = {"model_name_or_path": model, "dataset_name_or_path": data, "output_dir": training}
    if quantizes and model and model.lora_path:  # the adapter names it
        del needed["model_name_or_path"]
    if "dataset" in rejected or (data and (data.dataset or data.eval_dataset)):
        del needed["dataset_name_or_path"]
    for name, arguments in needed.items():
        yield from required(rejected, arguments, name)
    if model:
        yield from missing_folders(model)
    if training:
        if training.stage == "distill":
            yield from required(rejected, training, "teacher_model_name_or_path")
        is_qat = training.stage == "distill" and training.do_train and training.lmbda < 1
        if quantizes and training.stage != "sft" and not is_qat:
            yield f"Run stage {training.stage} without quantizing, and then quantize its result."
    if model and training:
        yield from conflicts(model, training)
        saves = quantizes or training.do_train
        if not saves or training.benchmark or training.autotuner_benchmark:
            for key in model.uploads:
                yield f"{key}: this run saves no model to upload. Remove the key."
    if data and (path := data.dataset_name_or_path) and (fault := data_fault(path)):
        yield f"dataset_name_or_path = {path!r}: {fault}"
    if data and training and (data.pad_to_max_length or training.autotuner_benchmark):
        yield from training.micro_batch_faults("max_length", data.max_length)
    if data and data.lazy and training and training.do_train and training.max_steps < 0:
        yield LAZY_NEEDS_STEPS
    needs_replies = training and training.best_metric in TEXT_METRICS
    if data and training and needs_replies and not data.eval_with_do_generation:
        yield (
            f"metric_for_best_model = {training.best_metric!r} needs eval_with_do_generation. "
            "Set it, or choose loss."
        )
    if training and not (rejected or training.splits or quantizes):
        yield "There is nothing to do. Set do_train, do_eval or do_predict."
    if training and training.resume_from_checkpoint and not training.do_train:
        yield (
            "resume_from_checkpoint needs do_train. To score a checkpoint, pass it as lora_path "
            "or model_name_or_path."
        )
    if data and training and training.parallel_dims.splits_model and data.eval_with_do_generation:
        yield training.parallel_dims.refusal(
            "eval_with_do_generation", GENERATION_NEEDS_WHOLE_MODEL
        )
