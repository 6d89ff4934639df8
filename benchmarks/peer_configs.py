"""Counts how many of other tools' example configs pass a dry run here.

    python benchmarks/peer_configs.py --llamafactory LLaMA-Factory/examples \\
        --swift ms-swift/examples --megatron Megatron-LM/examples \\
        --paddlenlp PaddleNLP/llm/config --paddleformers PaddleFormers/examples/config

Each option is a folder of a clone, and may be left out. Only an example's model and data are
replaced. Its shell scripts are read, never run. `merge`, `tokenize` and `generate` have no dry
run, so they really run, on a small random model. Everything runs in this one process.
"""

import argparse
import contextlib
import functools
import io
import json
import math
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

ROOT = Path(__file__).resolve().parents[1]
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
MULTIMODAL = re.compile(
    r"vl|omni|audio|ocr|multimodal|llava|minicpm-[vo]|image|video|freeze_vit|tts|[-_]vit|mllm", re.I
)
OTHER_STAGES = re.compile(r"ppo|grpo|gkd|reinforce|vapo|(?<![a-z])emb_")
CLASSIFIERS = "/bert/"
MODEL_KEYS = ("model", "model_name_or_path", "tokenizer_name_or_path", "tokenizer_model")
ADAPTER_KEYS = ("adapters", "adapter_name_or_path")
DATA_KEYS = (
    *("dataset", "dataset_name_or_path", "train_dataset", "train_dataset_path"),
    *("train_datasets", "export_quantization_dataset", "cached_dataset"),
)
DEV_KEYS = (
    *("eval_dataset", "val_dataset", "eval_dataset_path", "dev_dataset_path"),
    *("eval_datasets", "cached_val_dataset"),
)
# These only say where the example's own data or tokenizer is.
DROPPED_KEYS = ("dataset_dir", "vocab_file", "merge_file", "mock_data", "tokenizer_type")

Keys = dict[str, Any]
Examples = Iterator[tuple[str, Keys]]


def config_files(folder: Path) -> Examples:
    for path in sorted([*folder.rglob("*.yaml"), *folder.rglob("*.json")]):
        text = path.read_text("utf-8")
        keys = json.loads(text) if path.suffix == ".json" else yaml.safe_load(text)
        names = {*MODEL_KEYS, "actor_model_name_or_path"}
        if isinstance(keys, dict) and names & keys.keys():  # not accelerate's or DeepSpeed's
            yield str(path.relative_to(folder)), keys


def swift_commands(folder: Path, verb: str = "sft") -> Examples:
    for path in sorted(folder.rglob("*.sh")):
        script = _expanded(path)
        for number, line in enumerate(re.findall(rf"swift {verb}\b(.*)", script), 1):
            if keys := _flags(shlex.split(re.sub(r"\s(\d?>|\||&).*", "", line), comments=True)):
                yield f"{path.relative_to(folder)}, {verb} {number}", keys


def megatron_scripts(folder: Path) -> Examples:
    for path in sorted(
        p for name in ("gpt3", "llama", "mixtral") for p in folder.glob(f"{name}/*.sh")
    ):
        arrays = re.findall(r"(\w*ARGS\w*)\+?=\((.*?)\)", _expanded(path), re.S)
        text = "\n".join(body for name, body in arrays if name != "DISTRIBUTED_ARGS")
        words = [part for word in shlex.split(text, comments=True) for part in _split_flag(word)]
        yield str(path.relative_to(folder)), _flags(words)


def _split_flag(word: str) -> list[str]:
    return shlex.split(word) if word.startswith("--") else [word]


def _expanded(script: Path) -> str:
    """The script's text, with its lines joined, and its variables and `expr` filled in."""
    text = re.sub(r"(?m)^\s*#.*\n", "", script.read_text("utf-8")).replace("\\\n", " ")
    text = re.sub(r'"?\$\{\w+\[@\]\}"?', "", text)
    text = re.sub(r'\$\{\w+:-"?([^}"]*)"?\}', r"\1", text)
    known = dict(re.findall(r'(?m)^(\w+)="?([\w./-]+)"?(?:\s|$)', text))
    text = re.sub(r"\$\{?(\w+)\}?", lambda found: known.get(found[1], found[1].lower()), text)

    def quotient(found: re.Match[str]) -> str:
        first, *divisors = map(int, found[1].split("/"))
        return str(first // math.prod(divisors))

    return re.sub(r"\$\(expr ([\d /]+)\)", quotient, text)


def _flags(words: list[str]) -> Keys:
    groups: dict[str, list[str]] = {}
    values: list[str] = []
    for word in words:
        if word.startswith("--"):
            values = groups[word[2:].replace("-", "_")] = []
        else:
            values.append(word)
    return {key: each if each[1:] else next(iter(each), True) for key, each in groups.items()}


def prepare(folder: Path) -> None:
    """Writes a small model, an adapter, each kind of rows, and an indexed corpus."""
    import peft
    import transformers

    from llm import cli
    from llm.modeling.hub.hub_kernels import refusing_downloads

    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 8}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=8, vocab_size=len(tokenizer), max_position_embeddings=8192
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    model = transformers.LlamaForCausalLM.from_pretrained(folder / "model")
    with refusing_downloads():  # PEFT imports bitsandbytes, which would ask the hub for a kernel
        adapted = peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM"))
    adapted.save_pretrained(folder / "adapter")

    rows: dict[str, Callable[[int], Keys]] = {
        "sft": lambda n: {"prompt": f"What follows {n}?", "response": f"It is {n + 1}."},
        "pt": lambda n: {"text": f"The number {n} is followed by {n + 1}."},
        "dpo": lambda n: {"prompt": f"What follows {n}?", "chosen": f"{n + 1}", "rejected": "No."},
        "kto": lambda n: {"prompt": f"Is {n} odd?", "completion": "Yes.", "label": n % 2 == 1},
    }
    for stage, row in rows.items():
        (folder / stage).mkdir()
        for name, numbers in {"train": range(60), "dev": range(60, 70)}.items():
            lines = (json.dumps(row(number)) + "\n" for number in numbers)
            (folder / stage / f"{name}.json").write_text("".join(lines))
    (folder / "corpus.txt").write_text("".join(f"Line {number}.\n\n" for number in range(100_000)))
    flags = [f"--input={folder}/corpus.txt", f"--output_prefix={folder}/corpus", "--workers=1"]
    cli.main(["preprocess", *flags, f"--tokenizer_name_or_path={folder}/model", "--disable_tqdm"])


def with_stand_ins(name: str, keys: Keys, folder: Path) -> Keys:
    """The example's keys, with our model and data in place of its own."""
    words = f"{Path(name).name} {keys.get('stage', '')}".lower()
    stage = next((s for s in ("dpo", "simpo", "orpo", "kto", "rm") if _has_word(words, s)), None)
    kind = {None: "sft", "kto": "kto"}.get(stage, "dpo")
    data = folder / ("pt" if str(keys.get("stage")).lower() == "pt" else kind)
    paths = dict.fromkeys(MODEL_KEYS, folder / "model")
    paths |= dict.fromkeys(ADAPTER_KEYS, Path("adapter"))
    paths |= dict.fromkeys(DATA_KEYS, data / "train.json") | {"dataset_name_or_path": data}
    paths |= {} if "eval_use_evalscope" in keys else dict.fromkeys(DEV_KEYS, data / "dev.json")
    paths |= dict.fromkeys(("input_dir", "data_path"), folder / "corpus_text_document")
    if "vocab_file" in keys:
        keys = keys | {"tokenizer_model": None}
    if stage and "stage" not in keys:  # the tool has a script or a command for each stage
        keys = keys | {"stage": "dpo" if stage in ("simpo", "orpo") else stage}
    if "fine_tuning" in keys and "stage" not in keys:  # an export, from the adapter in output_dir
        paths["output_dir"] = Path("adapter")

    def replaced(given: Keys) -> Keys:
        nested = {k: replaced(v) if k == "peft_config" and v else v for k, v in given.items()}
        kept = {key: value for key, value in nested.items() if key not in DROPPED_KEYS}
        return {key: str(paths[key]) if key in paths else value for key, value in kept.items()}

    return replaced(keys)


def _has_word(text: str, word: str) -> bool:
    return word in re.split(r"[\W_]+", text)


def is_counted(name: str, keys: Keys) -> bool:
    """Whether it is text-only, and for a stage that Sculler has."""
    described = f"{name} {[keys.get(key) for key in (*MODEL_KEYS, 'stage')]} {[*keys]}"
    is_language_model = (
        keys.get("task_type", "causal_lm") == "causal_lm" and CLASSIFIERS not in name
    )
    is_other_stage = OTHER_STAGES.search(Path(name).name) or not is_language_model
    return not (MULTIMODAL.search(described.replace("vllm", "")) or is_other_stage)


def why_refused(keys: Keys, examples: Path, stand_ins: Path) -> str | None:
    """Runs one example in an empty folder, and returns its error."""
    from llm import cli
    from llm.arguments.commands.translate import command_for

    command = command_for(keys)
    flags = {"merge": [], "tokenize": [], "generate": ["--prompt=Hi", "--max_new_tokens=1"]}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        Path("examples").symlink_to(examples)  # for the files that an example names
        shutil.copytree(stand_ins / "adapter", "adapter")  # a merge writes next to it, or into it
        Path("config.json").write_text(json.dumps(keys))
        printed = io.StringIO()
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            status = cli.main([command, "config.json", *flags.get(command, ["--dry_run"])])
    return " ".join(printed.getvalue().rpartition("error: ")[2].split()) if status else None


READERS: list[tuple[str, str, Callable[[Path], Examples]]] = [
    ("llamafactory", "LLaMA-Factory", config_files),
    ("swift", "ms-swift, `swift sft`", functools.partial(swift_commands, verb="sft")),
    ("swift", "ms-swift, `swift export`", functools.partial(swift_commands, verb="export")),
    ("megatron", "Megatron-LM", megatron_scripts),
    ("paddlenlp", "PaddleNLP", config_files),
    ("paddleformers", "PaddleFormers", config_files),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for option in dict.fromkeys(option for option, *_ in READERS):
        parser.add_argument(f"--{option}", type=lambda path: Path(path).resolve())
    parser.add_argument("--only", default="", help="a regular expression for the examples' names")
    options = parser.parse_args()
    sys.path.insert(0, str(ROOT))
    table = ["| Tool | Examples | Text-only, for our stages | Pass |", "|---|--:|--:|--:|"]
    with tempfile.TemporaryDirectory() as scratch:
        # The dry runs share their tokens.
        os.environ["XDG_CACHE_HOME"] = f"{scratch}/cache"
        prepare(Path(scratch))
        for option, tool, reader in READERS:
            if not (folder := getattr(options, option)):
                continue
            examples = [pair for pair in reader(folder) if re.search(options.only, pair[0])]
            counted = [pair for pair in examples if is_counted(*pair)]
            refused = defaultdict(list)
            for name, keys in counted:
                print(name, file=sys.stderr, flush=True)
                ours = with_stand_ins(name, keys, Path(scratch))
                if reason := why_refused(ours, folder, Path(scratch)):
                    refused[reason].append(name)
            for reason, names in refused.items():
                print(f"{tool}: {reason}", *(f"    {name}" for name in names), sep="\n", flush=True)
            passed = len(counted) - sum(map(len, refused.values()))
            share = f"{passed} ({passed / max(len(counted), 1):.0%})"
            table.append(f"| {tool} | {len(examples)} | {len(counted)} | {share} |")
    print("", *table, sep="\n")


if __name__ == "__main__":
    main()
