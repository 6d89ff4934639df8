"""Saves a model or an adapter in the ecosystem's own format, and reads a checkpoint's back."""

import copy
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, set_peft_model_state_dict
from safetensors.torch import load_file, save_file
from torch import Tensor

from llm.checkpoint.adalora import save_as_lora
from llm.errors import InputError, first_line
from llm.families.table import exportable
from llm.modeling.loading.builder import origin_of
from llm.modeling.precision import dtype_name
from llm.modeling.stochastic_rounding import round_stochastically
from llm.modeling.structure import eos_token_ids
from llm.modeling.tuners.adapters import adapter_state, saves_embeddings
from llm.stored import read_json_object
from llm.weight_formats.older_readers import add_older_config_keys, add_older_tokenizer_keys
from llm.weight_formats.ollama import write_modelfile
from llm.weight_formats.shards import add_tensors

logger = logging.getLogger(__name__)

_SHARD_SIZE = "5GB"
# All of AdaLoRA's factors, since a pruned rank may come back.
_UNPRUNED = "adalora.safetensors"


def save_weights(model: Any, folder: Path, dtype: torch.dtype | None = None) -> None:
    """Saves a full model in `dtype`, or with None exactly as it is, for `load_weights`."""
    if getattr(model, "peft_type", None) == "ADALORA":
        save_as_lora(model, folder)
        if dtype is None:
            save_file({n: p.detach() for n, p in _trained(model).items()}, folder / _UNPRUNED)
    elif isinstance(model, PeftModel):
        model.save_pretrained(folder, save_embedding_layers=saves_embeddings(model))
        (folder / "README.md").unlink(missing_ok=True)  # a blank model card
    elif dtype is None:
        model.save_pretrained(folder, max_shard_size=_SHARD_SIZE, save_original_format=False)
        add_older_config_keys(folder)  # Ollama may take a subfolder's config for the model's
    else:
        model.save_pretrained(folder, state_dict=_cast(model, dtype), max_shard_size=_SHARD_SIZE)
        save_config(model.config, dtype, folder)


def save_extras(model: Any, folder: Path) -> None:
    """Completes a saved model with what its source had besides: `mtp.*`, a processor's files."""
    extras = origin_of(model).extras
    try:
        add_tensors(extras.tensors(), folder)
    except FileNotFoundError as error:  # that is no reason to lose the trained weights
        logger.warning(
            f"The base model's files are gone ({first_line(error)}), so the saved model lacks "
            f"{len(extras.keys):,} tensors that training does not use, such as {extras.keys[0]}."
        )
    extras.write_files(folder)


def save_config(config: Any, dtype: torch.dtype, folder: Path) -> None:
    config = copy.deepcopy(config)
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if part is not None:  # a wrapper may lack one of its towers
            part.dtype = dtype_name(dtype)
    config.save_pretrained(folder)
    add_older_config_keys(folder)


def save_tokenizer_and_generation_config(
    config: Any, tokenizer: Any, stops: Sequence[int], folder: Path
) -> None:
    """Saves the tokenizer with its template, and a generation config that stops at a turn's end."""
    tokenizer.save_pretrained(folder)
    add_older_tokenizer_keys(folder)
    generation = json.loads(config.to_json_string(use_diff=True))
    generation["eos_token_id"] = list(dict.fromkeys([*stops, *eos_token_ids(config)]))
    if tokenizer.pad_token_id is not None:
        generation.setdefault("pad_token_id", tokenizer.pad_token_id)
    generation.pop("_from_model_config", None)
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=2), "utf-8")
    saved = read_json_object(folder / "config.json")
    if saved.get("model_type") in exportable("gguf") and "quantization_config" not in saved:
        adds_bos = read_json_object(folder / "tokenizer_config.json").get("add_bos_token", False)
        write_modelfile(".", tokenizer, generation["eos_token_id"], config, folder, adds_bos)


def load_weights(model: Any, folder: Path) -> None:
    """Copies a checkpoint's weights into the model, and checks that none is left out."""
    if getattr(model, "peft_type", None) == "ADALORA":
        saved = load_file(folder / _UNPRUNED)
        if not (stray := saved.keys() ^ _trained(model).keys()):
            model.load_state_dict(saved, strict=False)
    elif isinstance(model, PeftModel):
        saved = load_file(folder / "adapter_model.safetensors")
        stray = saved.keys() ^ adapter_state(model).keys()
        if not stray:
            set_peft_model_state_dict(model, saved)
    else:
        state, stray, filled = model.state_dict(), set(), set()
        extras = set(origin_of(model).extras.keys)
        for shard in sorted(folder.glob("model*.safetensors")):
            for name, tensor in load_file(shard).items():
                if name in state and state[name].shape == tensor.shape:
                    filled.add(state[name].copy_(tensor).data_ptr())
                elif name not in extras:
                    stray.add(name)
        # Tied weights are saved once, so it is each storage that must be filled, not each name.
        stray |= {name for name, p in model.named_parameters() if p.data_ptr() not in filled}
    if stray:
        raise InputError(
            f"{folder} does not fit this model: {len(stray)} weights differ, such as "
            f"{min(stray)}. Use the model and the arguments that wrote it."
        )


def in_dtype(name: str, weight: Tensor, dtype: torch.dtype, is_trained: bool) -> Tensor:
    """Training ends by rounding the weights, so this changes only those that are saved earlier."""
    if is_trained and weight.dtype == torch.float32:
        return round_stochastically(weight.detach(), dtype, name)
    return weight.detach().to(dtype)


def _trained(model: Any) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def _cast(model: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    """The state dict with its weights in `dtype`. Tied weights stay one tensor."""
    copies = {
        weight.data_ptr(): in_dtype(name, weight, dtype, weight.requires_grad).cpu()
        for name, weight in model.named_parameters()
    }
    return {name: copies.get(t.data_ptr(), t) for name, t in model.state_dict().items()}
