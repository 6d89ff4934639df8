"""Merges an adapter into its base: `python run_merge.py --lora_path IN --output_dir OUT`."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # run as a script, it uses the code beside it, installed or not
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from llm.arguments.base import warn_unused
from llm.arguments.commands.merge import MergeArgument, parse_merge
from llm.console import command_main, return_freed_memory, set_progress_bars
from llm.outputs import Output
from llm.reporting import record
from llm.reporting.model_card import write_card

logger = logging.getLogger("llm.run_merge")  # not `__name__`, which a script loses


def start(words: Sequence[str]) -> None:
    return_freed_memory()
    args = parse_merge(words)
    with (output := Output("merge", args)).claimed():
        merge(args, output)


def merge(args: MergeArgument, output: Output) -> None:
    # These take seconds to import, so they wait until the arguments are known to be good.
    from llm.checkpoint.merging import Merger, saved_generation_config, write_merged
    from llm.checkpoint.upload import check_system_prompt, check_upload, upload
    from llm.checkpoint.weights import save_tokenizer_and_generation_config
    from llm.data.chat.templates import stop_tokens
    from llm.modeling import load_tokenizer
    from llm.modeling.multimodal import stock_class_name
    from llm.modeling.reward_model import save_reward_tokenizer

    set_progress_bars(hidden=args.disable_tqdm)
    started, merger = record.now(), Merger(args)
    check_upload(args)
    unused = dict(args.unused())
    if args.is_non_default("device") and not (merger.quantized_layers or merger.export):
        unused["device"] = "the base model is not quantized"
    warn_unused(unused.items())
    for fallback in merger.fallbacks:
        logger.warning(fallback)
    sources = args.to_model_args()
    tokenizer = load_tokenizer(sources)
    check_system_prompt(args, tokenizer)
    generation = saved_generation_config(sources)

    with output.writing(finished=True) as staged:
        results, warnings = write_merged(merger, staged)
        fallbacks = merger.fallbacks
        for warning in warnings:
            fallbacks.append(warning)
            logger.warning(warning)
        if merger.is_reward_model:
            save_reward_tokenizer(tokenizer, merger.plain.config, staged)
        else:
            generation, stops = generation or merger.plain.generation_config, stop_tokens(tokenizer)
            save_tokenizer_and_generation_config(generation, tokenizer, stops, staged)
        merger.extras.write_files(staged)
        packing = merger.changes.packing
        content = record.record_header(
            "merge", output.path.absolute().name, None, "finished", started
        ) | {
            "trained": False,
            "arguments": args.to_dict() | (vars(packing) if packing else {}),
            "given": output.given,
            "model": {"name": args.model_name_or_path, "type": merger.plain.config.model_type},
            "fallbacks": fallbacks,
            "results": results,
        }
        (staged / record.NAME).write_text(record.to_json(content), "utf-8")
        write_card(content, stock_class_name(merger.plain), staged, output.path)
    base = f"the base as {packing.weight_quantize_algo} rounds it" if packing else "the base"
    done = f"Merged into {base}" if args.lora_path else "There is no lora_path to merge"
    done += f", and the linear layers are saved in {args.quantize_to}" if args.quantize_to else ""
    logger.info(f"{done}. The model is in {output.path}.")
    upload(output, args)


main = command_main("merge", start)

if __name__ == "__main__":
    sys.exit(main())
