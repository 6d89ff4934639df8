"""The float model to quantize. It is read one layer at a time, with any adapter merged in."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from llm.arguments import ModelArgument
from llm.arguments.commands.merge import MergeArgument
from llm.arguments.commands.quantize import SOURCE_FIELDS
from llm.checkpoint.merging import Merger, is_stored_wider, saved_generation_config
from llm.errors import InputError
from llm.families import ModelSpec, spec_of
from llm.modeling import structure
from llm.modeling.loading import pretrained
from llm.modeling.loading.base_weights import BaseWeights
from llm.modeling.loading.quantized import check_mergeable, pop_scheme
from llm.modeling.loading.source_extras import SourceExtras
from llm.modeling.loading.weight_reader import WeightReader, check_complete, take_tensor
from llm.modeling.multimodal import is_wrapper, tower_tensors
from llm.modeling.reward_model import is_reward_config, not_a_language_model
from llm.weight_formats.shards import in_file_layout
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
            self._plain = self.build_empty()

        if is_reward_config(self.config):
            raise not_a_language_model(args.lora_path or pretrained.model_name(args))
        model = self.build_empty()
        model.tie_weights()
        self.config.architectures = [type(model).__name__]
        self.towers = set(tower_tensors(model))
        self._names = model.state_dict().keys() - self.towers
        self._tied = model.all_tied_weights_keys.keys()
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
        if shared := [name for name in self._tied if name.startswith(f"{self.plan.stack}.")]:
            raise InputError(
                f"This {self.config.model_type} model's layers share weights, such as {shared[0]}, "
                "so it cannot be quantized a layer at a time. Use it in floats."
            )
        self._reader: WeightReader | None = None
        # For each of the reader's layers, the model's tensors that are in it.
        self._contents: dict[str, set[str]] = {}
        self.extras = SourceExtras()
        # The vectors that the files hold in fp32, though the model's dtype is narrower.
        self.wide_vectors: set[str] = set()
        # The export stores these samples, so that an adapter can recognize it as its base.
        self.weights = BaseWeights()

    def open(self) -> WeightReader:
        """Opens the weights' files, which may download them."""
        if self._reader is None:
            self._reader = reader = pretrained.open_weights(self.args, self.scheme)
            names = reader.model_names(self._plain)
            self._contents = {
                layer: {name for key in keys if (name := names[key])}
                for layer, keys in reader.layers.items()
            }
            self.extras = SourceExtras.find(self.args, reader, self._plain)
            if is_wrapper(self.config):  # its names vary, and vLLM reads only the usual ones
                reader.restore_names_on_saving(self._plain, split_experts=True)
                self.plan.use_names_of(self._plain)
        return self._reader

    def read(self, number: int | None) -> dict[str, Tensor]:
        """One decoder layer's weights in fp32, or with None the other weights that text needs.

        A weight that is tied to another is left out.
        """
        stack = f"{self.plan.stack}."
        if number is None:
            wanted = {name for name in self._names if not name.startswith(stack)}
        else:
            wanted = {name for name in self._names if name.startswith(f"{stack}{number}.")}
        tensors = {name: tensor for layer in self._layers(wanted) for name, tensor in layer.items()}
        if number is None and self.is_tied:
            self._settle_tie(tensors)
        missing = wanted - self._tied - tensors.keys()
        check_complete(pretrained.model_name(self.args), sorted(missing))
        if not self.scheme:
            self.weights.observe_all(tensors.items())
        tuned = self.merger.adapter_tensors if self.merger else {}
        self.wide_vectors.update(
            name
            for name, tensor in tensors.items()
            if name not in tuned and is_stored_wider(tensor, self.dtype)
        )
        return tensors

    def untouched_tensors(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """The towers and the extras, which are not quantized, under their names in the files."""
        weights = dict(self._plain.named_parameters())
        for layer in self._layers(self.towers):
            cast = {
                name: each.to(dtype) if name in weights else each for name, each in layer.items()
            }
            yield from in_file_layout(self.plan.model, cast)
        yield from self.extras.tensors()

    def float_experts(self) -> list[str]:
        """The experts that stay float, as files name them. Readers must be told to skip each."""
        names = in_file_layout(self.plan.model, dict(structure.expert_weights(self.plan.model)))
        return [name.removesuffix(".weight") for name, _ in names if name.endswith(".weight")]

    def generation_config(self) -> Any:
        return saved_generation_config(self.args) or self.plan.model.generation_config

    def _layers(self, wanted: set[str]) -> Iterator[dict[str, Tensor]]:
        """Reads these tensors of the model in fp32, with any adapter merged in."""
        reader = self.open()
        layers = [layer for layer, names in self._contents.items() if names & wanted]
        with pretrained.explaining_load_errors("model_name_or_path", reader.source):
            filled = (
                [n for n in names if n in wanted] for names in reader.fill(self._plain, layers)
            )
            if self.merger:
                yield from self.merger.merged(filled)
            else:
                yield from ({n: take_tensor(self._plain, n) for n in names} for names in filled)

    def _settle_tie(self, tensors: dict[str, Tensor]) -> None:
        """Files may hold either tied weight, or both. If the two differ, the export is untied."""
        head = tensors.pop(self.head, None)
        if head is not None and not torch.equal(tensors.setdefault(self.embedding, head), head):
            tensors[self.head] = head
            structure.untie(self.config)

    def build_empty(self) -> Any:
        config = copy.deepcopy(self.config)
        # An MoE's balancing loss needs all layers in one pass, and only training uses it.
        if getattr(text := config.get_text_config(), "output_router_logits", False):
            text.output_router_logits = False
        return pretrained.build_empty(self.args, config, torch.float32)
