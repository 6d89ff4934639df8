"""Writes what a release stores, and the names that its docs show, for `test_release.py`.

Run it in a checkout of the release: `PYTHONPATH=. python tests/release/write.py FOLDER`.
What an earlier release wrote is never written again. The rows below are model-written.
"""

import contextlib
import dataclasses
import json
import os
import platform
import re
import shutil
import signal
import string
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from llm.arguments.reference import COMMANDS
from llm.evaluation.journal import Journal
from llm.training.progress import Progress
from tokenizers import Tokenizer, decoders, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from llm import cli
from llm.arguments import InferenceArgument, translation
from llm.arguments.paths import PACKAGE
from llm.inference import load_pretrained

# Takes the place of the working directory, which adapters and records name in full.
HERE = "@HERE@"
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
ANIMALS = {"cat": "purrs", "dog": "barks", "owl": "hoots", "cow": "moos", "hen": "clucks"}
ANIMALS |= {"bee": "hums", "pig": "grunts", "fox": "yelps", "ram": "bleats", "elk": "bugles"}

COMMON = "--device cpu --disable_tqdm"
STEPS = f"{COMMON} --do_train --max_steps 4 --learning_rate 0.01 --logging_steps 1"
BATCH = "--per_device_train_batch_size 2"
TUNE = f"finetune --model_name_or_path base --dataset_name_or_path rows {STEPS}"
LORA = f"{TUNE} {BATCH} --lora --lora_rank 2"
EVAL = f"eval --model_name_or_path adapter --task choice --data_path quiz.jsonl {COMMON}"
PRETRAIN = (
    "pretrain --model_name_or_path base --input_dir corpus/animals_text_document "
    f"--split 100,0,0 --max_seq_length 16 {STEPS} {BATCH}"
)
# Each folder, with the command that writes it.
FINISHED = {
    "adapter": f"{LORA} --do_eval --save_strategy no",
    "adapter_changed_base": f"{LORA} --save_strategy no --weight_quantize_algo weight_only_int8 "
    "--rope_scaling linear --model_max_length 256",
    "merged": "merge --lora_path adapter --disable_tqdm",
    "export": f"quant --model_name_or_path base --dataset_name_or_path rows {COMMON} --do_ptq "
    "--do_eval --shift --shift_all_linears --smooth --smooth_all_linears",
    "evaluation": EVAL,
    "sweep": "sweep sweep.json",
}
# These get SIGTERM in their second step.
STOPPED = {
    "stopped_lora": f"{LORA} --lora_dropout 0.1",
    "stopped_full": f"{TUNE} {BATCH}",
    "stopped_lazy": f"{LORA} --lazy",
    "stopped_pretrain": PRETRAIN,
}
SWEEP = {
    "base": {
        "model_name_or_path": "base",
        "dataset_name_or_path": "rows",
        "do_train": True,
        "max_steps": 2,
        "save_strategy": "no",
        "device": "cpu",
    },
    "variants": {"small": {"lora": True, "lora_rank": 2}},
    "eval": {"task": "choice", "data_path": "quiz.jsonl", "device": "cpu"},
}


def write_lines(name, rows):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_inputs():
    symbols = ["<unk>", "<s>", "</s>", *string.ascii_lowercase, *"AB \n.:?"]
    backend = Tokenizer(models.BPE({s: n for n, s in enumerate(symbols)}, [], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **special)
    tokenizer.save_pretrained("base")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 128}
    config = LlamaConfig(
        vocab_size=len(symbols), tie_word_embeddings=True, initializer_range=0.2, **sizes
    )
    LlamaForCausalLM(config).save_pretrained("base")

    rows = [{"src": f"the {name}?", "tgt": f"it {sound}."} for name, sound in ANIMALS.items()]
    write_lines("rows/train.jsonl", rows[:8])
    write_lines("rows/dev.jsonl", rows[8:])
    write_lines("text.jsonl", ({"text": f"the {a} {sound}."} for a, sound in ANIMALS.items()))
    asked = [(name, [sound, "sings"]) for name, sound in ANIMALS.items()][:4]
    write_lines("quiz.jsonl", ({"question": q, "choices": c, "answer": "A"} for q, c in asked))
    Path("sweep.json").write_text(json.dumps(SWEEP, indent=2) + "\n")


def run(command, folder, status=0):
    assert cli.main([*command.split(), "--output_dir", folder]) == status, command


def losses(folder):
    history = json.loads(Path(folder, "run.json").read_text())["history"]
    return [log["loss"] for log in history if "loss" in log]


@torch.no_grad()
def logits(folder):
    model, _ = load_pretrained(InferenceArgument(model_name_or_path=folder, device="cpu"))
    return [round(x, 6) for x in model(torch.arange(3, 30)[None]).logits[0, -1, :8].tolist()]


def stop_in_second_step(self, args, state, control, **_):
    if state.global_step == 2:
        os.kill(os.getpid(), signal.SIGTERM)


def stop_after_two_answers(self, key, answer, add=Journal.add):
    add(self, key, answer)
    if self.path.read_text().count("\n") == 2:
        raise KeyboardInterrupt


def write_results():
    """Returns each folder's command, with what this release computes from it."""
    words = "preprocess --input text.jsonl --tokenizer_name_or_path base --append_eod"
    assert cli.main([*words.split(), "--output_prefix", "corpus/animals"]) == 0
    expected = {name: {"command": command} for name, command in (FINISHED | STOPPED).items()}
    for name, command in FINISHED.items():
        run(command, name)
        if name not in ("evaluation", "sweep"):
            expected[name]["logits"] = logits(name)
    for name, command in STOPPED.items():
        with mock.patch.object(Progress, "on_step_end", stop_in_second_step):
            run(command, name, 143)
        run(command, "unbroken")
        expected[name] |= {"losses": losses("unbroken"), "final_logits": logits("unbroken")}
        expected[name]["logits"] = logits(f"{name}/checkpoint-2")
        shutil.rmtree("unbroken")

    # Two ranks store the optimizer in another way. One process resumes it, as `stopped_full`.
    ranks = "--per_device_train_batch_size 1 --nproc_per_node 2 --sharding stage3 --save_steps 2"
    run(f"{TUNE} {ranks}", "ranks")
    Path("ranks/checkpoint-2").rename("sharded_checkpoint")
    shutil.rmtree("ranks")

    with mock.patch.object(Journal, "add", stop_after_two_answers):
        run(EVAL, "stopped_evaluation", 130)
    shutil.rmtree("corpus/index-cache")
    return expected


def documented_names():
    docs = "".join(file.read_text() for file in (PACKAGE.parent / "docs").glob("*.md"))
    shown = " ".join(re.findall(r"`([^`\n]+)`", docs))
    words = {word.replace("-", "_") for word in re.findall(r"[a-z][\w-]+", shown)}
    classes, commands = {}, {}
    for verb, its_classes in COMMANDS.items():
        fields = {field.name: field for cls in its_classes for field in dataclasses.fields(cls)}
        foreign = (w for w in words if w in translation.KEYS or translation.rule_for(w, fields))
        commands[verb] = {
            "classes": " ".join(cls.__name__ for cls in its_classes),
            "other_tools_keys": " ".join(sorted(set(foreign) - set(fields))),
        }
        for cls in its_classes:
            own = dataclasses.fields(cls)
            classes[cls.__name__] = {f.name: " ".join(f.metadata["choices"]) for f in own}
    patterns = ("run_*.py", "config/*/*.json", "samples/*/*.json", "templates/*.jinja")
    files = sorted(str(f.relative_to(PACKAGE)) for each in patterns for f in PACKAGE.glob(each))
    return {"commands": commands, "keys_and_choices": classes, "files": files}


def remove_local_paths(folder):
    for file in filter(Path.is_file, folder.rglob("*")):
        if file.suffix == ".log":
            file.unlink()
            continue
        content = file.read_bytes()
        if file.suffix in (".json", ".jsonl", ".md", ".html", ".csv", ".txt"):
            content = content.replace(bytes(folder), HERE.encode())
            content = content.replace(os.fsencode(sys.executable), b"python")
            content = content.replace(platform.platform().encode(), platform.system().encode())
            file.write_bytes(content)
        assert bytes(folder) not in content, file


def main(destination):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"XDG_CACHE_HOME": f"{scratch}/cache", "OMP_NUM_THREADS": "1"}
        (folder := Path(scratch, "stored").resolve()).mkdir()
        with contextlib.chdir(folder):
            write_inputs()
            expected = write_results()
        remove_local_paths(folder)
        shutil.copytree(folder, destination / "stored")
    for name, content in {"expected": expected, "names": documented_names()}.items():
        (destination / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
