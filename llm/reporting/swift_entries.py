"""Reads the record of an ms-swift experiment as a row of a report."""

import re
from typing import Any

from llm.reporting.entries import EXPORT, GALORE_SETTINGS, TUNING, Entry, settings_text, work_text

_UNITS = {"g": 1.0, "m": 2**-10, "k": 2**-20}
_ADAPTERS = ("lora", "adalora", "longlora")
_LORA_SETTINGS = {
    "rank": "lora_rank",
    "alpha": "lora_alpha",
    "targets": "lora_target_modules",
    "rsLoRA": "use_rslora",
    "DoRA": "use_dora",
    "LoRA+": "lora_lr_ratio",
}


def is_swift_record(content: Any) -> bool:
    return isinstance(content, dict) and {"name", "cmd", "args"} <= content.keys()


def entry_of(content: dict[str, Any]) -> Entry:
    args, record, command = content["args"], content.get("record") or {}, content["cmd"]
    kind = EXPORT if command == "export" else TUNING
    entry = Entry(str(content["name"]), str(content.get("group") or ""), kind)
    entry.set_texts(model=args.get("model_type"), data=args.get("dataset") or None)
    if command == "export":
        entry.set_texts(method=args.get("quant_method"))
        entry.set_measure("bits", args.get("quant_bits"))
    elif command == "sft":
        _add_training(entry, args, record)
    scores = record.get("eval_result") or {}
    for each in scores.get("report") or ():
        limit = f", limit {args['eval_limit']}" if args.get("eval_limit") else ""
        score = None if each.get("score") is None else 100 * float(each["score"])
        entry.set_measure(re.sub(r"\W", "", each["name"].lower()), score, f"ms-swift{limit}")
    if (info := scores.get("generation_info")) and info.get("time"):
        work = work_text(info["tokens"], "tokens", info["time"])
        entry.set_measure("inference", info["tokens"] / info["time"], "ms-swift", work)
    return entry


def _add_training(entry: Entry, args: dict[str, Any], record: dict[str, Any]) -> None:
    tuner = args.get("tuner_type") or args.get("sft_type")
    names = (
        _LORA_SETTINGS if tuner in _ADAPTERS else GALORE_SETTINGS if args.get("use_galore") else {}
    )
    names = names | ({"new blocks": "llamapro_num_new_blocks"} if tuner == "llamapro" else {})
    settings = {label: args.get(key) for label, key in names.items()}
    entry.set_texts(
        mix=args.get("train_dataset_mix_ratio"),
        tuner=tuner,
        settings=settings_text(settings | {"NEFTune": args.get("neftune_noise_alpha") or None}),
        flash=args.get("use_flash_attn"),
        recompute=args.get("gradient_checkpointing"),
    )
    entry.set_measure("rate", args.get("learning_rate"))
    entry.set_measure("epochs", args.get("num_train_epochs"))
    if found := re.search(r"([\d.]+)M Trainable \[([\d.]+)%", record.get("model_info") or ""):
        entry.set_measure("trained", found[1])
        entry.set_measure("share", found[2])
    amounts = (
        re.match(r"([\d.]+)\s*([gmk])", str(m).lower())
        for m in (record.get("memory") or {}).values()
    )
    peak = max((float(found[1]) * _UNITS[found[2]] for found in amounts if found), default=None)
    entry.set_measure("memory", peak, "ms-swift")
    times, history = record.get("train_time") or {}, record.get("log_history") or []
    work = work_text(times.get("n_train_samples"), "samples", times.get("train_runtime"))
    entry.set_measure("samples", times.get("train_samples_per_second"), "ms-swift", work)
    data = f"ms-swift, on {entry.texts.get('data', 'unknown data')}"
    entry.set_measure("train_loss", history[-1].get("train_loss") if history else None, data)
    entry.set_measure("eval_loss", record.get("best_metric"), data)
    entry.set_loss_curve(history)
