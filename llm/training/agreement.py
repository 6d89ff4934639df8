"""What the ranks of a training run compare before it starts. Every rank calls these."""

from collections.abc import Mapping
from typing import Any

from peft import PeftModel

from llm.checkpoint.checkpoints import Checkpoint
from llm.data import Examples
from llm.data.node import once_per_node
from llm.data.stream import Stream, first_examples
from llm.errors import InputError
from llm.modeling.fingerprint import fingerprint
from llm.modeling.loading.builder import origin_of
from llm.parallel.agreement import shared_arguments
from llm.parallel.ranks import Ranks
from llm.stored import digest
from llm.training.checkpointing.identity import config_settings


def check_same_inputs(
    ranks: Ranks,
    command: str,
    arguments: Mapping[str, Any],
    model: Any,
    splits: Mapping[str, Examples | Stream],
) -> None:
    """Weights that are still on `meta` are compared when `ModelParallel` loads them."""
    if ranks.size == 1:
        return
    facts = shared_arguments(arguments)
    for split, data in splits.items():
        facts[f"the {split} data's fingerprint"] = first_examples(data).fingerprint()
        if isinstance(data, Stream):  # the rest of its rows are compared at each save
            facts[f"the size of the {split} data's files"] = data.file_sizes()
    facts |= {f"the model's {k}": v for k, v in config_settings(model.config.to_dict()).items()}
    # New weights may be drawn differently on each rank. They then all take those of rank 0.
    args = origin_of(model).args
    is_new = isinstance(model, PeftModel) and not (args and args.adapter_field)
    is_loaded = args and not is_new and (command != "pretrain" or args.continue_training)
    for name, weight in model.named_parameters():
        if not weight.is_meta and weight.numel() and (is_loaded or not weight.requires_grad):
            facts[f"the checksum of the weight {name}"] = fingerprint([weight])
    ranks.check_agreement(facts)


def check_same_checkpoint(ranks: Ranks, start: Checkpoint, is_shared: bool) -> None:
    """Rank 0 has checked its content. If a node may have a copy of its own, it checks that too."""
    if ranks.size == 1:
        return
    own = Checkpoint.open(start.path)
    is_same = bool(own and own.manifest == start.manifest and own.is_complete)
    if own and is_same and not is_shared:
        name = f"{start.path.absolute()!a} {digest(str(own.manifest))}"
        is_same = once_per_node(name, lambda: str(own.is_intact)) == "True"
    if not all(found := ranks.gather(is_same)):
        raise InputError(
            f"Rank {found.index(False)} differs from rank 0: its {start.path} is missing, damaged "
            "or another checkpoint. Put the checkpoint on a file system that all nodes share."
        )
