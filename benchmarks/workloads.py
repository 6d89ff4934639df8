"""The data of the fine-tuning benchmark, as each tool is given it."""

import importlib.util
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

TURNS = 10


@dataclass(frozen=True)
class Feed:
    """One tool's file of `messages`, and how a step takes its rows."""

    data: Path
    batch: int
    rows_per_step: int = 16


@dataclass(frozen=True)
class Workload:
    name: str
    model: str
    ours: Feed
    # One example at a time has no padding, and is each peer's fastest setting.
    theirs: Feed
    bf16: bool = False
    max_length: int = 2048
    # A template for Sculler, in place of the model's. The peers then learn only a row's last reply.
    template: Path | None = None


def from_file(argument: str, model: str, folder: Path, bf16: bool = False) -> Workload:
    """`argument` is a JSON Lines file of `messages`, or FILE:N for its first N rows."""
    path, _, count = argument.partition(":")
    rows = read_rows(Path(path))[: int(count) if count else None]
    data = _write(folder / f"{len(list(folder.iterdir()))}.jsonl", rows)
    name = f"{Path(path).stem}, {len(rows)} rows, {'bf16' if bf16 else 'fp32'}"
    return Workload(name, model, Feed(data, 4), Feed(data, 1), bf16)


def reasoning_chats(gsm8k: Path, count: int, model: str, folder: Path) -> Workload:
    """Conversations of ten GSM8K problems, with the solutions as reasoning, two in each step.

    Qwen3's template drops the reasoning of earlier turns. A peer learns the same tokens from one
    row for each turn.
    """
    problems, chats, turns = read_rows(gsm8k), [], []
    for start in range(0, count * TURNS, TURNS):
        whole: list[dict[str, str]] = []
        history: list[dict[str, str]] = []
        for problem in problems[start : start + TURNS]:
            solution, _, answer = (part.strip() for part in problem["answer"].rpartition("####"))
            question = {"role": "user", "content": problem["question"]}
            reply = {"role": "assistant", "content": f"<think>\n{solution}\n</think>\n\n{answer}"}
            whole += [question, reply]
            turns.append({"messages": [*history, question, reply]})
            history += [question, reply | {"content": answer}]
        chats.append({"messages": whole})
    trl = importlib.util.find_spec("trl")
    if not (trl and trl.origin):
        raise SystemExit("--chats takes Qwen3's template from TRL. Run `pip install trl`.")
    ours = Feed(_write(folder / "chats.jsonl", chats), 1, 2)
    theirs = replace(ours, data=_write(folder / "turns.jsonl", turns), rows_per_step=2 * TURNS)
    template = Path(trl.origin).parent / "chat_templates/qwen3.jinja"
    return Workload(f"{count} ten-turn chats, fp32", model, ours, theirs, False, 4096, template)


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text("utf-8").split("\n") if line.strip()]


def _write(path: Path, rows: list[dict[str, Any]]) -> Path:
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows), "utf-8")
    return path
