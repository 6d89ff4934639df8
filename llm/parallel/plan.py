"""Which layers and which parts of each weight a rank gets. It needs no processes."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer

from llm.arguments import ModelArgument, TrainingArguments
from llm.errors import Faults
from llm.families import ModelSpec
from llm.families.table import model_types, spec_of
from llm.modeling import structure
from llm.modeling.eligibility import turn_dropout_off
from llm.modeling.loading.builder import origin_of
from llm.modeling.precision import Precision
from llm.modeling.reward_model import SCORE
from llm.modeling.runner import Runner
from llm.modeling.tuners.qlora import QuantizedLinear


class ParallelPlan:
    """How a model is split over the ranks. Building one refuses a layout that does not fit."""

    def __init__(self, model: Any, args: TrainingArguments) -> None:
        self.model, self.args, self.parallel_dims = model, args, args.parallel_dims
        self.model_args = origin_of(model).args or ModelArgument()
        self.core = structure.unwrap_peft(model)
        self.spec = spec_of(self.core.config) or ModelSpec()
        self.sequence_parallel = self.parallel_dims.tensor > 1 and self.model_args.sequence_parallel
        self.virtual = self.model_args.virtual_pp_degree if self.parallel_dims.pipeline > 1 else 1
        # The layers of each pipeline chunk, in order. Chunk n is on pipeline rank n % ranks.
        self.chunks: list[range] = []
        if self.parallel_dims.splits_model:
            layers = len(structure.decoder_layers(self.core, self.parallel_dims.cause or ""))
            count = self.parallel_dims.pipeline * self.virtual
            # Rounded up, so the last chunk, which has the loss too, is never the longer.
            ends = [-(-layers * number // count) for number in range(count + 1)]
            self.chunks = list(itertools.starmap(range, itertools.pairwise(ends)))
            Faults(self._faults(layers)).raise_any()

    def runner(self, precision: Precision, device: torch.device | None = None) -> Runner:
        if self.args.turns_dropout_off:
            turn_dropout_off(self.model)
        args, recompute = copy.copy(self.model_args), self.args.recompute
        if self.parallel_dims.pipeline > 1 and args.is_non_default("pp_recompute_interval"):
            recompute &= args.pp_recompute_interval > 0
            args.recompute_num_layers = args.pp_recompute_interval
        borders = [chunk.start for chunk in self.chunks]
        runner = Runner(
            self.model,
            precision,
            self.args.fast_path,
            args,
            recompute,
            borders,
            device,
            tries_unlisted=True,
        )
        runner.allows_shared_prefix = not self.parallel_dims.splits_model
        return runner

    def describe(self) -> Iterator[str]:
        suffix = "; sequence parallel" if self.sequence_parallel else ""
        yield self.parallel_dims.describe() + suffix
        if (stages := self.parallel_dims.pipeline) > 1:
            for stage in range(stages):
                runs = (f"{chunk[0]}-{chunk[-1]}" for chunk in self.chunks_on(stage).values())
                yield f"stage {stage}: layers {', '.join(runs)}"
            count = self.args.gradient_accumulation_steps
            slots = (count + -count % stages) * self.virtual + stages - 1
            idle = 1 - count * self.virtual / slots
            yield f"With {count} micro-batches in a step, a stage is idle {idle:.0%} of the time."

    def chunks_on(self, stage: int) -> dict[int, range]:
        return dict(list(enumerate(self.chunks))[stage :: self.parallel_dims.pipeline])

    def split_dim(self, name: str) -> int | None:
        """The dimension of this weight that tensor ranks split, if any."""
        parts = name.split(".")
        dim = next((self.spec.tp_plan[part] for part in parts if part in self.spec.tp_plan), None)
        # LoRA's factor on the other side is whole, and so is the bias of a sum over ranks.
        is_whole = "lora_A" in parts if dim == 0 else "lora_B" in parts or parts[-1] == "bias"
        return None if is_whole or self.parallel_dims.tensor == 1 else dim

    def is_partial(self, name: str) -> bool:
        """Whether each tensor rank has this whole weight, but only part of its gradient's sum."""
        is_inside = not {"self_attn", "mlp", SCORE}.isdisjoint(name.split("."))
        is_whole = self.parallel_dims.tensor > 1 and self.split_dim(name) is None
        return is_whole and (is_inside or self.sequence_parallel)

    def modules_of(self, chunk: int) -> list[Any]:
        """The modules that a pipeline chunk runs."""
        if len(self.chunks) == 1:
            return [self.model]
        decoder = self.core.get_decoder()
        ends = [decoder.embed_tokens] if chunk == 0 else []
        if chunk == len(self.chunks) - 1:
            ends += [decoder.norm, structure.output_head(self.core)]
        return [*ends, *(decoder.layers[number] for number in self.chunks[chunk])]

    def _faults(self, layers: int) -> Iterator[str]:
        parallel_dims, config = self.parallel_dims, self.core.config
        for name, degree, supports in (
            ("tensor_parallel_degree", parallel_dims.tensor, lambda spec: spec.tp_plan),
            ("pipeline_parallel_degree", parallel_dims.pipeline, lambda spec: spec.pipeline),
        ):
            if degree > 1 and not supports(self.spec):
                yield (
                    f"{name} does not support this {config.model_type} model. It supports "
                    f"{', '.join(model_types(supports))}. Use sharding."
                )
                return
        if parallel_dims.tensor > 1 and config.num_key_value_heads % parallel_dims.tensor:
            yield (
                f"tensor_parallel_degree = {parallel_dims.tensor} does not divide the model's "
                f"{config.num_key_value_heads} key heads. Choose one that does, or use sharding."
            )
        if len(self.chunks) > layers:
            yield (
                f"pipeline_parallel_degree x virtual_pp_degree = {parallel_dims.pipeline} x "
                f"{self.virtual} is more than the model's {layers} layers. Lower one."
            )
        if parallel_dims.pipeline > 1 and getattr(config, "output_router_logits", False):
            yield parallel_dims.refusal(
                "output_router_logits", "the balancing loss spans all layers"
            )
        if parallel_dims.zero_stage and getattr(config, "layerdrop", 0):
            yield parallel_dims.refusal("layerdrop", "ranks would gather different layers")
        is_packed = any(isinstance(module, QuantizedLinear) for module in self.model.modules())
        if is_packed or origin_of(self.model).scheme:
            yield parallel_dims.refusal("A quantized model", "quantized weights cannot be split")
        if isinstance(self.model, PeftModel) and not self._is_plain_lora():
            yield parallel_dims.refusal(
                "This adapter", "it is more than LoRA on the decoder's layers"
            )

    def _is_plain_lora(self) -> bool:
        inside = set(structure.decoder_layers(self.core, "").modules())
        adapted = [module for module in self.model.modules() if isinstance(module, LoraLayer)]
        trained = (name for name, weight in self.model.named_parameters() if weight.requires_grad)
        trained = (name for name in trained if not structure.is_inside_module(name, SCORE))
        # Sharding alone also supports trained embedding rows.
        if self.parallel_dims.tensor * self.parallel_dims.pipeline == 1:
            trained = (name for name in trained if ".trainable_tokens_delta." not in name)
        return (
            self.model.peft_type == "LORA"
            and all(module in inside and not module.lora_variant for module in adapted)
            and all(
                name.split(".")[-3::2] in (["lora_A", "weight"], ["lora_B", "weight"])
                for name in trained
            )
        )


def shard_range(size: int, rank: int, ranks: int) -> range:
    """A rank's part of a dimension, as `torch.chunk`, FSDP and DTensor all cut it."""
    each = -(-size // ranks)
    return range(min(rank * each, size), min((rank + 1) * each, size))
