"""Scores the same questions in Sculler and in lm-eval, and compares predictions and time.

FOLDER holds the original files of mmlu, ceval, arc and gsm8k, each in a folder of that name.
Seconds run from the questions to the scores, without loading. Run nothing else meanwhile.
"""

import argparse
import json
import re
import subprocess
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from local_server import SCULLER, running
from peers import python_for

from llm.arguments import InferenceArgument, TaskArgument
from llm.console import reuse_freed_memory
from llm.evaluation import evaluate
from llm.inference import load_pretrained


class Job(NamedTuple):
    subjects: list[str]
    limit: int
    shots: int
    # lm-eval's name for a subject's task.
    pattern: str


JOBS = {
    "mmlu": Job(["astronomy", "management", "philosophy", "sociology"], 50, 5, "mmlu_{}"),
    "ceval": Job(
        ["accountant", "college_economics", "physician", "teacher_qualification", "logic"],
        49,
        1,
        "ceval-valid_{}",
    ),
    "arc": Job(["ARC-Challenge", "ARC-Easy"], 100, 0, "{}"),
    "gsm8k": Job(["gsm8k"], 30, 5, "{}"),
}


def their_name(job: Job, subject: str) -> str:
    return job.pattern.format(subject.lower().replace("-", "_"))


def run_peer(options: argparse.Namespace, job: Job, batch: int) -> dict[str, Any]:
    python = python_for("lm-eval", options.peers.resolve())
    serve = [*SCULLER, "serve", "--model_name_or_path", options.model, "--device", "cpu"]
    server = running([*serve, "--served_model_name", "served"]) if options.serve else nullcontext()
    with tempfile.TemporaryDirectory() as scratch, server as url:
        result = Path(scratch, "result.json")
        keys = {"model": options.model, "data": str(options.folder.resolve()), "batch": batch}
        keys |= {"tasks": [their_name(job, subject) for subject in job.subjects]}
        keys |= {"shots": job.shots, "limit": job.limit, "result": str(result), "server": url}
        script = Path(__file__).with_name("lm_eval_job.py")
        subprocess.run([python, "-P", script, json.dumps(keys)], check=True)
        return json.loads(result.read_text())


def compare(job: Job, ours: list[dict[str, Any]], theirs: dict[str, Any]) -> str:
    same, gaps = 0, []
    for found in ours:
        samples = theirs["samples"][their_name(job, found["subject"])]
        samples = [sample for sample in samples if sample["doc_id"] == found["number"] - 1]
        if "output" in found:
            numbers = [re.sub(r"[,$]|\.$", "", sample["filtered_resps"][0]) for sample in samples]
            mine = [found[key] for key in ("prediction", "prediction_flexible")]
            same += numbers == ["[invalid]" if number is None else number for number in mine]
        else:
            scores = [score for score, _ in samples[0]["filtered_resps"]]
            same += "ABCDE"[scores.index(max(scores))] == found["prediction"]
            gaps += [abs(a - b) for a, b in zip(scores, found["log_probabilities"], strict=True)]
    return f"{same} of {len(ours)} | {f'{max(gaps):.0e}' if gaps else ''}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1], help="lm-eval's")
    parser.add_argument("--our-batch", type=int, default=16)
    parser.add_argument("--limit", type=int, help="fewer questions of each subject, for a trial")
    parser.add_argument("--serve", action="store_true", help="lm-eval asks `sculler serve`")
    parser.add_argument("--peers", type=Path, default=Path(__file__).with_name(".peers"))
    options = parser.parse_args()
    reuse_freed_memory()
    args = InferenceArgument(model_name_or_path=options.model, device="cpu")
    model, tokenizer = load_pretrained(args)
    print("| Task | Seconds | lm-eval's batch | seconds | times ours | Same | Largest gap |")
    for task in options.only:
        job = JOBS[task]._replace(limit=options.limit or JOBS[task].limit)
        keys: dict[str, Any] = {"subjects": job.subjects} if task != "gsm8k" else {}
        keys |= {"data_path": [str(options.folder)], "limit": job.limit, "num_fewshot": job.shots}
        start = time.perf_counter()
        tasks = TaskArgument(task=[task], **keys)
        report = evaluate(model, tokenizer, tasks, batch_size=options.our_batch)
        seconds = time.perf_counter() - start
        for batch in options.batches:
            theirs = run_peer(options, job, batch)
            times = f"{theirs['seconds']:.1f} | {theirs['seconds'] / seconds:.2f}"
            agreement = compare(job, report.predictions, theirs)
            print(f"| {task} | {seconds:.1f} | {batch} | {times} | {agreement} |", flush=True)


if __name__ == "__main__":
    main()
