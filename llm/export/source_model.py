"""The float model to quantize. It is read one layer at a time, with any adapter merged in."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from llm.arguments import ModelArgument
from llm.arguments.commands.merge import MergeArgument
from llm.arguments.commands.quantize import SOURCE_FIELDS
from llm.checkpoint.merging import Merger, saved_generation_config
from llm.families import ModelSpec, spec_of
from llm.modeling import structure
from llm.modeling.loading import pretrained
from llm.modeling.loading.base_weights import BaseWeights
from llm.modeling.loading.quantized import check_mergeable, pop_scheme
from llm.modeling.loading.weight_reader import WeightReader, check_complete, take_tensor
from quantization.plan import LayerPlan


class SourceModel:
    """Building one reads none of the base model's weights. The export is saved with `config`."""

    def __init__(self, args: ModelArgument, device: str, skip: Iterable[str]) -> None:
        self.args, self.merger = args, None
        if args.lora_path:
            given = {name: getattr(args, name) for name in SOURCE_FIELDS if args.is_set(name)}
            if "weight_quantize_algo" in given:
                given["weight_quantize_algo"] = args.weight_quantize_algo or "none"
            self.merger = Merger(MergeArgument(**given, device=device, save_dtype="float32"))
            args.model_name_or_path = self.merger.args.model_name_or_path
            self.config, self.scheme = self.merger.adapted.config, self.merger.scheme
            self.dtype, self._plain = self.merger.source_dtype, self.merger.plain
        else:
            self.config = pretrained.load_config(args)
            self.scheme, self.dtype = pop_scheme(self.config), self.config.dtype or torch.float32
            check_mergeable(self.scheme, pretrained.model_name(args))
            self._plain = self._build()

        model = self._build()
        model.tie_weights()
        self.config.architectures = [type(model).__name__]
        self._names = list(model.state_dict())
        self.parameters = sum(weight.numel() for weight in model.parameters())
        self.embedding, self.head = (
            f"{name}.weight" for name in structure.embedding_and_head_names(model)
        )
        self.is_tied = structure.is_tied(model)
        spec = spec_of(self.config) or ModelSpec()
        self.plan = LayerPlan(
            model,
            structure.decoder_layers(model, "Quantizing"),
            spec.quant_mappings(self.config),
            spec.norm_offset,
            list(skip),
        )
        self._reader: WeightReader | None = None
        # The export stores these samples, so that an adapter can recognize it as its base.
        self.weights = BaseWeights()

    def read(self, number: int | None) -> dict[str, Tensor]:
        """One decoder layer's weights in fp32. With None: all other weights, except a tied head."""
        name, stack = pretrained.model_name(self.args), f"{self.plan.stack}."
        reader = self._reader = self._reader or pretrained.open_weights(self.args, self.scheme)
        if number is None:
            inner = (self._keys(reader, each) for each in range(len(self.plan.layers)))
            keys = set(reader.layers).difference(*inner)
            wanted = {key for key in self._names if not key.startswith(stack)}
        else:
            keys = self._keys(reader, number)
            wanted = {key for key in self._names if key.startswith(f"{stack}{number}.")}

        with pretrained.explaining_load_errors("model_name_or_path", name):
            filled = reader.fill(self._plain, keys)
            if self.merger:
                tensors = {k: v for layer in self.merger.merged(filled) for k, v in layer.items()}
            else:
                tensors = {key: take_tensor(self._plain, key) for names in filled for key in names}
        if number is None and self.is_tied:
            wanted -= self._settle_tie(tensors)
        check_complete(name, sorted(wanted - tensors.keys()))
        if not self.scheme:
            self.weights.observe_all(tensors.items())
        return tensors

    def generation_config(self) -> Any:
        return saved_generation_config(self.args) or self.plan.model.generation_config

    def _settle_tie(self, tensors: dict[str, Tensor]) -> set[str]:
        """Files may hold one tied weight or both. Returns the head's name, unless they differ."""
        head = tensors.pop(self.head, None)
        if head is not None and not torch.equal(tensors.setdefault(self.embedding, head), head):
            tensors[self.head] = head
            structure.untie(self.config)
        return {self.head} - tensors.keys()

    def _keys(self, reader: WeightReader, number: int) -> set[str]:
        """The reader's keys for a decoder layer, under its name in the model or in the files."""
        prefixes = self.plan.layer_names(number)
        return {key for key in reader.layers if any(f".{p}".endswith(f".{key}") for p in prefixes)}

    def _build(self) -> Any:
        return pretrained.build_empty(self.args, copy.deepcopy(self.config), torch.float32)
