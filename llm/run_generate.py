"""Answers a prompt or a file, or chats: `python run_generate.py --model_name_or_path M`."""

import logging
import sys
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path

if not __package__:  # run as a script, it uses the code beside it, installed or not
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from llm.arguments import GenerateArgument, InferenceArgument
from llm.arguments.base import warn_unused
from llm.arguments.commands.generate import PromptArgument, parse_generate
from llm.console import command_main, reuse_freed_memory, set_progress_bars

logger = logging.getLogger("llm.run_generate")  # not `__name__`, which a script loses


def generate(model_args: InferenceArgument, args: PromptArgument, gen: GenerateArgument) -> None:
    # These take seconds to import, so they wait until the arguments are known to be good.
    from tqdm import tqdm

    from llm.data.schemas.saved_columns import load_saved_columns
    from llm.inference import Predictor, terminal
    from llm.inference.engine import OUT_OF_MEMORY_ADVICE
    from llm.inference.json_schema import schema_grammar
    from llm.inference.loading import InferenceLoader
    from llm.inference.output import RepliesFile
    from llm.inference.prompt_file import PromptFile
    from llm.inference.reply_rows import reply_rows
    from llm.modeling.devices import explaining_memory_errors
    from llm.outputs.row_files import Row, json_lines
    from llm.outputs.spool import Spool

    set_progress_bars(hidden=model_args.disable_tqdm)
    if gen.json_schema is not None:
        schema_grammar(gen.json_schema)  # refuses a schema before the model loads
    output = RepliesFile(model_args, args, gen) if args.output_file else None
    with (
        output.claimed() if output else nullcontext(),
        explaining_memory_errors(OUT_OF_MEMORY_ADVICE),
    ):
        loader, file = InferenceLoader(model_args), None
        if args.dataset_name_or_path:
            result = model_args.lora_path or model_args.prefix_path or model_args.model_name_or_path
            file = PromptFile(args, load_saved_columns(loader.tokenizer, result or ""))
        if output and file:
            output.check_inputs(("dataset_name_or_path", path) for path in file.source.files)
        unused = [*loader.unused(), *args.unused(), *gen.unused()]
        if gen.is_greedy and gen.is_non_default("seed"):
            unused.append(("seed", "decoding is greedy"))
        if not file and model_args.is_non_default("batch_size"):
            unused.append(("batch_size", "there is no data"))
        warn_unused(unused)

        predictor = Predictor(
            loader.load(),
            loader.tokenizer,
            gen,
            batch_size=model_args.batch_size,
            fast_path=model_args.fast_path,
            long_rows=args.long_rows,
            repeatable=True,
        )
        prompts = file.prompts(predictor.prompt_builder) if file else Spool()
        rows: Iterable[Row] = []
        # Plain text has no place for these, so they are printed as JSON Lines.
        has_details = gen.logprobs or gen.num_return_sequences > 1
        if output:
            output.open_journal(predictor, prompts)
        if file:
            samples = gen.num_return_sequences
            total = len(prompts) * samples
            with tqdm(total=total, unit="row", disable=model_args.disable_tqdm) as bar:
                if output:
                    rows = Spool(file.rows(output.answer(predictor, prompts, bar.update), samples))
                else:
                    replies = predictor.replies(prompts, lambda *_: bar.update())
                    for row in file.rows(replies, samples):
                        bar.write(json_lines([row]), sys.stdout, end="")
        elif args.prompt and has_details:
            rows = reply_rows({"prompt": args.prompt}, predictor.generate([args.prompt]))
        elif args.prompt:
            reply = terminal.stream_reply(predictor, args.prompt)
            rows = reply_rows({"prompt": args.prompt}, [reply])
        else:
            terminal.chat(predictor)

        if output:
            output.write(rows)
        elif has_details:
            sys.stdout.write(json_lines(rows))
    if (usage := predictor.engine.usage).generated_tokens:
        logger.info(
            f"{usage.generated_tokens:,} tokens in {usage.seconds:.1f} s: "
            f"{usage.generated_tokens / usage.seconds:,.1f} tokens/s."
        )


def start(words: Sequence[str]) -> None:
    reuse_freed_memory()
    generate(*parse_generate(words))


main = command_main("generate", start)

if __name__ == "__main__":
    sys.exit(main())
