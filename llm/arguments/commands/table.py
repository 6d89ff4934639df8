"""The list of commands. `sculler NAME` runs `llm/run_NAME.py`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llm.arguments.commands import (
    convert,
    evaluate,
    finetune,
    generate,
    merge,
    preprocess,
    pretrain,
    report,
    serve,
    sweep,
    tokenize,
    translate,
)
from llm.arguments.parsing.parser import Classes


class Command(NamedTuple):
    """One row gives a command its line in `sculler --help`, its own `--help`, and its reference."""

    summary: str
    classes: Classes
    # Turns the words after the command's name into its arguments, or raises an InputError.
    parse: Callable[[Sequence[str]], Any]
    # Its shipped configs have names that start with the command's name, or with one of these.
    config_names: tuple[str, ...] = ()


COMMANDS: dict[str, Command] = {
    "finetune": Command(
        "Fine-tune a model, in full or with an adapter",
        finetune.FINETUNE_CLASSES,
        finetune.parse_finetune,
    ),
    "quant": Command(
        "Quantize a model, to GPTQ, AWQ, compressed-tensors or GGUF",
        finetune.FINETUNE_CLASSES,
        finetune.parse_quant,
        config_names=("gptq", "awq", "w8a8", "ptq", "qat", "gguf"),
    ),
    "merge": Command(
        "Merge a LoRA adapter into its base model", (merge.MergeArgument,), merge.parse_merge
    ),
    "generate": Command(
        "Answer a prompt or a file of prompts, or chat",
        generate.GENERATE_CLASSES,
        generate.parse_generate,
    ),
    "serve": Command(
        "Serve a model through OpenAI's API, with a page to chat with it",
        serve.SERVE_CLASSES,
        serve.parse_serve,
    ),
    "eval": Command(
        "Score a model on MMLU, C-Eval, GSM8K, ARC, perplexity or your own questions",
        evaluate.EVAL_CLASSES,
        evaluate.parse_eval,
    ),
    "tokenize": Command(
        "Save fine-tuning data as token ids and labels",
        tokenize.TOKENIZE_CLASSES,
        tokenize.parse_tokenize,
    ),
    "preprocess": Command(
        "Tokenize a corpus into Megatron's indexed files",
        preprocess.PREPROCESS_CLASSES,
        preprocess.parse_preprocess,
    ),
    "pretrain": Command(
        "Pre-train a model, from scratch or from its weights",
        pretrain.PRETRAIN_CLASSES,
        pretrain.parse_pretrain,
    ),
    "convert": Command(
        "Convert a model between the formats of Hugging Face, Megatron and Qwen-1",
        convert.CONVERT_CLASSES,
        convert.parse_convert,
    ),
    "sweep": Command(
        "Run many variants through fine-tuning, merging, quantizing and scoring",
        (sweep.SweepArgument,),
        sweep.parse_sweep,
    ),
    "report": Command(
        "Show runs side by side in tables and charts, or compare a few in detail",
        (report.ReportArgument,),
        report.parse_report,
    ),
    "translate": Command(
        "Print another tool's config or flags as a Sculler config, with what differs",
        (),
        lambda words: translate.translate_config(
            words, {name: row.classes for name, row in COMMANDS.items() if row.classes}
        ),
    ),
}
