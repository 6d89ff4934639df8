"""Merges an adapter into its base, a layer at a time. The arithmetic is PEFT's own."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

from llm.arguments.commands.merge import MergeArgument
from llm.checkpoint.weights import save_config
from llm.errors import InputError
from llm.modeling import structure
from llm.modeling.devices import choose_device
from llm.modeling.hub.download import fetch, hub_options
from llm.modeling.loading import pretrained, vocabulary
from llm.modeling.loading.quantized import check_mergeable, check_not_quantized_twice, pop_scheme
from llm.modeling.loading.saved_adapter import SavedAdapter, base_name
from llm.modeling.loading.weight_reader import WeightReader, check_complete, take_tensor
from llm.modeling.precision import dtype_name
from llm.modeling.stochastic_rounding import (
    MAX_LOST_SHARE,
    round_stochastically,
    wider_dtype_warning,
)
from llm.modeling.tuners.qlora import quantizable_layers
from llm.weight_formats.shards import SHARD_SIZE, in_file_layout, write_shards

_META = torch.device("meta")
# The share of a weight's update above which it is rounded stochastically.
_LOST_BY_NEAREST = 0.005


class Merger:
    """Building one checks that the adapter fits the base, and reads none of the base's weights."""

    def __init__(self, args: MergeArgument, dtype: torch.dtype | None = None) -> None:
        """`dtype` takes the place of the base's, where `save_dtype` is `auto`."""
        self.args, self.device = args, choose_device(args.device)
        adapter = SavedAdapter("lora_path", args, also=("ADALORA",))
        adapter.check_is_additive("a merge")
        args.model_name_or_path = args.model_name_or_path or adapter.config.base_model_name_or_path
        if not args.model_name_or_path:
            raise InputError(f"{adapter.subject} names no base. Set model_name_or_path.")
        self.changes = adapter.changes.under(args)
        config = pretrained.load_config(args.to_model_args())
        self.scheme = pop_scheme(config)
        check_not_quantized_twice(self.scheme, self.changes.packing)
        check_mergeable(self.scheme, args.model_name_or_path)
        config.update(self.changes.config)
        auto = self.source_dtype = config.dtype or torch.float32
        self.dtype = (
            (dtype or auto) if args.save_dtype == "auto" else getattr(torch, args.save_dtype)
        )

        # The files are read into `plain`. `adapted` holds the adapter, and borrows each layer.
        self.plain, self.adapted = (
            pretrained.build_random(
                args.to_model_args(), copy.deepcopy(config), torch.float32, _META, None
            )
            for _ in range(2)
        )
        self.ends = [f"{name}.weight" for name in structure.embedding_and_head_names(self.plain)]
        self.base = adapter.base_check(args.model_name_or_path)
        if self.scheme:
            source = fetch(args.model_name_or_path, args, weights=False)
            self.base.compare_as_quantized(self.plain, source, **hub_options(args))
        self.fallbacks = list(adapter.other_base_warnings(args.model_name_or_path, self.base))
        self.is_tied = structure.is_tied(self.plain)
        self.packed = (
            quantizable_layers(self.plain, self.changes.packing) if self.changes.packing else {}
        )
        with _META:
            vocabulary.grow_embeddings(self.adapted, adapter.rows(self.adapted))
        self.owners = dict(self.adapted.named_modules())
        self.whole = {base_name(key): tensor for key, tensor in adapter.weights.items()}
        self.shapes = {name: tensor.shape for name, tensor in self.adapted.state_dict().items()}
        self._fill_with_blanks()
        adapter.attach(self.adapted, trainable=False)
        self.tuners: dict[nn.Module, list[Any]] = defaultdict(list)
        for layer in self.adapted.modules():
            if isinstance(layer, BaseTunerLayer):
                self.tuners[layer.get_base_layer()].append(layer)
        # The squared sizes of the adapter's update and of the rounding error, and the product of
        # the two: that is the part of the update which rounding takes back.
        self.update = self.rounding = self.lost = 0.0

    def write(self, folder: Path) -> dict[str, float]:
        """Writes the weights and the config, and returns the figures for the record."""
        name = pretrained.model_name(self.args.to_model_args())
        reader = pretrained.open_weights(self.args.to_model_args(), self.scheme)
        limit = min(max(file.stat().st_size for file in reader.files), SHARD_SIZE)
        limit = round(self.args.max_shard_size * 1e9) if self.args.max_shard_size else limit
        shards = write_shards(self._tensors(reader, name), folder, limit)
        self.adapted.config.architectures = [type(self.plain).__name__]
        save_config(self.adapted.config, self.dtype, folder)
        return {
            "shards": shards,
            "update_norm": math.sqrt(self.update),
            "rounding_share": math.sqrt(self.rounding / (self.update or math.inf)),
            "lost_share": self.lost / (self.update or math.inf),
        }

    def merged(self, filled: Iterable[list[str]]) -> Iterator[dict[str, Tensor]]:
        """Merges the layers that a reader puts into `plain`. Tied ends come last."""
        embedding, head = self.ends
        tied = {embedding, head} if self.is_tied else set()
        ends: dict[str, Tensor] = {}
        for names in filled:
            layer = self._take(names)
            ends |= {name: layer.pop(name) for name in tied & layer.keys()}
            yield self._merged(layer)
        if ends:  # an adapter may treat the two uses of one matrix differently
            either = next(iter(ends.values()))
            ends = self._merged({name: ends.get(name, either) for name in (embedding, head)})
            if torch.equal(ends[embedding], ends[head]):
                del ends[head]
            else:
                structure.untie(self.adapted.config)
            yield ends

    def _tensors(self, reader: WeightReader, source: str) -> Iterator[tuple[str, Tensor]]:
        missing = set(self.shapes) - ({self.ends[1]} if self.is_tied else set())
        with pretrained.explaining_load_errors("model_name_or_path", source):
            for layer in self.merged(pretrained.fill_with_progress(reader, self.plain, "Merging")):
                missing -= layer.keys()
                yield from in_file_layout(self.plain, layer)
        check_complete(source, sorted(missing))

    def _take(self, names: list[str]) -> dict[str, Tensor]:
        """Takes a layer that was just read out of `plain`, as training saw it."""
        layer = {}
        for name in names:
            path, _, field = name.rpartition(".")
            module = self.plain.get_submodule(path)
            self.base.see(name, getattr(module, field))
            if self.changes.packing and path in self.packed and field == "weight":
                rounded = self.changes.packing.pack(module.to(self.device), torch.float32).weight
                module.weight.data = rounded.T if isinstance(module, Conv1D) else rounded
            layer[name] = take_tensor(self.plain, name).cpu()
        return layer

    def _merged(self, layer: dict[str, Tensor]) -> dict[str, Tensor]:
        by_owner: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in layer.items():
            path, _, field = name.rpartition(".")
            if tensor.ndim and (more := self.shapes[name][0] - len(tensor)):  # the adapter has them
                tensor = F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, more))
            by_owner[path][field] = self.whole.get(name, tensor).to(tensor.dtype)
        merged = {}
        for path, before in by_owner.items():
            owner = self.owners[path]
            for field, exact in self._merge_module(owner, before).items():
                name, is_weight = f"{path}.{field}", field in owner._parameters
                merged[name] = exact.to(self.dtype if is_weight else exact.dtype, copy=True)
                if not merged[name].isfinite().all():
                    raise InputError(
                        f"{name} is not finite in {dtype_name(self.dtype)}. Set save_dtype "
                        "to float32; if that fails too, the adapter or the base is damaged."
                    )
                if is_weight and (exact is not before[field] or name in self.whole):
                    merged[name] = self._rounded(name, exact, merged[name], layer[name])
        return merged

    def _rounded(self, name: str, exact: Tensor, nearest: Tensor, base: Tensor) -> Tensor:
        """Rounds to the nearest, which adds the least noise, unless that takes the update back."""
        update = exact.clone()
        update[: len(base)] -= base  # the adapter may have more rows
        size, saved = _dot(update, update), nearest
        if _dot(exact - saved, update) > _LOST_BY_NEAREST * size:
            # One seed for both ends, so that tied ones stay equal.
            saved = round_stochastically(exact, self.dtype, "ends" if name in self.ends else name)
        error = exact - saved
        self.update += size
        self.rounding += _dot(error, error)
        self.lost += _dot(error, update)
        return saved

    @torch.no_grad()
    def _merge_module(self, owner: nn.Module, before: dict[str, Tensor]) -> dict[str, Tensor]:
        if owner not in self.tuners:
            return before
        blanks = {field: getattr(owner, field) for field in before if field in owner._parameters}
        for field in blanks:
            setattr(owner, field, nn.Parameter(before[field].clone(), requires_grad=False))
        for tuner in self.tuners[owner]:
            tuner.merge()
        after = before | {field: getattr(owner, field).detach() for field in blanks}
        for field, blank in blanks.items():
            setattr(owner, field, blank)
        return after

    def _fill_with_blanks(self) -> None:
        """PEFT loads an adapter only onto real weights, so each gets one zero for all places."""
        blanks: dict[Tensor, nn.Parameter] = {}
        weights = list(self.adapted.named_parameters(remove_duplicate=False))
        written = {weight for name, weight in weights if name in self.whole}
        for name, weight in weights:
            if weight not in blanks:
                blank = (
                    torch.empty(weight.shape)
                    if weight in written
                    else torch.zeros(()).expand(weight.shape)
                )
                blanks[weight] = nn.Parameter(blank, requires_grad=False)
            path, _, field = name.rpartition(".")
            setattr(self.owners[path], field, blanks[weight])


def write_merged(merger: Merger, folder: Path) -> tuple[dict[str, float], list[str]]:
    """Writes the model, in fp32 if its own dtype loses the update. Returns figures and warnings.

    fp16 is not tried, since without data nothing shows that the model's activations fit in it.
    """
    results, warnings = merger.write(folder), list(merger.base.warnings)
    if abs(results["lost_share"]) <= MAX_LOST_SHARE:
        return results, warnings
    if merger.args.save_dtype != "auto":
        asked, share = merger.args.save_dtype, abs(results["lost_share"])
        warnings.append(f"save_dtype = {asked} changes the adapter's update by {share:.0%}.")
        return results, warnings
    for file in folder.iterdir():
        file.unlink()
    weights = sum(weight.numel() for weight in merger.plain.parameters())
    warnings.append(wider_dtype_warning(merger.dtype, torch.float32, weights, "adapter's update"))
    return Merger(merger.args, torch.float32).write(folder), warnings


def _dot(a: Tensor, b: Tensor) -> float:
    return (a * b).sum().item()
