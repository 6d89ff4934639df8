"""What an entry of `reward_funcs` may be."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal

from llm.arguments.metrics import METRIC_SCORES, PythonMetric
from llm.arguments.paths import looks_like_hub, resolve_path

RewardKind = Literal["task score", "function", "server", "model"]

# The task scores that compare one reply with its row's answer. `valid_json` needs no answer.
TASK_REWARDS = (*METRIC_SCORES, "valid_json")
REWARDS_HELP = (
    "With `grpo`, the rewards to add up: a task score "
    f"({', '.join(f'`{name}`' for name in TASK_REWARDS)}), your own function as `file.py:name`, a "
    "reward model, or the URL of a PaddleNLP reward server."
)


def reward_kind(entry: str) -> RewardKind:
    if entry in TASK_REWARDS:
        return "task score"
    if re.match(r"https?://", entry):
        return "server"
    is_function = isinstance(entry, PythonMetric) or re.search(r"\.py(:|$)|^python:", entry)
    return "function" if is_function else "model"


def reward_faults(entries: Sequence[str]) -> Iterator[str]:
    for entry in entries:
        kind, (file, _, name) = reward_kind(entry), entry.rpartition(":")
        if kind == "server" and re.match(r"https?://[^/]*@", entry):
            yield "reward_funcs: a URL with a password would be saved in run.json. Leave it out."
        elif kind == "model" and not (resolve_path(entry).is_dir() or looks_like_hub(entry)):
            yield (
                f"reward_funcs: there is no reward or folder {entry!r:.80}. Use "
                f"{', '.join(TASK_REWARDS)}, file.py:name, a reward model or a URL."
            )
        elif kind != "function" or isinstance(entry, PythonMetric):
            continue
        elif file == "python":
            yield f"reward_funcs: {name} was a Python function. Pass it again, or use file.py:name."
        elif not (file.endswith(".py") and name.isidentifier()):
            yield f"reward_funcs: {entry!r:.80} names no function. Write file.py:name."
        elif not resolve_path(file).is_file():
            yield (
                f"reward_funcs: there is no file {file}. Paths are relative to the working "
                "directory."
            )
