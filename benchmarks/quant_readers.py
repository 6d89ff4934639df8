"""Loads Sculler's exports in the programs that they are for, and prints the tables of readers.md.

It exits with 1 if a program fails on an export that was written for it. The first run installs the
programs, which takes about 8 GB. llama.cpp and Ollama come from conda-forge, through micromamba.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from readers import models
from readers.models import CHAT, load, save_model, sculler
from readers.programs import Programs
from readers.servers import LlamaCpp, Ollama
from readers.transformers_loader import TEXT
from transformers import logging

from llm.arguments import GenerateArgument
from llm.data.chat.paddle_template import from_paddle
from llm.data.chat.template_defaults import with_defaults
from llm.export.readers import TITLES
from llm.inference import Predictor

ROOT = Path(__file__).resolve().parents[1]
DOCS, FAILS = ROOT / "docs/readers.md", "FAILS"
_INT4, _INT8 = "--quant_type weight_only_int4", "--quant_type weight_only_int8"
FORMATS = {
    "GPTQ, 4 bits": f"{_INT4} --export_format gptq",
    "GPTQ, 8 bits": f"{_INT8} --export_format gptq",
    "AWQ": "--export_format awq",
    "`weight_only_int4`": _INT4,
    "The same, with zero points": f"{_INT4} --symmetric false",
    "`weight_only_int8`": _INT8,
    "4 and 8 bits, mixed": "--target_bits 6",
    "`a8w8`": "--quant_type a8w8",
    **{
        f"`{name}`": f"--quant_type {name}"
        for name in ("fp8", "fp8_block", "nvfp4", "nvfp4a16", "mxfp4", "mxfp4a16")
    },
}
KINDS = {"Dense (Llama)": "llama", "MoE (Qwen3)": "qwen3_moe", "Hybrid (LFM2)": "lfm2"}
# Families that need something of their own.
FAMILIES = [
    *((name, _INT4) for name in ("mixtral", "llama4_text", "nemotron_h", "gemma3", "gemma4_text")),
    ("gemma4_text", f"{_INT4} --readers vllm"),
    ("granitemoehybrid", _INT4),
    ("granitemoehybrid", f"{_INT4} --readers vllm"),
    ("gpt_oss", _INT4),
    ("gpt_oss", "--quant_type mxfp4"),
    *((name, _INT4) for name in ("falcon", "mamba2", "gpt2")),
]
GGUF_TYPES = ("float16", "Q8_0", "Q4_0", "IQ4_NL", "IQ4_XS", "Q4_K_M", "Q5_K_M")
_QUICK = "--do_ptq --max_perplexity_ratio 0"
_PADDLE = {"system": "Help.\n", "conversation": ["Q: {{user}}\nA:", " {{bot}}<|im_end|>"]}
_TUNED = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TICKETS = (
    "Order 696: I was charged twice for the keyboard.",
    "My kettle leaks! Order 12, urgent.",
)


def folders(programs: Programs, scratch: Path) -> Iterator[str]:
    """Each format that is a Hugging Face folder, in vLLM's loader and in transformers."""
    cases = [(family, flags) for flags in FORMATS.values() for family in KINDS.values()] + FAMILIES
    sources = {name: save_model(name, scratch / name) for name in {name for name, _ in cases}}
    exports, meant, suits_sglang = {}, {}, {}
    for number, case in enumerate(cases):
        source, out, flags = sources[case[0]], scratch / f"export{number}", f"{_QUICK} {case[1]}"
        tries = (sculler("quant", source, out, flags + more) for more in ("", " --readers vllm"))
        if not (record := next(filter(None, tries), None)):
            raise RuntimeError(f"{case} is refused")
        exports[case], meant[out] = out, record["quantization"]["readers"]
        dry = f"{flags} --readers sglang --dry_run"
        is_kind = case[0] in KINDS.values()
        suits_sglang[out] = is_kind and sculler("quant", source, out / "dry", dry) is not None
    results = {
        reader: run([out for out in meant if reader in meant[out]])
        for reader, run in {"vllm": programs.vllm, "transformers": programs.transformers}.items()
    }

    def cell(case: tuple[str, str]) -> str:
        out = exports[case]
        found = {reader: results[reader][out] for reader in results if out in results[reader]}
        if found.get("transformers") == "ok":
            found["transformers"] = _same_logits(out, sources[case[0]])
        words = [_verdict(TITLES[reader], result) for reader, result in found.items()]
        return ", ".join(words + ["SGLang (read)"] * suits_sglang[out])

    rows = [[name, *(cell((f, flags)) for f in KINDS.values())] for name, flags in FORMATS.items()]
    yield from _table(["Export", *KINDS], rows)
    rows = [[f"`{case[0]}`", f"`{case[1]}`", cell(case)] for case in FAMILIES]
    yield from _table(["`model_type`", "Flags", "Loaded by"], rows)


def gguf(programs: Programs, scratch: Path) -> Iterator[str]:
    """The prompt, its tokens and the next token's probabilities, in llama.cpp and in Ollama."""
    tokenizers = {
        "a SentencePiece vocabulary": models.sentencepiece_tokenizer(),
        "a PaddleNLP template": models.byte_level_tokenizer(from_paddle(_PADDLE)),
        "a tuned system prompt": models.byte_level_tokenizer(
            with_defaults(models.CHATML, {"default_system": 'Say """{{ hi }}""".'})
        ),
    }
    cases = [(f"Llama, `{kind}`", "llama", kind, None) for kind in GGUF_TYPES]
    cases += [(f"{name.title()}, `float16`", name, "float16", None) for name in ("qwen2", "qwen3")]
    cases += [(f"Llama, with {what}", "llama", "float16", t) for what, t in tokenizers.items()]
    rows, ollama = [], Ollama()
    with ollama.serving(programs.binaries("ollama")):
        for number, (name, family, kind, tokenizer) in enumerate(cases):
            source = save_model(family, scratch / f"source{number}", tokenizer)
            flags = f"{_QUICK} --export_format gguf --quant_type {kind}"
            out = scratch / f"gguf{number}"
            assert sculler("quant", source, out, flags), name
            # A float file must give what its source gives.
            ours = load(source if kind == "float16" else out)
            found = _try(_in_llama_cpp, programs, out, *ours), _try(_in_ollama, ollama, out, *ours)
            rows.append([name, *(_verdict("yes", result) for result in found)])
    yield from _table(["GGUF file", "llama.cpp", "Ollama"], rows)


def saved(programs: Programs, scratch: Path) -> Iterator[str]:
    """A fully tuned model's folder, in older readers, and Megatron's files in megatron-core."""
    flags = "--dataset_name_or_path sculler:samples/tickets --do_train --max_steps 1"
    tuned = {family: scratch / f"tuned-{family}" for family in ("llama", "qwen2")}
    for family, out in tuned.items():
        assert sculler("finetune", save_model(family, scratch / f"base-{family}"), out, flags)
    old, rows, ollama = programs.transformers_4(list(tuned.values())), [], Ollama()
    with ollama.serving(programs.binaries("ollama")):
        for family, out in tuned.items():
            found = [_same_logits(out, out) if old[out] == "ok" else old[out]]
            found.append(_try(_in_ollama, ollama, out, *load(out)))
            rows.append([family.title(), *(_verdict("yes", result) for result in found)])
    test = "tests/weight_formats/test_convert.py::test_megatron_gives_the_same_logits"
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", test], cwd=ROOT, capture_output=True, text=True
    )
    has_passed = not run.returncode and "skipped" not in run.stdout
    megatron = _verdict("yes", "ok" if has_passed else run.stdout[-200:])
    header = ["A saved model", "transformers 4.57", "Ollama", "megatron-core, after `convert`"]
    yield from _table(header, [[*row, megatron] for row in rows])


def reply(programs: Programs, scratch: Path) -> Iterator[str]:
    """A tuned SmolLM2's greedy replies, from its adapter and from its F16 file."""
    adapter, out = scratch / "adapter", scratch / "tuned-gguf"
    flags = "--dataset_name_or_path sculler:samples/tickets --do_train --lora --max_steps 12"
    flags += " --per_device_train_batch_size 2 --gradient_accumulation_steps 1 --learning_rate 2e-3"
    assert sculler("finetune", _TUNED, adapter, f"{flags} --default_system 'Route the ticket.'")
    flags = f"--lora_path {adapter} --export_format gguf --quant_type float16 {_QUICK}"
    assert sculler("quant", _TUNED, out, flags)
    chats, answers = [[{"role": "user", "content": text}] for text in _TICKETS], {}
    for name, path in {"Sculler, the adapter": adapter, "Sculler, the file": out}.items():
        predictor = Predictor(*load(path), GenerateArgument(temperature=0, max_new_tokens=48))
        replies = predictor.generate(chats)
        answers[name] = [(r.text, r.prompt_tokens, r.finish_reason == "end") for r in replies]
    with (server := LlamaCpp()).serving(programs.binaries("llama.cpp"), out / "model-F16.gguf"):
        answers["llama.cpp"] = [server.answer(chat, 48) for chat in chats]
    with (ollama := Ollama()).serving(programs.binaries("ollama")):
        ollama.create(out)
        answers["Ollama"] = [ollama.answer(chat, 48) for chat in chats]
    rows, first = [], next(iter(answers.values()))
    for name, found in answers.items():
        texts = [f"`{text}`".replace("|", r"\|") for text, *_ in found]
        is_same = found == first and all(has_stopped for *_, has_stopped in found)
        rows.append([name, *texts, _verdict("yes", "ok" if is_same else str(found))])
    yield from _table(["Run by", "First reply", "Second reply", "The same, and it stops"], rows)


def _in_llama_cpp(programs: Programs, out: Path, model: Any, tokenizer: Any) -> None:
    with (server := LlamaCpp()).serving(programs.binaries("llama.cpp"), next(out.glob("*.gguf"))):
        for chat in (CHAT[1:2], CHAT):
            prompt, tokens, logprobs = _expected(model, tokenizer, chat)
            assert server.prompt(chat) == prompt, f"its prompt is {server.prompt(chat)!r}"
            assert server.tokens(prompt) == tokens, "its tokens differ"
            gap = max(
                abs(logprobs[token] - theirs) for token, theirs in server.logprobs(tokens).items()
            )
            assert gap < 0.1, f"a log-probability differs by {gap:.3f}"


def _in_ollama(ollama: Ollama, out: Path, model: Any, tokenizer: Any) -> None:
    ollama.create(out)
    # A PaddleNLP template has no place for a system message of the user's.
    for chat in (CHAT[1:], CHAT) if "im_start" in tokenizer.chat_template else (CHAT[1:],):
        prompt, _, logprobs = _expected(model, tokenizer, chat)
        assert ollama.prompt(chat) == prompt, f"its prompt is {ollama.prompt(chat)!r}"
        theirs = torch.tensor(ollama.top_logprobs(chat))
        gap = (logprobs.topk(len(theirs)).values - theirs).abs().max()
        assert gap < 0.1, f"a log-probability differs by {gap:.3f}"


def _expected(model: Any, tokenizer: Any, chat: Any) -> tuple[str, list[int], torch.Tensor]:
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    tokens = tokenizer.encode(prompt)
    return prompt, tokens, model(torch.tensor([tokens])).logits[0, -1].float().log_softmax(-1)


def _same_logits(out: Path, source: Path) -> str:
    """Compares the logits that a reader saved with Sculler's."""
    (model, tokenizer), theirs = load(out), torch.load(out / "logits.pt")
    tokens = torch.tensor([tokenizer.encode(TEXT)])
    ours, most = model(tokens).logits, 1e-4 if out == source else 0.02
    # transformers does not round the inputs of MoE experts, so it is nearer to the float model.
    if any(
        hasattr(layer, "input_step") for name, layer in model.named_modules() if ".experts." in name
    ):
        most = (load(source)[0](tokens).logits - ours).norm() / ours.norm()
    gap = (theirs - ours).norm() / ours.norm()
    return "ok" if gap < most else f"its logits differ by {gap:.1e}"


def _try(check: Callable[..., None], *arguments: Any) -> str:
    try:
        check(*arguments)
    except (AssertionError, RuntimeError) as error:
        return str(error)
    return "ok"


def _verdict(word: str, result: str) -> str:
    return word if result == "ok" else f"{FAILS} ({word}: {result})"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    yield f"| {' | '.join(header)} |\n{'|---' * len(header)}|"
    yield from (f"| {' | '.join(row)} |" for row in rows)
    yield ""


PARTS = {part.__name__: part for part in (folders, gguf, saved, reply)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--peers", type=Path, default=ROOT / "benchmarks/.peers")
    parser.add_argument("--write", action="store_true", help="put the tables that pass in the docs")
    args = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    has_failed = False
    for name in args.parts:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["XDG_CACHE_HOME"] = scratch  # for the GGUF files that Sculler opens
            print(
                text := "\n".join(PARTS[name](Programs(args.peers.absolute()), Path(scratch))),
                flush=True,
            )
        has_failed |= FAILS in text
        if args.write and FAILS not in text:
            before, _, after = re.split(
                rf"(?s)(?<=<!-- make readers: {name} -->\n)(.*?)(?=<!-- end)",
                DOCS.read_text("utf-8"),
                maxsplit=1,
            )
            DOCS.write_text(f"{before}{text}\n{after}", "utf-8")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
