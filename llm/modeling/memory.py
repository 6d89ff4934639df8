"""Estimates a training run's peak memory from the model's shapes, without its weights."""

from collections.abc import Iterable, Sequence
from typing import Any

import psutil
import torch
from torch import Tensor

from llm.arguments import ModelArgument, TrainingArguments
from llm.arguments.methods import saves_memory
from llm.arguments.training import world_size
from llm.data.batches import Batch, Step
from llm.modeling.loading import origin_of
from llm.modeling.loss import CPU_CHUNK, DEVICE_CHUNK
from llm.modeling.runner import Runner

# Numbers that an optimizer keeps for each trained one.
_STATES = {"sgd": 0, "adafactor": 0, "lion": 1}
# Freed temporaries leave holes between the kept tensors. Measured under glibc.
_CPU_SLACK = 0.38


def estimate_memory(
    runner: Runner,
    args: TrainingArguments,
    steps: Iterable[Step],
    on_cpu: bool,
    low_rank: Sequence[Tensor],
) -> dict[str, int]:
    """Bytes by purpose, for the largest of these steps. `low_rank` are GaLore's weights."""
    weights = list(runner.model.parameters())
    trained = sum(weight.nbytes for weight in weights if weight.requires_grad)
    shape = _Shape(runner, on_cpu)
    parts = {
        "weights": sum(weight.nbytes for weight in weights),
        "gradients": trained,
        "optimizer": _optimizer_bytes(args, weights, low_rank),
        "activations": max(map(shape.step_bytes, steps)),
    }
    # Autocast keeps a 16-bit copy of each wider weight for the backward pass.
    parts["weights"] += sum(w.numel() * shape.size for w in weights if w.itemsize > shape.size)
    if args.galore_optim_per_parameter and args.gradient_accumulation_steps == world_size() == 1:
        parts["gradients"] -= sum(sorted(weight.nbytes for weight in low_rank)[:-1])
    if on_cpu:
        slack = (
            0 if saves_memory(origin_of(runner.model).args or ModelArgument(), args) else _CPU_SLACK
        )
        parts["the allocator's gaps"] = round(slack * parts["activations"])
        parts["Python and libraries"] = psutil.Process().memory_info().rss
    return parts


def _optimizer_bytes(
    args: TrainingArguments, weights: Sequence[Tensor], low_rank: Sequence[Tensor]
) -> int:
    optim, covered, total = args.optim or "", set(low_rank), 0
    states = next((count for name, count in _STATES.items() if name in optim), 2)
    for weight in (weight for weight in weights if weight.requires_grad):
        numbers = weight.numel()
        if weight in covered:  # its basis, its stand-in, and that one's gradient
            short, long = sorted(weight.shape[-2:])
            numbers = numbers // short * args.galore_rank
            total += (numbers * short // long + 2 * numbers) * weight.itemsize
        total += numbers * states * (1 if "8bit" in optim else weight.itemsize)
    return total


class _Shape:
    """What a transformer keeps for its backward pass, counted as for a Llama-like layer."""

    def __init__(self, runner: Runner, on_cpu: bool) -> None:
        self.runner, self.on_cpu = runner, on_cpu
        config = runner.config
        self.size = runner.precision.compute.itemsize
        self.width, self.layers = config.hidden_size, config.num_hidden_layers
        self.heads = _first(config, "num_attention_heads") or 1
        head = _first(config, "head_dim") or self.width // self.heads
        self.keys = (_first(config, "num_key_value_heads") or self.heads) * head
        inner = _first(config, "moe_intermediate_size", "intermediate_size", "ffn_dim", "n_inner")
        inner = (inner or 4 * self.width) * (_first(config, "num_experts_per_tok") or 1)
        adapters = [w for n, w in runner.model.named_parameters() if "lora_A" in n]
        ranks = sum(len(weight) for weight in adapters) // self.layers
        has_dropout = runner.unshared_by == "Dropout"
        dropped = sum(weight.shape[-1] for weight in adapters) // self.layers * has_dropout
        # Two norms' inputs and outputs; attention's inputs and output; the gated MLP's four.
        self.attention = 3 * self.heads * head + 2 * self.keys
        self.per_token = 4 * self.width + self.attention + 4 * inner + ranks + 2 * dropped
        if "use_fused_rms_norm" in runner.unfused:
            self.per_token += 2 * self.width

    def step_bytes(self, step: Step) -> int:
        stem = self._layers_bytes(step.stem[1]) if step.stem else 0
        return stem + max(self._layers_bytes(b) + self._loss_bytes(b) for b in step.batches)

    def _layers_bytes(self, batch: Batch) -> int:
        tokens = batch.input_ids.numel()
        core = 0
        if layout := batch.layout:  # each segment has its own copy of its ancestors' keys
            for segment in layout.segments:
                if past := layout.past + sum(layout.segments[i].length for i in segment.ancestors):
                    core += 2 * self.keys * (past + segment.length)
        elif self.runner.describe()["attention"] == "eager":
            core += 2 * self.heads * tokens * batch.input_ids.shape[1]
        layer = tokens * self.per_token + core
        kept = layer * (self.layers + 1)  # one more for the backward pass's own
        if (recompute := self.runner.recompute) and (runs := list(map(len, recompute.runs))):
            freed = {"full": layer, "full_attn": core + tokens * self.attention, "core_attn": core}
            # One run at a time is back in memory.
            kept -= freed[recompute.granularity] * (sum(runs) - max(runs))
            kept += len(runs) * tokens * self.width * (recompute.granularity == "full")
        return self.size * kept

    def _loss_bytes(self, batch: Batch) -> int:
        vocabulary = self.runner.config.vocab_size
        logits = len(batch.targets) * vocabulary
        if self.runner.family is None:
            return 2 * self.size * batch.input_ids.numel() * vocabulary + 3 * 4 * logits
        head = self.runner.core.get_output_embeddings().weight
        # Logits, their softmax and its gradient; a trained head's gradient, and each chunk's.
        chunk = min(logits, CPU_CHUNK if self.on_cpu else DEVICE_CHUNK)
        return 4 * torch.float32.itemsize * chunk + 2 * head.nbytes * head.requires_grad


def _first(config: Any, *names: str) -> int:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int)), 0)
