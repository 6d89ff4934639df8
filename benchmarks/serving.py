"""Measures the throughput of `sculler serve`, `transformers serve` and llama.cpp's server.

Each client streams greedy replies to the prompts of FILE, which is in Dolly's format. Every round
has new prompts, so that no server can answer from its prefix cache. Run nothing else meanwhile.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import openai
from local_server import SCULLER, running
from peers import ALLOCATOR


class Reply(NamedTuple):
    text: str
    tokens: int
    first_token_seconds: float


def commands(options: argparse.Namespace, scratch: str) -> dict[str, list[str]]:
    model, clients = options.model, str(options.clients)
    common = ["--device", "cpu", "--dtype", "float32"]
    found = {
        "sculler": [*SCULLER, "serve", "--model_name_or_path", model, "--batch_size", clients],
        "transformers": [str(Path(sys.executable).with_name("transformers")), "serve", model],
    }
    found["sculler"] += common
    found["transformers"] += [*common, "--continuous-batching", *options.transformers_flags.split()]
    if options.llama_server:
        if not (file := options.gguf):
            export = ["--model_name_or_path", model, "--output_dir", scratch]
            export += ["--export_format", "gguf", "--quant_type", "float16"]
            subprocess.run([*SCULLER, "quant", *export], check=True, stdout=sys.stderr)
            (file,) = map(str, Path(scratch).glob("*.gguf"))
        found["llama.cpp"] = [options.llama_server, "--model", file, "--parallel", clients]
        found["llama.cpp"] += ["--ctx-size", str(2048 * options.clients), "--jinja"]
        found["llama.cpp"] += ["--threads", str(options.threads)]
    return {name: found[name] for name in found if name in (options.only or found)}


def ask(client: openai.OpenAI, model: str, prompt: str, most: int) -> Reply:
    start, text, tokens, first = time.perf_counter(), "", 0, 0.0
    for chunk in client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": prompt}],
        max_tokens=most,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    ):
        if chunk.choices and (piece := chunk.choices[0].delta.content):
            text, first = text + piece, first or time.perf_counter() - start
        tokens = chunk.usage.completion_tokens if chunk.usage else tokens
    return Reply(text, tokens, first)


def race(
    urls: dict[str, str], prompts: list[str], options: argparse.Namespace
) -> dict[str, tuple[list[Reply], list[float]]]:
    """Each server's replies, and its tokens per second in each round. The servers take turns."""
    model = Path(options.model).name if Path(options.model).is_dir() else options.model
    clients = {
        n: openai.OpenAI(base_url=url, api_key="-", max_retries=0) for n, url in urls.items()
    }
    for client in clients.values():
        ask(client, model, "Hello", 4)  # a warm-up
    results: dict[str, tuple[list[Reply], list[float]]] = {name: ([], []) for name in urls}
    with ThreadPoolExecutor(options.clients) as pool:
        for first in range(0, len(prompts), options.rows):
            for name, (replies, speeds) in results.items():
                asking = functools.partial(ask, clients[name], model, most=options.new_tokens)
                start = time.perf_counter()
                found = list(pool.map(asking, prompts[first : first + options.rows]))
                speeds.append(sum(reply.tokens for reply in found) / (time.perf_counter() - start))
                replies += found
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--rows", type=int, default=24, help="the prompts in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--only", nargs="+", choices=["sculler", "transformers", "llama.cpp"])
    parser.add_argument("--llama-server", help="the path of llama.cpp's llama-server")
    parser.add_argument("--gguf", help="its model; if unset, the model is exported in float16")
    # Left to itself, it sizes its KV cache by the machine's whole memory.
    cache = "--cb-block-size 32 --cb-num-blocks 512 --cb-max-batch-tokens 512"
    parser.add_argument("--transformers-flags", default=cache)
    options = parser.parse_args()
    rows = map(json.loads, options.file.read_bytes().splitlines())
    prompts = [f"{row['instruction']}\n\n{row['context']}".strip() for row in rows]
    prompts = [each for each in prompts if len(each) < 2000][: options.rows * options.rounds]
    environment = os.environ | ALLOCATOR | {"OMP_NUM_THREADS": str(options.threads)}

    print("| Server | Tokens | Tokens/s in each round | Median | First token, s | Same text |")
    ours: list[Reply] = []
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as servers:
        urls = {
            name: servers.enter_context(running(command, environment))
            for name, command in commands(options, scratch).items()
        }
        for name, (replies, speeds) in race(urls, prompts, options).items():
            ours = ours or replies
            same = sum(a.text.strip() == b.text.strip() for a, b in zip(ours, replies, strict=True))
            wait = statistics.median(reply.first_token_seconds for reply in replies)
            cells = [name, f"{sum(reply.tokens for reply in replies):,}"]
            cells += [", ".join(f"{s:.1f}" for s in speeds), f"{statistics.median(speeds):.1f}"]
            print(f"| {' | '.join(cells)} | {wait:.2f} | {same} of {len(replies)} |", flush=True)


if __name__ == "__main__":
    main()
