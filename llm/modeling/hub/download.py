"""Finds a model's or an adapter's files. Those on a hub are downloaded into a local folder."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from safetensors import SafetensorError, safe_open

from llm.arguments.hub import HubArgument, is_repo_id
from llm.arguments.paths import absolute_or_hub_name, is_local_model
from llm.errors import InputError
from llm.hub.aistudio import AIStudioRepo
from llm.hub.errors import HubError
from llm.hub.huggingface import HuggingFaceRepo
from llm.hub.repository import Repository
from llm.hub.snapshots import COMMIT, Snapshot, pin, snapshot_at
from llm.stored import read_json_object
from llm.weight_formats.conversion_cache import convert_if_needed

# In the order in which transformers and PEFT look for them.
_WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# PaddleNLP saves its safetensors through numpy, with its own names and transposed matrices.
_PADDLE_FORMATS = ("np", "pd", "paddle")


def fetch(name: str, args: HubArgument, weights: bool = True) -> str:
    """A local folder for `from_pretrained`. Without `weights`, it may have only the other files."""
    return convert_if_needed(locate(name, args, weights), weights)


def locate(name: str, args: HubArgument, weights: bool = True) -> str:
    """Like `fetch`, but it leaves a GGUF, Megatron or Qwen-1 model as it is."""
    if is_local_model(name):
        return absolute_or_hub_name(name)
    repo = _repository(name, args)
    try:
        snapshot = _pin(repo, args)
        entry = _weights_entry(snapshot)
        is_tokenizer = not weights and name == getattr(args, "tokenizer_name_or_path", None)
        if not (entry or is_tokenizer) and any(".pdparams" in file for file in snapshot.files):
            raise _paddle(repo, ".pdparams files")
        snapshot.download_settings()
        if weights:
            first, *others = _weight_files(snapshot)
            snapshot.download([first])
            if _format(snapshot.folder / first) in _PADDLE_FORMATS:
                raise _paddle(repo, "safetensors in Paddle's layout")
            snapshot.download(others)
    except HubError as error:
        raise InputError(
            f"{name} is not a local folder, and cannot be downloaded from {repo.hub}: {error}."
        ) from None
    return str(snapshot.folder)


def huggingface_snapshot(name: str | None, args: HubArgument) -> Snapshot | None:
    """The pinned commit of a model that comes from Hugging Face. None for any other."""
    if not name or args.from_aistudio:
        return None
    return None if is_local_model(name) else snapshot_at(locate(name, args, weights=False))


def _repository(name: str, args: HubArgument) -> Repository:
    if args.from_aistudio:
        if not is_repo_id(name):
            raise InputError(
                f"{name!r} is neither a local folder nor an AI Studio name (owner/name)."
            )
        return AIStudioRepo(name, args.aistudio_token)
    try:
        validate_repo_id(name)
    except HFValidationError:
        raise InputError(
            f"{name!r} is neither a local folder nor a Hugging Face name (owner/name)."
        ) from None
    return HuggingFaceRepo(name, args.hub_token)


def _pin(repo: Repository, args: Any) -> Snapshot:
    """A model is read at `model_revision`, or else at the commit that its adapter was tuned on."""
    if repo.name != getattr(args, "model_name_or_path", None):
        return pin(repo)
    if revision := getattr(args, "model_revision", None):
        return pin(repo, revision)
    adapter = getattr(args, "lora_path", None) or getattr(args, "prefix_path", None)
    if adapter and adapter != repo.name and not args.from_aistudio:
        config = read_json_object(Path(locate(adapter, args, False), "adapter_config.json"))
        commit = str(config.get("revision"))
        if config.get("base_model_name_or_path") == repo.name and COMMIT.fullmatch(commit):
            return pin(repo, commit, is_optional=True)
    return pin(repo)


def _weights_entry(snapshot: Snapshot) -> str | None:
    files = snapshot.files
    if "adapter_config.json" in files:
        return next((name for name in _ADAPTER_WEIGHTS if name in files), None)
    named = read_json_object(snapshot.folder / "config.json").get("transformers_weights")
    return next((name for name in (named, *_WEIGHTS) if name in files), None)


def _weight_files(snapshot: Snapshot) -> list[str]:
    if not (entry := _weights_entry(snapshot)):
        if snapshot.listing is None:
            raise HubError(f"its weights are not in the cache, and {snapshot.failure}")
        raise HubError("it holds no weights that transformers or PEFT read. Choose another model")
    if not entry.endswith(".json"):
        return [entry]
    shards = sorted(set(json.loads((snapshot.folder / entry).read_bytes())["weight_map"].values()))
    listed = shards if snapshot.listing is None else snapshot.listing
    if missing := [name for name in shards if name not in listed or ".." in Path(name).parts]:
        raise HubError(f"it lacks {missing[0]}, which its index names. Choose another model")
    return shards


def _format(file: Path) -> str | None:
    with suppress(SafetensorError), safe_open(file, "pt") as tensors:  # its loader will say why
        return (tensors.metadata() or {}).get("format")
    return None


def _paddle(repo: Repository, form: str) -> InputError:
    return InputError(
        f"{repo.name} on {repo.hub} has only PaddlePaddle's weights ({form}), which torch cannot "
        "use. Choose the model's PyTorch edition, on AI Studio or on Hugging Face."
    )
