"""Whether a model can read a run's examples."""

from collections.abc import Mapping
from typing import Any

from llm.arguments import TrainingArguments
from llm.data import Examples
from llm.data.stream import Stream, first_examples
from llm.errors import Faults, InputError
from llm.families import ModelSpec, spec_of
from llm.modeling.structure import max_positions
from llm.modeling.tuners.prefix_tuning import prefix_length


def check_examples_fit(model: Any, splits: Mapping[str, Examples | Stream]) -> None:
    """Refuses examples that are too long or have unknown tokens. The model needs no weights."""
    text, prefix, faults = model.config.get_text_config(), prefix_length(model), Faults()
    positions = max_positions(model.config)
    for split, data in splits.items():
        examples = data.head if isinstance(data, Stream) else data
        if examples.largest_token >= text.vocab_size:
            faults.append(
                f"The {split} split has token {examples.largest_token}, but the model has only "
                f"{text.vocab_size} tokens. Use the model's own tokenizer, or set resize_vocab."
            )
        if positions and examples.longest_sequence + prefix > positions:
            message = (
                f"The {split} split has examples longer than the model's {positions} positions"
                f"{f', less {prefix} for the prefix' if prefix else ''}. Set max_length to "
                f"{positions - prefix}."
            )
            # Exceeding the model's context is allowed only if the user chose the length.
            is_meant = examples.args.is_set("max_length")
            is_meant |= any(part.is_pretokenized for part in examples.parts)
            if (spec_of(model.config) or ModelSpec()).learned_positions or not is_meant:
                faults.append(message)
            elif message not in examples.fallbacks:
                examples.fallbacks.append(message)
    faults.raise_any()


def check_row_kind(args: TrainingArguments, split: str, data: Examples | Stream) -> None:
    """Refuses examples that were loaded for another stage. A reward model scores any test row."""
    examples, wanted = first_examples(data), args.stage_spec.rows
    is_scored = args.stage_spec.trains_reward_model and split not in ("train", "dev")
    if args.needs_only_prompts and examples.row_kind == "prompts":
        return
    if len(examples) and (found := examples.row_kind) != wanted and not is_scored:
        raise InputError(
            f"stage {args.stage} needs {wanted}, but the {split} split has {found}. Pass "
            f"stage={args.stage!r} to load_splits."
        )
