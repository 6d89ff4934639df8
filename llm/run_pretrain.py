"""Pre-trains a model: `python run_pretrain.py config/smollm/pretrain.json`."""

import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # run as a script, it uses the code beside it, installed or not
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from llm.arguments.commands.pretrain import PretrainConfig, parse_pretrain
from llm.arguments.methods import saves_memory
from llm.console import command_main, return_freed_memory, reuse_freed_memory, set_progress_bars
from llm.parallel.launch import run_on_all_ranks


def pretrain(run: PretrainConfig) -> None:
    # These take seconds to import, so they wait until the arguments are known to be good.
    from llm.modeling.devices import explaining_memory_errors
    from llm.pretraining.dry_run import dry_run
    from llm.pretraining.preflight import prepare
    from llm.pretraining.trainer import Pretrainer
    from llm.training.records.output import RunOutput, claimed_for_command
    from llm.training.revisions import pin_revisions
    from llm.training.workflow import run_workflow

    (return_freed_memory if saves_memory(run.model, run.training) else reuse_freed_memory)()
    set_progress_bars(hidden=run.training.disable_tqdm)
    output = RunOutput("pretrain", *run)
    with claimed_for_command(output, run.training, resumes=run.training.do_train):
        pin_revisions(run.model, run.training)
        prepared = prepare(run, output)
        if run.training.dry_run:
            dry_run(prepared)
            return
        with explaining_memory_errors():
            trainer = Pretrainer(prepared.load(), run, prepared.splits, prepared.tokenizer)
        for fallback in prepared.fallbacks:
            trainer.note(fallback)
        run_workflow(trainer, prepared.splits.get("test"), output)


def start(words: Sequence[str]) -> None:
    run = parse_pretrain(words)
    run_on_all_ranks(lambda: pretrain(run), ["pretrain", *words], run.training, run.training.device)


main = command_main("pretrain", start)

if __name__ == "__main__":
    sys.exit(main())
