"""Reads a `run.json` as a row of a report."""

import json
from pathlib import Path, PurePath
from typing import Any

from llm.arguments.metrics import CUSTOM_TASK, METRIC_SCORES, score_names
from llm.arguments.paths import looks_local
from llm.arguments.preference import LOSS_FIELDS
from llm.arguments.tasks import TASK_SCORES
from llm.reporting.entries import EXPORT, GALORE_SETTINGS, TUNING, Entry, settings_text, work_text
from llm.reporting.task_details import task_details
from llm.stored import digest

Record = dict[str, Any]


def entry_of(record: Record, folder: Path) -> Entry:
    """An evaluation's row describes the model that it scored. It may later join that run's row."""
    model, args = record["model"], record["arguments"]
    scheme = record.get("quantization") or (
        record["command"] == "eval" and model.get("quantization")
    )
    entry = Entry(str(record["name"]), str(record["group"] or ""), EXPORT if scheme else TUNING)
    name = model.get("name") or ""
    entry.set_texts(model=PurePath(name).name if looks_local(name) else name or model.get("type"))
    entry.set_texts(status=None if record["status"] == "finished" else record["status"])
    data_keys = ("dataset", "dataset_name_or_path", "input_dir", "train_data_path")
    data = next(filter(None, map(args.get, data_keys)), None)
    if scheme:
        methods = [{"ptq": "rounding"}.get(each, each) for each in scheme.get("methods", ())]
        entry.set_texts(method=" + ".join(methods) or scheme["format"], format=scheme["format"])
        entry.set_texts(data=data if scheme.get("calibration", {}).get("examples") else None)
        entry.set_measure("bits", scheme["bits"])
    elif record["command"] != "eval":
        entry.set_texts(data=data)
    if record["trained"]:
        _add_training(entry, record)
    results = record.get("results") or {}
    if record.get("quantization"):
        entry.set_measure("kl", results.get("check_kl", results.get("eval_kl")))
    entry.set_measure("size", (size := results.get("size_bytes")) and size / 1e6)
    entry.set_measure("eval_loss", results.get("eval_loss"), _data_protocol(record, "dev"))
    key = "eval_accuracy" if args.get("stage") == "rm" else "eval_rewards/accuracies"
    if (share := results.get(key)) is not None:
        entry.set_measure("pairs", 100 * share, _data_name(record, "dev"))
    _add_scores(entry, record)
    entry.details += task_details(record, folder)
    return entry


def _add_scores(entry: Entry, record: Record) -> None:
    tasks = record.get("tasks") or {}
    splits = record.get("task_scores") or {}
    if summary := splits.get("dev") or splits.get("test") or tasks.get(CUSTOM_TASK):
        tag = digest(json.dumps(summary["protocol"], sort_keys=True))[:6]
        protocol = f"{summary['counts']['rows']:,} of your rows (protocol {tag})"
        for name in summary["scores"].keys() & score_names(METRIC_SCORES):
            entry.set_measure(name, 100 * summary["scores"][name], protocol)
    for task in (task for task in tasks if task != CUSTOM_TASK):
        part = tasks[task]
        score = part["scores"][TASK_SCORES[task][0]]
        error = part["scores"].get("acc_stderr")
        detail = "" if error is None else f"± {100 * error:.1f}"
        scale = 1 if task == "ppl" or score is None else 100
        entry.set_measure(task, score and score * scale, _task_protocol(part), detail)
    usage = record.get("execution") or {}
    if speed := (record.get("results") or {}).get("inference_tokens_per_second"):
        tokens = usage["prompt_tokens"] + usage["generated_tokens"]
        work = f"prompt and generated tokens of {', '.join(tasks)}, on {_hardware(record)}"
        entry.set_measure("inference", speed, work, work_text(tokens, "tokens", usage["seconds"]))


def _add_training(entry: Entry, record: Record) -> None:
    model, args, results = record["model"], record["arguments"], record["results"]
    execution, hardware = record["execution"], _hardware(record)
    attention = execution["attention"]
    entry.set_texts(
        mix=args.get("train_dataset_mix_ratio"),
        tuner="longlora" if args.get("longlora") else model["method"],
        settings=settings_text(_settings(model, args)),
        flash=True if attention == "varlen" else False if attention == "eager" else "SDPA",
        recompute=bool(execution["recompute"]),
    )
    entry.set_measure("trained", model["trainable_parameters"] / 1e6)
    entry.set_measure("share", model["trainable_percent"])
    entry.set_measure("rate", args["learning_rate"])
    entry.set_measure(
        "epochs", None if record["command"] == "pretrain" else record["progress"]["epoch"]
    )
    entry.set_measure("memory", results.get("peak_memory_gib"), hardware)
    if speed := results.get("train_samples_per_second"):
        work = work_text(results["train_samples"], "samples", results["train_samples"] / speed)
        entry.set_measure("samples", speed, hardware, work)
        entry.set_measure("tokens", results["train_tokens_per_second"], hardware)
    entry.set_measure("train_loss", results.get("train_loss"), _data_protocol(record, "train"))
    entry.set_loss_curve(record["history"])


def _settings(model: Record, args: Record) -> dict[str, Any]:
    adapter, settings = model["adapter"] or {}, dict[str, Any]()
    if "rank" in adapter:
        lora_plus = args.get("lora_plus_scale", 1)
        settings = {
            "rank": adapter["rank"],
            "alpha": adapter["alpha"],
            "targets": args.get("lora_target") or ("all" if args.get("lora") else None),
            "rsLoRA": adapter["rslora"],
            "DoRA": adapter["dora"],
            "PiSSA": args.get("pissa"),
            "OLoRA": args.get("olora"),
            "LoRA-GA": args.get("lora_ga"),
            "LoRA+": None if lora_plus == 1 else lora_plus,
        }
    settings["LISA layers"] = args.get("lisa_activated_layers") or None
    settings["BAdam"] = args.get("use_badam")
    if args.get("use_galore"):
        settings |= {label: args[key] for label, key in GALORE_SETTINGS.items()}
    return settings | {
        "stage": None if args.get("stage") == "sft" else args.get("stage"),
        "tokens": adapter.get("prefix_tokens"),
        "new blocks": args.get("llamapro_num_new_blocks") or None,
        "layers": args.get("freeze_trainable_layers"),
        "NEFTune": args.get("neftune") and args["neftune_noise_alpha"],
        "base in": model["settings"]["weight_quantize_algo"],
    }


def _hardware(record: Record) -> str:
    hardware = record["hardware"]
    threads = f", {hardware['torch_threads']} thread(s)" if hardware["device"] == "cpu" else ""
    return f"{hardware['devices']} x {hardware['device_name']}{threads}"


def _data_protocol(record: Record, split: str) -> str:
    """Losses can be compared only if they have the same data and the same objective."""
    args, name = record["arguments"], _data_name(record, split)
    if (stage := args.get("stage", "sft")) == "sft":
        return name
    settings = {key: args.get(key) for key in LOSS_FIELDS.get(stage, ())}
    return f"{name}, stage {stage} (settings {digest(json.dumps(settings))[:6]})"


def _data_name(record: Record, split: str) -> str:
    data = (record.get("data") or {}).get(split) or {}
    return f"{split} data {data.get('fingerprint', 'unknown')}"


def _task_protocol(part: Record) -> str:
    """A short description, with a hash of the whole protocol to tell similar ones apart."""
    protocol, counts = part["protocol"], part["counts"]
    tag = digest(json.dumps(protocol, sort_keys=True), 6)
    if "windows" in counts:
        return f"{counts['windows']:,} windows of {protocol['window']:,} tokens (protocol {tag})"
    chat = ", in a chat template" if protocol["chat_template"] else ""
    asked = f"{counts['questions']:,} questions, {protocol['num_fewshot']}-shot{chat}"
    return f"{asked} (protocol {tag})"
