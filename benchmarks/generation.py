"""Times greedy replies to a file's first prompts, against `model.generate` at the same batch size.

Only tokens that are part of a reply count. Run nothing else meanwhile.
"""

import argparse
import time
from typing import Any

from llm.arguments import GenerateArgument, InferenceArgument
from llm.arguments.commands.generate import PromptArgument
from llm.console import reuse_freed_memory
from llm.inference import Predictor, load_pretrained
from llm.inference.prompt_file import PromptFile


def stock(model: Any, tokenizer: Any, prompts: list[list[int]], size: int, most: int) -> list[Any]:
    replies = []
    for start in range(0, len(prompts), size):
        rows = {"input_ids": prompts[start : start + size]}
        batch = tokenizer.pad(rows, padding_side="left", return_tensors="pt").to(model.device)
        output = model.generate(**batch, max_new_tokens=most, do_sample=False)
        for row in output[:, batch["input_ids"].shape[1] :].tolist():
            end = tokenizer.eos_token_id
            replies.append(row[: row.index(end) + 1] if end in row else row)
    return replies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=128)
    options = parser.parse_args()
    reuse_freed_memory()
    model, tokenizer = load_pretrained(InferenceArgument(model_name_or_path=options.model))
    sampling = GenerateArgument(max_new_tokens=options.new_tokens)
    predictor = Predictor(model, tokenizer, sampling, batch_size=options.batch)
    file = PromptFile(PromptArgument(dataset_name_or_path=options.file, max_samples=options.rows))
    prompts = file.prompts(predictor.prompt_builder)
    rows = [prompt.tokens for prompt in prompts]
    stock(model, tokenizer, rows[:2], 2, 4)  # a warm-up for all

    def in_order(order: list[int]) -> list[Any]:
        found = stock(model, tokenizer, [rows[n] for n in order], options.batch, options.new_tokens)
        return [reply for _, reply in sorted(zip(order, found, strict=True))]

    numbers = list(range(len(rows)))
    runs = {
        "Sculler": lambda: [reply.tokens for reply in predictor.complete(prompts)],
        "`model.generate`": lambda: in_order(numbers),
        "sorted by length": lambda: in_order(sorted(numbers, key=lambda n: len(rows[n]))),
    }
    print(f"{sum(map(len, rows)):,} prompt tokens\n| Run | Tokens | Seconds | Tokens/s | Same |")
    ours: list[Any] = []
    for name, run in runs.items():
        start = time.perf_counter()
        replies = run()
        seconds, ours, count = time.perf_counter() - start, ours or replies, sum(map(len, replies))
        same = sum(a == b for a, b in zip(ours, replies, strict=True))
        print(
            f"| {name} | {count:,} | {seconds:.1f} | {count / seconds:.1f} | {same} |", flush=True
        )


if __name__ == "__main__":
    main()
