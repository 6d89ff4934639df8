"""Scores a model: `python run_eval.py --model_name_or_path M --task mmlu --output_dir OUT`."""

import logging
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

if not __package__:  # run as a script, it uses the code beside it, installed or not
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from llm.arguments import InferenceArgument, TaskArgument
from llm.arguments.base import warn_unused
from llm.arguments.commands.evaluate import EvalOutputArgument, parse_eval
from llm.console import command_main, reuse_freed_memory, set_progress_bars
from llm.parallel.launch import run_on_all_ranks

logger = logging.getLogger("llm.run_eval")  # not `__name__`, which a script loses


def evaluate(
    model_args: InferenceArgument, task_args: TaskArgument, args: EvalOutputArgument
) -> None:
    # These take seconds to import, so they wait until the arguments are known to be good.
    from llm.evaluation.benchmarks.suite import BenchmarkSuite
    from llm.evaluation.inference_runner import InferenceRunner
    from llm.evaluation.output import EvalOutput
    from llm.inference.engine import OUT_OF_MEMORY_ADVICE, Engine
    from llm.inference.loading import InferenceLoader, model_identity
    from llm.modeling.devices import explaining_memory_errors
    from llm.parallel.ranks import Ranks

    set_progress_bars(hidden=model_args.disable_tqdm)
    ranks, output = Ranks(), EvalOutput(args, model_args, task_args)
    with ranks.claim_output(output, resumes=True):
        loader = InferenceLoader(model_args)
        benchmarks = BenchmarkSuite(task_args, loader.tokenizer)
        warn_unused(
            [*loader.unused(task_args.uses_chat_template), *task_args.unused(), *args.unused()]
        )
        with explaining_memory_errors(OUT_OF_MEMORY_ADVICE), ExitStack() as stack:
            engine = Engine.of(loader.load(), model_args.batch_size, model_args.fast_path)
            for fallback in engine.runner.fallbacks:
                logger.warning(fallback)
            ranks.check_agreement(
                {f"the model's {k}": v for k, v in model_identity(engine).items()}
            )
            journal = ranks.on_rank_zero(lambda: stack.enter_context(output.running(engine)))
            answers = InferenceRunner(
                engine, loader.tokenizer, ranks, journal, model_args.disable_tqdm
            )
            report = benchmarks.run(answers)
            ranks.on_rank_zero(lambda: output.write_result(engine, report))

    if ranks.rank == 0:
        print(report, flush=True)
    for fallback in report.fallbacks:
        logger.warning(fallback)
    speed = f" at {report.usage['tokens_per_second']:,.0f} tokens/s" if engine.usage.seconds else ""
    logger.info(f"Done{speed}. The results are in {output.path}.")


def start(words: Sequence[str]) -> None:
    reuse_freed_memory()
    model, tasks, args = parse_eval(words)
    run_on_all_ranks(lambda: evaluate(model, tasks, args), ["eval", *words], args, model.device)


main = command_main("eval", start)

if __name__ == "__main__":
    sys.exit(main())
