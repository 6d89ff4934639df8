"""Quantizes a model: `python run_quant.py config/qwen/gptq.json`."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # run as a script, it uses the code beside it, installed or not
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from llm.arguments.commands.finetune import FinetuneConfig, parse_quant
from llm.arguments.launch import is_first_process
from llm.console import command_main, reuse_freed_memory, set_progress_bars
from llm.outputs import Output
from llm.parallel.launch import run_on_all_ranks

logger = logging.getLogger("llm.run_quant")  # not `__name__`, which a script loses


def quantize(run: FinetuneConfig) -> None:
    # These take seconds to import, so they wait until the arguments are known to be good.
    from llm.checkpoint.upload import upload
    from llm.export import qat
    from llm.export.job import QuantJob, explaining_errors
    from llm.modeling.devices import explaining_memory_errors
    from llm.parallel.ranks import Ranks
    from llm.training.dry_run import DONE
    from llm.training.records.output import claimed_for_command
    from llm.training.revisions import pin_revisions

    reuse_freed_memory()
    set_progress_bars(hidden=run.training.disable_tqdm)
    output = Output("quant", *run)
    with claimed_for_command(output, run.training, resumes=run.quant.do_qat):
        pin_revisions(run.model, run.training)
        job = QuantJob(run, output)
        if run.training.dry_run and run.quant.do_qat:
            qat.dry_run(job)
        elif run.training.dry_run:
            print(DONE)
        elif Ranks().on_rank_zero(job.accept_rejected):
            logger.info(f"Accepted the export that waited in {job.rejected.path}.")
        elif run.quant.do_qat:
            with explaining_errors(), explaining_memory_errors():
                qat.train_and_export(job)
        else:
            job.export(job.source)
        if is_first_process() and not run.training.dry_run:
            job.score_whole()
            logger.info(f"Done. The export is in {output.path}.")
            upload(output, run.model)


def start(words: Sequence[str]) -> None:
    run = parse_quant(words)
    run_on_all_ranks(lambda: quantize(run), ["quant", *words], run.training, run.training.device)


main = command_main("quant", start)

if __name__ == "__main__":
    sys.exit(main())
