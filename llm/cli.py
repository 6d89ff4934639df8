"""`sculler VERB ...` calls `run_VERB.main`."""

import importlib
import sys
from collections.abc import Sequence

from llm import __version__
from llm.arguments.parsing.credentials import token_flags_from_env
from llm.display import sanitized

VERBS = {
    "preprocess": "Tokenize a corpus into Megatron's indexed files",
    "pretrain": "Pre-train a model, from scratch or further",
    "convert": "Convert a model between the layouts of Hugging Face, Megatron and Qwen-1",
    "finetune": "Fine-tune a model, in full or with an adapter",
    "merge": "Merge a LoRA adapter into its base model",
    "quant": "Quantize a model, to GPTQ, AWQ, compressed-tensors or GGUF",
    "generate": "Answer a prompt or a file of prompts, or chat",
    "eval": "Score a model on MMLU, C-Eval, GSM8K, ARC, perplexity or your own questions",
    "sweep": "Run many variants through fine-tuning, merging, quantizing and scoring",
    "report": "Lay runs side by side in tables and charts, or compare a few",
}


def main(argv: Sequence[str] | None = None) -> int:
    verb, *rest = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if verb in VERBS:
        return importlib.import_module(f"llm.run_{verb}").main([*rest, *token_flags_from_env()])
    if verb == "--version":
        print(f"sculler {__version__}")
    elif verb in ("-h", "--help"):
        print("usage: sculler COMMAND [CONFIG] [--key value ...]\n\ncommands:")
        for name, summary in VERBS.items():
            print(f"  {name:<12}{summary}")
        print("\n`sculler COMMAND --help` lists a command's arguments.")
    else:
        name = sanitized(verb.partition("=")[0])  # what follows may be a token
        print(f"error: no command {name!r:.40}. Choose from: {', '.join(VERBS)}.", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
