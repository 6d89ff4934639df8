"""Finds a model's or an adapter's files, here or on a hub."""

import json
import re
from collections.abc import Collection
from pathlib import Path

from safetensors import safe_open

from llm.arguments.hub import HubArgument, is_repo_id
from llm.arguments.paths import absolute_or_hub_name, resolve_path
from llm.errors import InputError
from llm.modeling.hub import aistudio
from llm.modeling.hub.errors import HubError, redacting_token
from llm.weight_formats.conversion_cache import convert_if_needed

# Configs, tokenizers, templates and a model's own code.
_TEXT = re.compile(
    r"[\w.-]+\.(json|jinja|txt|model|tiktoken|py)|additional_chat_templates/[\w.-]+\.jinja"
)
# In the order in which transformers and PEFT look for them.
_WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("adapter_model.safetensors", "adapter_model.bin"),
)
# PaddleNLP saves its safetensors through numpy, with its own names and transposed matrices.
_PADDLE_FORMATS = ("np", "pd", "paddle")


def hub_options(args: HubArgument) -> dict[str, str]:
    """The keyword arguments for `from_pretrained`, in transformers and in PEFT."""
    return {"token": args.hub_token} if args.hub_token else {}


def fetch(name: str, args: HubArgument, weights: bool = True) -> str:
    """What to give `from_pretrained`: a folder, or a name on the Hugging Face hub."""
    return convert_if_needed(_locate(name, args, weights), weights, **hub_options(args))


def _locate(name: str, args: HubArgument, weights: bool) -> str:
    if not args.from_aistudio or resolve_path(name).is_dir():
        return absolute_or_hub_name(name)
    if not is_repo_id(name):
        raise InputError(f"{name!r} is neither a local folder nor an AI Studio name (owner/name).")
    repo = aistudio.Repo(name, args.aistudio_token)
    try:
        with redacting_token(repo.token), repo.cached() as (folder, files):
            entry = next((file for file in _WEIGHTS if file in files), None)
            is_tokenizer = not weights and name == getattr(args, "tokenizer_name_or_path", None)
            if not (entry or is_tokenizer) and any(".pdparams" in file for file in files):
                raise _paddle(name, ".pdparams files")
            for file in filter(_TEXT.fullmatch, files):
                repo.download(file)
            for file in _weight_files(folder, entry, files) if weights else ():
                repo.download(file)
                if _format(folder / file) in _PADDLE_FORMATS:  # no need to download the rest
                    raise _paddle(name, "safetensors in Paddle's layout")
    except HubError as error:
        raise InputError(f"Cannot download {name} from AI Studio: {error}.") from None
    return str(folder)


def _weight_files(folder: Path, entry: str | None, files: Collection[str]) -> list[str]:
    if entry is None:
        raise HubError("it holds no weights that transformers or PEFT read. Choose another model")
    if not entry.endswith(".json"):
        return [entry]
    shards = sorted(set(json.loads((folder / entry).read_bytes())["weight_map"].values()))
    if missing := [shard for shard in shards if shard not in files or "/" in shard]:
        raise HubError(f"it lacks {missing[0]}, which its index names. Choose another model")
    return shards


def _format(file: Path) -> str | None:
    if file.suffix != ".safetensors":
        return None
    with safe_open(file, "pt") as tensors:
        return (tensors.metadata() or {}).get("format")


def _paddle(name: str, form: str) -> InputError:
    return InputError(
        f"{name} on AI Studio has only PaddlePaddle's weights ({form}), which torch cannot use. "
        "Choose the model's PyTorch edition, there or, without from_aistudio, on Hugging Face."
    )
