"""Fine-tunes a model or an adapter: `python run_finetune.py config/qwen/lora.json`."""

import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # run as a script, it uses the code beside it, installed or not
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from llm import run_quant
from llm.arguments import DataArgument, GenerateArgument, ModelArgument, TrainingArguments
from llm.arguments.commands.finetune import FinetuneConfig, parse_finetune
from llm.arguments.methods import saves_memory
from llm.console import command_main, return_freed_memory, reuse_freed_memory, set_progress_bars
from llm.parallel.launch import run_on_all_ranks


def finetune(
    model_args: ModelArgument,
    data_args: DataArgument,
    args: TrainingArguments,
    gen_args: GenerateArgument,
) -> None:
    # These take seconds to import, so they wait until the arguments are known to be good.
    from llm.modeling import load_model
    from llm.modeling.devices import explaining_memory_errors
    from llm.training import SFTTrainer
    from llm.training.dry_run import dry_run
    from llm.training.preflight import preflight
    from llm.training.records.output import RunOutput, claimed_for_command
    from llm.training.revisions import pin_revisions
    from llm.training.workflow import run_workflow

    (return_freed_memory if saves_memory(model_args, args) else reuse_freed_memory)()
    set_progress_bars(hidden=args.disable_tqdm)
    if args.dry_run:
        dry_run(model_args, data_args, args)
        return
    output = RunOutput("finetune", model_args, data_args, args)
    with claimed_for_command(output, args, resumes=args.do_train):
        pin_revisions(model_args, args)
        tokenizer, splits = preflight(model_args, data_args, args, output, gen_args)
        with explaining_memory_errors():
            trainer = SFTTrainer(
                load_model(model_args, args),
                args,
                train_dataset=splits.get("train"),
                eval_dataset=splits.get("dev"),
                processing_class=tokenizer,
                gen_args=gen_args,
            )
        run_workflow(trainer, splits.get("test"), output)


def dispatch(run: FinetuneConfig) -> None:
    if run.quant.quantizes:
        run_quant.quantize(run)
    else:
        finetune(run.model, run.data, run.training, run.sampling)


def start(words: Sequence[str]) -> None:
    run = parse_finetune(words)
    run_on_all_ranks(lambda: dispatch(run), ["finetune", *words], run.training, run.training.device)


main = command_main("finetune", start)

if __name__ == "__main__":
    sys.exit(main())
