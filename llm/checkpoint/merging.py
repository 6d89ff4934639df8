"""Merges an adapter into its base model one layer at a time, with PEFT's own arithmetic."""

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

from llm.arguments import ModelArgument
from llm.arguments.commands.merge import MergeArgument
from llm.checkpoint.bitsandbytes_export import BitsAndBytesExport
from llm.checkpoint.weights import save_config
from llm.errors import InputError
from llm.modeling import structure
from llm.modeling.devices import choose_device
from llm.modeling.hub.download import fetch
from llm.modeling.loading import pretrained, vocabulary
from llm.modeling.loading.base_changes import BaseChanges
from llm.modeling.loading.base_weights import BaseWeights
from llm.modeling.loading.quantized import check_mergeable, pop_scheme, without_second_quantization
from llm.modeling.loading.saved_adapter import SavedAdapter, base_name
from llm.modeling.loading.source_extras import SourceExtras
from llm.modeling.loading.weight_reader import WeightReader, check_complete, take_tensor
from llm.modeling.precision import dtype_name
from llm.modeling.reward_model import SCORE, is_reward_config, make_reward_config
from llm.modeling.stochastic_rounding import (
    MAX_LOST_SHARE,
    round_stochastically,
    wider_dtype_warning,
)
from llm.modeling.tuners.qlora import quantizable_layers
from llm.outputs.inputs import locate_base
from llm.weight_formats.shards import SHARD_SIZE, in_file_layout, write_shards

_META = torch.device("meta")
# If rounding to nearest would undo more than this share of an update, it rounds stochastically.
_LOST_BY_NEAREST = 0.005


class Merger:
    """Building one checks that the adapter fits the base, without reading the base's weights."""

    def __init__(self, args: MergeArgument, dtype: torch.dtype | None = None) -> None:
        """`dtype` replaces the base's dtype if `save_dtype` is `auto`."""
        self.args, self.device = args, choose_device(args.device)
        adapter = _open_adapter(args) if args.lora_path else None
        self.changes = (adapter.changes if adapter else BaseChanges()).overridden_by(args)
        config = pretrained.load_config(args.to_model_args())
        self.scheme = pop_scheme(config)
        self.changes = without_second_quantization(self.changes, self.scheme)
        check_mergeable(self.scheme, args.model_name_or_path or "")
        config.update(self.changes.config)
        if adapter and adapter.is_reward_model:
            make_reward_config(config)
        self.is_reward_model = is_reward_config(config)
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
        self.embedding_and_head = [
            f"{name}.weight" for name in structure.embedding_and_head_names(self.plain)
        ]
        name = args.model_name_or_path or ""
        self.base = adapter.base_check(name) if adapter else BaseWeights()
        if self.scheme:
            self.base.compare_as_quantized(self.plain, fetch(name, args, weights=False))
        self.fallbacks = list(adapter.other_base_warnings(name, self.base)) if adapter else []
        self.is_tied = structure.is_tied(self.plain)
        self.quantized_layers = (
            quantizable_layers(self.plain, self.changes.packing) if self.changes.packing else {}
        )
        if adapter:
            adapter.adopt_names(self.adapted)
        with _META:
            vocabulary.grow_embeddings(self.adapted, adapter.rows(self.adapted) if adapter else 0)
        self.modules = dict(self.adapted.named_modules())
        weights = adapter.weights if adapter else {}
        self.adapter_tensors = {base_name(key): tensor for key, tensor in weights.items()}
        self.shapes = {name: tensor.shape for name, tensor in self.adapted.state_dict().items()}
        self._fill_with_placeholders()
        if adapter:
            adapter.attach(self.adapted, trainable=False)
        self.tuners: dict[nn.Module, list[Any]] = defaultdict(list)
        for layer in self.adapted.modules():
            if isinstance(layer, BaseTunerLayer):
                self.tuners[layer.get_base_layer()].append(layer)
        # Files hold a tied weight once. It stays tied unless the adapter changes one of its uses.
        self.optional = {self.embedding_and_head[1]} if self.is_tied else set()
        for name in self.plain.all_tied_weights_keys.keys() - self.optional:
            if self.modules[name.rpartition(".")[0]] in self.tuners:
                raise InputError(
                    "The adapter cannot be merged, because this model's layers share "
                    f"{name}, and it changes each use differently. Use it unmerged."
                )
            self.optional.add(name)
        self.extras = SourceExtras()
        self.export = (
            BitsAndBytesExport(self.plain, args, self.device) if args.quantize_to else None
        )
        self.fallbacks += self.export.warnings() if self.export else ()
        # Sums over all weights: the squared norms of the adapter's update and of the rounding
        # error, and their dot product, which is how much of the update the rounding undoes.
        self.update = self.rounding = self.lost = 0.0

    def write(self, folder: Path) -> dict[str, float]:
        """Writes the weights and the config, and returns the figures for the record."""
        name = pretrained.model_name(self.args.to_model_args())
        reader = pretrained.open_weights(self.args.to_model_args(), self.scheme)
        limit = min(max(file.stat().st_size for file in reader.files), SHARD_SIZE)
        limit = round(self.args.max_shard_size * 1e9) if self.args.max_shard_size else limit
        if not self.is_reward_model:  # a language model's own head would count as an extra
            self.extras = SourceExtras.find(self.args.to_model_args(), reader, self.plain)
        shards = write_shards(self._tensors(reader, name), folder, limit)
        self.adapted.config.architectures = [type(self.plain).__name__]
        if self.export:
            self.adapted.config.quantization_config = self.export.config(self.dtype)
        save_config(self.adapted.config, self.dtype, folder)
        return {
            "shards": shards,
            "update_norm": math.sqrt(self.update),
            "rounding_share": math.sqrt(self.rounding / (self.update or math.inf)),
            "lost_share": self.lost / (self.update or math.inf),
        }

    def merged(self, filled: Iterable[list[str]]) -> Iterator[dict[str, Tensor]]:
        """Merges each layer that a reader has put into `plain`. A tied embedding comes last."""
        embedding, head = self.embedding_and_head
        tied = {embedding, head} if self.is_tied else set()
        tied_weights: dict[str, Tensor] = {}
        for names in filled:
            layer = self._take(names)
            tied_weights |= {name: layer.pop(name) for name in tied & layer.keys()}
            yield self._merged(layer)
        if tied_weights:  # an adapter may treat the two uses of one matrix differently
            either = next(iter(tied_weights.values()))
            tied_weights = self._merged(
                {name: tied_weights.get(name, either) for name in (embedding, head)}
            )
            if torch.equal(tied_weights[embedding], tied_weights[head]):
                del tied_weights[head]
            else:
                structure.untie(self.adapted.config)
            yield tied_weights

    def _tensors(self, reader: WeightReader, source: str) -> Iterator[tuple[str, Tensor]]:
        missing = set(self.shapes) - self.optional
        with pretrained.explaining_load_errors("model_name_or_path", source):
            for layer in self.merged(pretrained.fill_with_progress(reader, self.plain, "Merging")):
                missing -= layer.keys()
                if self.export:
                    yield from self.export.in_file_layout(layer)
                else:
                    yield from in_file_layout(self.plain, layer)
            yield from self.extras.tensors()
        if (score := f"{SCORE}.weight") in missing & self.adapter_tensors.keys():
            missing.remove(score)
            yield score, self.adapter_tensors[score].to(self.dtype)
        check_complete(source, sorted(missing))

    def _take(self, names: list[str]) -> dict[str, Tensor]:
        """Takes a layer out of `plain`. If training quantized it, so does this."""
        layer = {}
        for name in names:
            path, _, field = name.rpartition(".")
            module = self.plain.get_submodule(path)
            self.base.observe(name, getattr(module, field))
            if self.changes.packing and path in self.quantized_layers and field == "weight":
                rounded = self.changes.packing.pack(module.to(self.device), torch.float32).weight
                module.weight.data = rounded.T if isinstance(module, Conv1D) else rounded
            layer[name] = take_tensor(self.plain, name).cpu()
        return layer

    def _merged(self, layer: dict[str, Tensor]) -> dict[str, Tensor]:
        by_module: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in layer.items():
            path, _, field = name.rpartition(".")
            if tensor.ndim and (more := self.shapes[name][0] - len(tensor)):  # the adapter has them
                tensor = F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, more))
            by_module[path][field] = self.adapter_tensors.get(name, tensor).to(tensor.dtype)
        merged = {}
        for path, before in by_module.items():
            module = self.modules[path]
            for field, exact in self._merge_module(module, before).items():
                name, is_weight = f"{path}.{field}", field in module._parameters
                is_changed = exact is not before[field] or name in self.adapter_tensors
                is_wide = not is_changed and is_stored_wider(exact, self.source_dtype)
                merged[name] = exact.to(
                    self.dtype if is_weight and not is_wide else exact.dtype, copy=True
                )
                if is_weight and not merged[name].isfinite().all():  # a buffer may be a limit
                    raise InputError(
                        f"{name} is not finite in {dtype_name(self.dtype)}. Set save_dtype "
                        "to float32; if that fails too, the adapter or the base is damaged."
                    )
                if is_weight and is_changed:
                    merged[name] = self._rounded(name, exact, merged[name], layer[name])
        return merged

    def _rounded(self, name: str, exact: Tensor, nearest: Tensor, base: Tensor) -> Tensor:
        """Rounds to nearest, which adds the least noise, unless that would undo the update."""
        update = exact.clone()
        update[: len(base)] -= base  # the adapter may have more rows
        size, saved = _dot(update, update), nearest
        self.update += size
        if self.dtype == torch.float32:  # nothing is rounded
            return saved
        if _dot(exact - saved, update) > _LOST_BY_NEAREST * size:
            # The embedding and the head share a seed, so that they stay equal if tied.
            saved = round_stochastically(
                exact, self.dtype, "ends" if name in self.embedding_and_head else name
            )
        error = exact - saved
        self.rounding += _dot(error, error)
        self.lost += _dot(error, update)
        return saved

    @torch.no_grad()
    def _merge_module(self, module: nn.Module, before: dict[str, Tensor]) -> dict[str, Tensor]:
        if module not in self.tuners:
            return before
        placeholders = {
            field: getattr(module, field) for field in before if field in module._parameters
        }
        for field in placeholders:
            setattr(module, field, nn.Parameter(before[field].clone(), requires_grad=False))
        for tuner in self.tuners[module]:
            tuner.merge()
            tuner.merged_adapters.clear()  # or PEFT would skip it when the layer is read again
        after = before | {field: getattr(module, field).detach() for field in placeholders}
        for field, placeholder in placeholders.items():
            setattr(module, field, placeholder)
        return after

    def _fill_with_placeholders(self) -> None:
        """PEFT loads an adapter only onto real weights, so each becomes a view of a single zero."""
        placeholders: dict[Tensor, nn.Parameter] = {}
        weights = list(self.adapted.named_parameters(remove_duplicate=False))
        written = {weight for name, weight in weights if name in self.adapter_tensors}
        for name, weight in weights:
            if weight not in placeholders:
                placeholder = (
                    torch.empty(weight.shape)
                    if weight in written
                    else torch.zeros(()).expand(weight.shape)
                )
                placeholders[weight] = nn.Parameter(placeholder, requires_grad=False)
            path, _, field = name.rpartition(".")
            setattr(self.modules[path], field, placeholders[weight])


def _open_adapter(args: MergeArgument) -> SavedAdapter:
    """Also fills in `model_name_or_path`, if that was left to the adapter."""
    adapter = SavedAdapter("lora_path", args, also=("ADALORA",))
    adapter.check_is_additive("a merge")
    named = adapter.config.base_model_name_or_path or ""
    args.model_name_or_path = args.model_name_or_path or locate_base(adapter.source, named)
    if not args.model_name_or_path:
        raise InputError(f"{adapter.subject} names no base. Set model_name_or_path.")
    return adapter


def write_merged(merger: Merger, folder: Path) -> tuple[dict[str, float], list[str]]:
    """Writes the model, in fp32 if its own dtype loses the update. Returns figures and warnings.

    fp16 is not tried, since without data nothing shows that the model's activations fit in it.
    """
    results, warnings = merger.write(folder), list(merger.base.warnings)
    if merger.export and results["update_norm"]:
        warnings.append("Rounding to 4 bits can undo a small adapter's update. Score the result.")
    if merger.export or abs(results["lost_share"]) <= MAX_LOST_SHARE:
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


def is_stored_wider(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether a model in `dtype` has this vector in fp32, as some have their decay rates."""
    return tensor.ndim < 2 and not torch.equal(tensor.to(dtype).to(tensor.dtype), tensor)


def saved_generation_config(args: ModelArgument) -> Any:
    """The adapter's generation config, or else the base model's, or None if neither has one."""
    of_adapter = args.lora_path and pretrained.read_generation_config("lora_path", args)
    return of_adapter or pretrained.read_generation_config("model_name_or_path", args)


def _dot(a: Tensor, b: Tensor) -> float:
    return (a * b).sum().item()
