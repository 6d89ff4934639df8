"""The checks that need a model's config, a tokenizer or the data. No weights load."""

import json
import tempfile
from collections.abc import Mapping, Sequence

from llm.arguments.tasks import TASK_SCORES
from llm.data import Examples
from llm.errors import InputError
from llm.evaluation.benchmarks.suite import BenchmarkSuite
from llm.export.job import QuantJob as Quantizing
from llm.inference.loading import InferenceLoader
from llm.modeling.devices import choose_device
from llm.outputs import Output
from llm.sweeping.jobs import Job, SweepPlan
from llm.sweeping.ranking import SCORED_SPLITS, ranking_fault
from llm.training.preflight import preflight
from llm.training.records.output import RunOutput


def check(planner: SweepPlan, jobs: Sequence[Job], measured: Mapping[str, str]) -> None:
    """A job whose model does not exist yet is checked on the base model.

    `measured` has what the finished variants' `quant_best` was measured on.
    """
    for device in planner.args.devices or ():
        choose_device(device)
    _check_metric(planner)
    metric, measures, seen = planner.args.quant_best or "", dict(measured), set()
    ranked = {job.variant for job in planner.jobs if job.is_for_best}
    for job in jobs:
        settings = job.settings() | {"run_name": None}
        if (key := (job.verb, json.dumps(settings))) in seen and job.verb != "finetune":
            continue
        seen.add(key)
        with planner.collecting_faults(job), tempfile.TemporaryDirectory() as unused:
            if job.verb == "finetune":
                run, output = job.parsed, RunOutput("finetune", *job.parsed)
                output.overwrite = job.starts_anew
                _, splits = preflight(run.model, run.data, run.training, output)
                scored = splits.get(SCORED_SPLITS.get(metric.partition("_")[0], ""))
                if isinstance(scored, Examples) and job.variant in ranked:
                    measures[job.variant] = scored.fingerprint()
            elif job.verb == "eval":
                BenchmarkSuite(job.parsed[1], InferenceLoader(job.parsed[0]).tokenizer)
            elif job.verb == "quant":
                training = job.parsed.training.without()
                training.output_dir = unused
                run = job.parsed._replace(training=training)
                Quantizing(run, Output("quant", *run))
    planner.raise_faults()
    if fault := ranking_fault(metric, measures):
        raise InputError(fault)


def _check_metric(planner: SweepPlan) -> None:
    if not (metric := planner.args.quant_best):
        return
    for job in (job for job in planner.jobs if job.verb == "finetune"):
        scored = [each for each in planner.jobs if each.verb == "eval" and each.source is job]
        known = [f"{t}_{s}" for each in scored for t in each.parsed[1].task for s in TASK_SCORES[t]]
        known += ["eval_loss", "eval_accuracy"] * job.parsed.training.do_eval + ["train_loss"]
        if metric not in known:
            raise InputError(f"quant_best = {metric!r}: {job.name} gives only {', '.join(known)}.")
