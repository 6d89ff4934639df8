"""lm-eval's side of `evaluation.py`: its own task files and code, on local data.

It runs in lm-eval's environment. Only the data's source and the choice of shots are changed.
"""

import csv
import json
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager
from workloads import read_rows


def table(file: Path) -> list[list[str]]:
    with file.open(newline="", encoding="utf-8") as text:
        return list(csv.reader(text))


def local_splits(root: Path, path: str, name: str) -> dict[str, list[dict[str, Any]]]:
    """The files' rows, in the layout of the hub's data set."""
    if "mmlu" in path:
        return {
            split: [
                {"question": row[0], "choices": row[1:5], "answer": "ABCD".index(row[5])}
                for row in table(root / f"mmlu/{split}/{name}_{split}.csv")
            ]
            for split in ("test", "dev")
        }
    if "ceval" in path:
        tables = {s: table(root / f"ceval/{s}/{name}_{s}.csv") for s in ("val", "dev")}
        return {s: [dict(zip(t[0], row, strict=True)) for row in t[1:]] for s, t in tables.items()}
    if "gsm8k" in path:
        return {split: read_rows(root / f"gsm8k/{split}.jsonl") for split in ("test", "train")}
    rows = [
        {
            "question": row["question"]["stem"],
            "choices": {k: [c[k] for c in row["question"]["choices"]] for k in ("text", "label")},
            "answerKey": row["answerKey"],
        }
        for row in read_rows(root / f"arc/{name}/{name}-Test.jsonl")
    ]
    return {"test": rows, "train": rows[:1], "validation": rows[:1]}


def main(job: dict[str, Any]) -> None:
    def load_dataset(path: str, name: str, **_: Any) -> Any:
        splits = local_splits(Path(job["data"]), path, name)
        return datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in splits.items()})

    datasets.load_dataset = load_dataset
    manager = TaskManager()
    tasks = manager.load(job["tasks"])["tasks"]
    for task in tasks.values():
        task.set_config("num_fewshot", job["shots"])
        task.sampler = lm_eval.api.samplers.FirstNSampler(task.sampler.df)
    if url := job["server"]:
        model = LocalCompletionsAPI(
            base_url=f"{url}/completions",
            model="served",
            tokenizer=job["model"],
            tokenizer_backend="huggingface",
            batch_size=job["batch"],
            max_length=8192,
        )
    else:
        model = HFLM(job["model"], dtype="float32", device="cpu", batch_size=job["batch"])
    start = time.perf_counter()
    results = lm_eval.evaluate(
        model,
        {"tasks": tasks, "groups": {}, "group_map": {}},
        limit=job["limit"],
        bootstrap_iters=0,
    )
    seconds = time.perf_counter() - start
    keys = ("doc_id", "filter", "resps", "filtered_resps")
    samples = {name: [{k: s[k] for k in keys} for s in results["samples"][name]] for name in tasks}
    Path(job["result"]).write_text(json.dumps({"seconds": seconds, "samples": samples}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
