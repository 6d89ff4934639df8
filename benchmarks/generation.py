"""Times greedy replies to a file's first prompts, against `model.generate` at the same batch size.

`model.generate` gets the prompts sorted by length, which reduces its padding. Only tokens that are
part of a reply count. Run nothing else meanwhile.
"""

import argparse
import statistics
import time
from typing import Any

from llm.arguments import GenerateArgument, InferenceArgument
from llm.arguments.commands.generate import PromptArgument
from llm.console import reuse_freed_memory
from llm.inference import Predictor, load_pretrained
from llm.inference.prompt_file import PromptFile


def stock(model: Any, tokenizer: Any, prompts: list[list[int]], size: int, most: int) -> list[Any]:
    order, replies = sorted(range(len(prompts)), key=lambda n: len(prompts[n])), {}
    for start in range(0, len(prompts), size):
        numbers = order[start : start + size]
        rows = {"input_ids": [prompts[number] for number in numbers]}
        batch = tokenizer.pad(rows, padding_side="left", return_tensors="pt").to(model.device)
        output = model.generate(**batch, max_new_tokens=most, do_sample=False)
        new, end = output[:, batch["input_ids"].shape[1] :].tolist(), tokenizer.eos_token_id
        for number, row in zip(numbers, new, strict=True):
            replies[number] = row[: row.index(end) + 1] if end in row else row
    return [replies[number] for number in range(len(prompts))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not idle")
    options = parser.parse_args()
    reuse_freed_memory()
    clock = time.process_time if options.cpu_time else time.perf_counter
    loading = InferenceArgument(model_name_or_path=options.model, dtype=options.dtype)
    model, tokenizer = load_pretrained(loading)
    sampling = GenerateArgument(max_new_tokens=options.new_tokens)

    def new_predictor() -> Predictor:
        """Each round pays for its own start, and finds nothing cached."""
        return Predictor(model, tokenizer, sampling, batch_size=options.batch)

    file = PromptFile(PromptArgument(dataset_name_or_path=options.file, max_samples=options.rows))
    prompts = list(file.prompts(new_predictor().prompt_builder))
    rows = [prompt.tokens for prompt in prompts]
    stock(model, tokenizer, rows[:2], 2, 4)  # a warm-up for both
    runs = {
        "Sculler": lambda: [reply.tokens for reply in new_predictor().complete(prompts)],
        "`model.generate`": lambda: stock(
            model, tokenizer, rows, options.batch, options.new_tokens
        ),
    }
    times: dict[str, list[float]] = {name: [] for name in runs}
    replies = {}
    for _ in range(options.rounds):
        for name, run in runs.items():
            start = clock()
            replies[name] = run()
            times[name].append(clock() - start)

    same = sum(ours == theirs for ours, theirs in zip(*replies.values(), strict=True))
    print(f"{sum(map(len, rows)):,} prompt tokens; {same} of {len(rows)} replies are the same")
    print("| Run | Tokens | Seconds | Range | Tokens/s |\n|---|---|---|---|---|")
    speeds = []
    for name, seconds in times.items():
        count, median = sum(map(len, replies[name])), statistics.median(seconds)
        speeds.append(count / median)
        spread = f"{min(seconds):.1f} to {max(seconds):.1f}"
        print(f"| {name} | {count:,} | {median:.1f} | {spread} | {speeds[-1]:.1f} |")
    print(f"Sculler is {speeds[0] / speeds[1]:.2f} times as fast.")


if __name__ == "__main__":
    main()
