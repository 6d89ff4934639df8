"""Whether a model can read a run's examples."""

from collections.abc import Mapping
from typing import Any

from llm.data import Examples
from llm.data.stream import Stream
from llm.errors import Faults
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
        if positions and int(examples.lengths.max(initial=0)) + prefix > positions:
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
