"""The rules of a run that quantizes. It has the arguments of fine-tuning, and uses fewer."""

import dataclasses
from collections.abc import Iterator

from llm.arguments import DataArgument, ModelArgument, QuantArgument, TrainingArguments
from llm.arguments.hub import UPLOAD_FIELDS, HubArgument
from llm.arguments.inference import TEMPLATE_FIELDS
from llm.arguments.quant import QUANT_SWITCHES

QAT_FOLDER = "training"
NO_SWITCH = f"There is nothing to do. Set {', '.join(QUANT_SWITCHES[:-1])} or {QUANT_SWITCHES[-1]}."
SOURCE_FIELDS = (
    *("model_name_or_path", "lora_path", "allow_other_base", "trust_remote_code"),
    *("model_revision", "hub_token", "from_aistudio", "aistudio_token"),
    *("weight_quantize_algo", "weight_blocksize", "weight_double_quant"),
)
_MODEL = {
    *(field.name for field in dataclasses.fields(HubArgument)),
    *(*SOURCE_FIELDS, "tokenizer_name_or_path", "lora"),
}
_RUN = {
    *("output_dir", "overwrite_output_dir", "save_dtype", "run_name", "run_group", "dry_run"),
    *("do_eval", "do_predict", "eval_tasks", "device", "bf16", "fp16", "disable_tqdm"),
    *("seed", "data_seed", "per_device_train_batch_size"),
    *("per_device_eval_batch_size", "fast_path"),
}
BATCHING_FIELDS = (
    "lazy",
    "zero_padding",
    "group_continued_rows",
    "pad_to_max_length",
    "pad_to_multiple_of",
)
# QAT rounds each merged weight in every step, which rules these out.
_NOT_UNDER_QAT = (
    *("use_dora", "adalora", "lora_dropout", "weight_quantize_algo", "llamapro_num_new_blocks"),
    *("peft_method", "fuse_attention_qkv", "fuse_attention_ffn"),
)


def needs_data(quant: QuantArgument, training: TrainingArguments | None) -> bool:
    return bool(quant.needs_calibration_data or quant.do_qat or (training and training.splits))


def without_tuning_fields(model: ModelArgument) -> ModelArgument:
    """A copy without the fields of fine-tuning, such as new tokens, which loading would apply."""
    return model.without(*(name for name in _names(model) if name not in _MODEL))


def qat_arguments(
    model: ModelArgument, training: TrainingArguments
) -> tuple[ModelArgument, TrainingArguments]:
    """`do_qat` trains in a subfolder. Only the export is uploaded, and has `save_dtype`."""
    training = training.without("save_dtype")
    training.output_dir = f"{training.output_dir}/{QAT_FOLDER}"
    training.save_dtype = "auto" if model.has_adapter else "float32"
    uploading = (name for switch, more in UPLOAD_FIELDS.items() for name in (switch, *more))
    return model.without(*uploading, "upload_system_prompt"), training


def quantizing_faults(
    model: ModelArgument, data: DataArgument, training: TrainingArguments, quant: QuantArgument
) -> Iterator[str]:
    switch = next(name for name in QUANT_SWITCHES if getattr(quant, name))
    if model.prefix_tuning:
        yield f"{switch} cannot take a prefix, which does not merge. Quantize its base model."
    if training.metrics:
        yield f"{switch} takes no metrics. To score the export on your rows, use `sculler eval`."
    if quant.do_qat:
        for name in filter(model.is_non_default, _NOT_UNDER_QAT):
            yield f"do_qat cannot be combined with {name}: it rounds whole weights. Remove one."
        if training.benchmark or training.autotuner_benchmark:
            yield "A benchmark saves nothing for do_qat to export. Remove one."
        if training.parallel_dims.splits_model:
            yield training.parallel_dims.refusal("do_qat", "it rounds whole matrices")
        return
    if training.do_train:
        yield f"do_train cannot be combined with {switch}. Train first, or set do_qat alone."
    elif model.lora and not model.lora_path:
        yield f"{switch} trains no adapter. Name a saved one in lora_path, or remove lora."
    if model.weight_quantize_algo and not model.lora_path:
        yield f"weight_quantize_algo would round the weights before {switch} does. Remove it."
    if training.processes > 1:
        yield f"{switch} is one process, which needs room for one layer. Launch only one."


def unused_in_quantizing(
    model: ModelArgument, data: DataArgument, training: TrainingArguments, quant: QuantArgument
) -> Iterator[tuple[str, str]]:
    """Under `do_qat`, the trainer names the rest."""
    yield from quant.unused()
    if quant.export_format == "gguf" and training.is_non_default("save_dtype"):
        yield "save_dtype", "GGUF has its own types"
    if quant.do_qat:
        return
    reasons = dict.fromkeys(_names(model, training), "nothing is trained")
    reasons = {name: reason for name, reason in reasons.items() if name not in _MODEL | _RUN}
    reasons |= dict.fromkeys(BATCHING_FIELDS, "examples are calibrated one by one")
    if not (data.eval_with_do_generation or training.eval_tasks):
        reasons |= dict.fromkeys(
            ("per_device_eval_batch_size", "fast_path"), "rows are scored singly"
        )
    if not quant.steps:
        calibrating = ("per_device_train_batch_size", "seed", "data_seed")
        reasons |= dict.fromkeys(calibrating, "plain rounding needs no calibration")
    if not (quant.steps or quant.max_perplexity_ratio or training.splits):
        reading = (name for name in _names(data) if name not in TEMPLATE_FIELDS)  # those are saved
        reasons |= dict.fromkeys((*reading, "bf16", "fp16"), "plain rounding reads no data")
    elif not (data.dataset_name_or_path or data.dataset or data.eval_dataset):
        reading = (name for name in _names(data) if name not in TEMPLATE_FIELDS)
        reasons |= dict.fromkeys(reading, "no data is given")
    for group in (model, data, training):
        names = (
            name for name in _names(group) if group.was_given(name) and group.is_non_default(name)
        )
        yield from ((name, reasons[name]) for name in names if name in reasons)
    yield from ((name, why) for name, why in model.unused() if name in _MODEL)
    yield from ((name, why) for name, why in training.unused() if name not in reasons)


def _names(*groups: object) -> list[str]:
    return [field.name for group in groups for field in dataclasses.fields(group)]  # type: ignore[arg-type]
