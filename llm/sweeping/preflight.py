"""The checks that need a model's config, a tokenizer or the data. No weights load."""

import json
import tempfile
from collections.abc import Mapping, Sequence

from llm.arguments.metrics import score_names
from llm.data import Examples
from llm.errors import InputError
from llm.evaluation.benchmarks.suite import BenchmarkSuite
from llm.export.job import QuantJob
from llm.inference.loading import InferenceLoader
from llm.modeling.devices import choose_device
from llm.outputs import Output
from llm.sweeping.jobs import Job, SweepPlan
from llm.sweeping.ranking import SCORED_SPLITS, ranking_fault, split_measure
from llm.training.preflight import preflight
from llm.training.records.output import RunOutput


def check(plan: SweepPlan, jobs: Sequence[Job], measured: Mapping[str, str]) -> None:
    """A job whose model does not exist yet is checked on the base model.

    `measured` maps each finished variant to the data that its `quant_best` was measured on.
    """
    for device in plan.args.devices or ():
        choose_device(device)
    _check_metric(plan)
    metric, measures, seen = plan.args.quant_best or "", dict(measured), set()
    ranked = {job.variant for job in plan.jobs if job.is_for_best}
    for job in jobs:
        settings = job.settings() | {"run_name": None}
        if (key := (job.command, json.dumps(settings))) in seen and job.command != "finetune":
            continue
        seen.add(key)
        with plan.collecting_faults(job), tempfile.TemporaryDirectory() as unused:
            if job.command == "finetune":
                run, output = job.parsed, RunOutput("finetune", *job.parsed)
                output.overwrite = job.starts_anew
                _, splits = preflight(run.model, run.data, run.training, output)
                scored = splits.get(SCORED_SPLITS.get(metric.partition("_")[0], ""))
                if isinstance(scored, Examples) and job.variant in ranked:
                    measures[job.variant] = split_measure(
                        metric, scored.fingerprint(), run.training.to_dict()
                    )
            elif job.command == "eval":
                BenchmarkSuite(job.parsed[1], InferenceLoader(job.parsed[0]).tokenizer)
            elif job.command == "quant":
                training = job.parsed.training.without()
                training.output_dir = unused
                run = job.parsed._replace(training=training)
                QuantJob(run, Output("quant", *run))
    plan.raise_faults()
    if fault := ranking_fault(metric, measures):
        raise InputError(fault)


def _check_metric(plan: SweepPlan) -> None:
    if not (metric := plan.args.quant_best):
        return
    for job in (job for job in plan.jobs if job.command == "finetune"):
        scored = [each for each in plan.jobs if each.command == "eval" and each.source is job]
        known = [name for each in scored for name in each.parsed[1].score_names]
        if (training := job.parsed.training).do_eval:
            known += [
                f"eval_{n}"
                for n in (
                    "loss",
                    *training.stage_spec.metrics,
                    *score_names(training.metrics or ()),
                )
            ]
        known.append("train_loss")
        if metric not in known:
            raise InputError(f"quant_best = {metric!r}: {job.name} gives only {', '.join(known)}.")
