"""Runs many variants and reports on them: `python run_sweep.py config/smollm/sweep.json`."""

import logging
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

if not __package__:  # run as a script, it uses the code beside it, installed or not
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from llm import run_report
from llm.arguments.base import warn_unused
from llm.arguments.commands.sweep import SweepArgument, parse_sweep
from llm.console import command_main
from llm.display import print_sanitized
from llm.errors import ScullerError
from llm.outputs import Output
from llm.sweeping.jobs import SweepPlan

logger = logging.getLogger("llm.run_sweep")  # not `__name__`, which a script loses


def start(words: Sequence[str]) -> None:
    args = parse_sweep(words)
    plan = SweepPlan(args)
    output = Output("sweep", args, path=plan.root)
    if args.dry_run:
        output.check(resumes=True)
    with nullcontext() if args.dry_run else output.claimed(resumes=True):
        sweep(args, plan, output)


def sweep(args: SweepArgument, plan: SweepPlan, output: Output) -> None:
    warn_unused(args.unused())
    for remark in plan.remarks:
        logger.info(remark)

    # These take seconds to import, so they wait until the arguments are known to be good.
    from llm.sweeping.preflight import check
    from llm.sweeping.runner import SweepRunner
    from llm.training.signals import StopRequest

    jobs = SweepRunner(plan, output)
    check(plan, jobs.waiting, jobs.measures())
    logger.info(f"All configs are good. {len(jobs.done)} jobs have finished already.")
    for warning in jobs.outdated():
        logger.warning(warning)
    if args.dry_run:
        for job in jobs.waiting:
            condition = ", if it is the best" if job.is_for_best else ""
            print_sanitized(f"{job.name}: {job.command}{condition}")
        return
    stop = StopRequest()
    with stop.listening():
        jobs.run(stop)
    run_report.report([output.path], output)
    if jobs.unranked:
        raise ScullerError(f"Nothing is exported. {jobs.unranked}")
    if jobs.failed:
        names = ", ".join(f"{job.name} ({job.command})" for job in jobs.failed)
        raise ScullerError(f"These failed: {names}. Fix them, and run the same command again.")


main = command_main("sweep", start)

if __name__ == "__main__":
    sys.exit(main())
