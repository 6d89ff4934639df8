"""Opens a Megatron checkpoint with any parallel split, without running code from its files."""

import argparse
import functools
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from llm.errors import InputError, first_line
from llm.weight_formats.huggingface import EMBEDDING, HEAD, LazyModel
from llm.weight_formats.megatron import layout
from llm.weight_formats.megatron.config import hf_config_of
from llm.weight_formats.megatron.layout import RANK_FILE, TRACKER_FILE, LayerModule, MegatronSplit

# Mapped pages count as this process's memory until their file is closed, but opening it unpickles
# every layer's entry. So a chunk is opened anew a fixed number of times, however deep it is.
_MAPPINGS, _LEAST_MAPPED_BYTES = 16, 2**24


class _Placeholder:
    """Stands in for each class and function that a file names, such as enums and random states."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    __setstate__ = __init__


class _Place(NamedTuple):
    pipeline_rank: int
    chunk: str
    key: str
    # For a layer's weight: the module that it is a member of.
    part: LayerModule | None = None
    member: int = 0


def iteration_of(folder: Path) -> Path | None:
    """This folder, if it holds ranks. Or the latest that its tracker file names, or None."""
    if not (folder / TRACKER_FILE).is_file():
        return folder if any(folder.glob("mp_rank_00*")) else None
    latest = (folder / TRACKER_FILE).read_text("utf-8-sig", "replace").strip()
    iteration = folder / (f"iter_{int(latest):07}" if latest.isdecimal() else "release")
    if not ((latest.isdecimal() or latest == "release") and iteration.is_dir()):
        raise InputError(
            f"{folder / TRACKER_FILE} says {latest!r:.40}, which is not here. Give an iter_N "
            "folder."
        )
    return iteration


def open_megatron(iteration: Path) -> LazyModel:
    files = _Files(iteration)
    files.args["use_legacy_models"] = files.places[EMBEDDING].key.startswith("language_model.")
    biases = layout.biased_modules(files.places)
    embedding = files.shards(files.places[EMBEDDING])
    try:
        config = hf_config_of(files.args, biases, sum(map(len, embedding)), embedding[0].dtype)
    except KeyError as error:
        raise InputError(f"{iteration} lacks {error} among its saved arguments.") from None
    if config.tie_word_embeddings:
        files.places.pop(HEAD, None)
    _check_whole(iteration, files, config)

    def read(name: str) -> Tensor:
        place = files.places[name]
        shards = files.shards(place)
        if place.part:
            return layout.join_shards(
                place.part, name.rpartition(".")[2], place.member, shards, config
            )
        return shards[0] if name == layout.NORM else torch.cat(shards)

    return LazyModel(config, lambda: list(files.places), read, megatron_args=files.args)


class _Files:
    def __init__(self, iteration: Path) -> None:
        self.iteration = iteration
        if any(iteration.glob("*.distcp")):
            raise InputError(
                f"{iteration} is in Megatron's torch_dist format. Save it with --ckpt-format torch."
            )
        first = _load(
            min(iteration.glob(f"mp_rank_00*/{RANK_FILE}"), default=iteration / RANK_FILE)
        )
        if (
            not isinstance(first.get("args"), argparse.Namespace)
            or first.get("checkpoint_version", 0) < 2
        ):
            raise InputError(f"{iteration} has no saved arguments, or is older than version 2.")
        self.args = {
            k: v for k, v in vars(first["args"]).items() if not isinstance(v, _Placeholder)
        }
        parallel_dims = (
            self.args.get(f"{kind}_model_parallel_size") or 1 for kind in ("tensor", "pipeline")
        )
        chunks = sum(bool(re.fullmatch(r"model\d*", key)) for key in first)
        self.split = MegatronSplit(*parallel_dims, chunks)  # type: ignore[call-arg]
        self._opened = functools.lru_cache(1)(self._open)
        self._bytes_read = 0
        self.places: dict[str, _Place] = {}
        self.layers = 0
        for pipeline_rank, chunk in self.split.chunks():
            self._find_places(pipeline_rank, chunk)

    def shards(self, place: _Place) -> list[Tensor]:
        ranks, size = self._opened(place.pipeline_rank, place.chunk)
        shards = [rank[place.key] for rank in ranks]
        self._bytes_read += sum(shard.nbytes for shard in shards)
        if self._bytes_read > max(size // _MAPPINGS, _LEAST_MAPPED_BYTES):
            self._opened.cache_clear()
            self._bytes_read = 0
        return shards

    def _open(self, pipeline_rank: int, chunk: str) -> tuple[list[dict[str, Tensor]], int]:
        """Each tensor-parallel rank's part of a chunk, and their size in bytes."""
        ranks = [self._tensors(pipeline_rank, chunk, rank) for rank in range(self.split.tensor)]
        return ranks, sum(tensor.nbytes for rank in ranks for tensor in rank.values())

    def _tensors(self, pipeline_rank: int, chunk: str, rank: int) -> dict[str, Tensor]:
        return dict(
            _flattened(_load(self.split.file(self.iteration, pipeline_rank, rank)).get(chunk, {}))
        )

    def _find_places(self, pipeline_rank: int, chunk: str) -> None:
        """Layers are numbered anew in each chunk."""
        keys, first = set(self._tensors(pipeline_rank, chunk, 0)), self.layers
        for name, spellings in layout.OUTER_WEIGHTS.items():
            for key in keys & set(spellings):
                self.places.setdefault(name, _Place(pipeline_rank, chunk, key))
            keys -= set(spellings)
        for key in sorted(keys - {layout.TIED_COPY}, key=_numbered):
            number, part, field = _parse(key, self.iteration)
            self.layers = max(self.layers, first + number + 1)
            for index, member in enumerate(part.members):
                name = f"model.layers.{first + number}.{member}.{field}"
                self.places[name] = _Place(pipeline_rank, chunk, key, part, index)
        if EMBEDDING not in self.places:
            raise InputError(f"{self.iteration} has no embedding. Give a whole GPT checkpoint.")


def _load(file: Path) -> dict[str, Any]:
    try:
        is_zip = zipfile.is_zipfile(file)
        named = torch.serialization.get_unsafe_globals_in_checkpoint(file) if is_zip else []
        stand_ins: list[Any] = [
            (_Placeholder, name) for name in named if name != "argparse.Namespace"
        ]
        with torch.serialization.safe_globals([argparse.Namespace, *stand_ins]):
            return dict(torch.load(file, "cpu", weights_only=True, mmap=is_zip))
    except FileNotFoundError:
        raise InputError(f"{file} is missing. Copy every rank's folder.") from None
    except Exception as error:  # zip and pickle share no base class
        cause = "it asks to run code" if "Weights only" in str(error) else first_line(error)
        raise InputError(f"Cannot read {file}: {cause}. Copy it again.") from None


def _flattened(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        elif isinstance(value, Tensor) and not key.endswith(("_extra_state", "inv_freq")):
            yield prefix + key, value


def _numbered(key: str) -> tuple[int, str]:
    return int(found[1]) if (found := re.search(r"\.(\d+)\.", key)) else -1, key


def _parse(key: str, iteration: Path) -> tuple[int, LayerModule, str]:
    starts = "|".join(map(re.escape, layout.LAYER_PREFIXES))
    if found := re.fullmatch(rf"(?:{starts})(\d+)\.(.+)(weight|bias)", key):
        for part in layout.LAYER_MODULES:
            is_known = found[2] in part.current + part.legacy
            if is_known and not (part.split is None and found[3] == "bias"):
                return int(found[1]), part, found[3]
    raise InputError(
        f"{iteration} has a weight {key}, and only Llama- and Qwen2-shaped models are converted."
    )


def _check_whole(iteration: Path, files: _Files, config: Any) -> None:
    layers = max(config.num_hidden_layers, files.layers)
    wanted = layout.required_weights(layers, config.tie_word_embeddings)
    if missing := [name for name in wanted if name not in files.places]:
        raise InputError(f"{iteration} lacks {missing[0]}. Give a whole checkpoint.")
    if files.layers != config.num_hidden_layers:
        raise InputError(f"{iteration} has {files.layers} layers, and its arguments say otherwise.")
