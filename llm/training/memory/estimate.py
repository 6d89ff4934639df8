"""Estimates a training run's peak memory from the model's shapes, without its weights."""

from collections.abc import Sequence
from typing import Any

import psutil
from torch import Tensor

from llm.arguments import TrainingArguments
from llm.arguments.methods import saves_memory
from llm.data.batching.batches import Batch, Step
from llm.modeling.lm_head import CPU_CHUNK, DEVICE_CHUNK
from llm.modeling.runner import Runner
from llm.modeling.structure import decoder_layers, output_head
from llm.modeling.tuners.layer_schedule import idle_weights
from llm.parallel.plan import ParallelPlan
from llm.training.optim.setup import galore_weights
from quantization.architectures import largest_size

# The values that an optimizer keeps for each trained parameter. Adam keeps 2.
_STATES = {"sgd": 0, "adafactor": 0, "lion": 1, "ademamix": 3}
_STATES |= dict.fromkeys(("rmsprop", "adagrad", "muon", "apollo"), 1)
# Freed temporaries leave holes between the kept tensors. Measured under glibc.
_CPU_SLACK = 0.38
_GATHERED = "gathered weights"


def estimate_memory(
    plan: ParallelPlan, runner: Runner, steps: Sequence[Step], on_cpu: bool
) -> dict[str, int]:
    """Peak bytes by purpose, on the fullest rank and for the largest of these steps."""
    args, each = plan.args, []
    low_rank = galore_weights(runner.model, args) if args.use_galore else []
    for stage in range(plan.parallel_dims.pipeline):
        parts = static_bytes(plan, runner, stage, low_rank)
        if plan.parallel_dims.offload and not on_cpu:
            parts |= dict.fromkeys(("weights", "gradients", "optimizer"), 0)
        parts["activations"] = max(map(_Activations(plan, runner, on_cpu, stage).step_bytes, steps))
        each.append({name: size for name, size in parts.items() if size or name != _GATHERED})
    parts = max(each, key=lambda parts: sum(parts.values()))
    if args.galore_optim_per_parameter and args.gradient_accumulation_steps == args.processes == 1:
        parts["gradients"] -= sum(sorted(weight.nbytes for weight in low_rank)[:-1])
    if on_cpu:
        parts["the allocator's gaps"] = round(_slack(plan) * parts["activations"])
        parts["Python and libraries"] = psutil.Process().memory_info().rss
    return parts


def activation_bytes(plan: ParallelPlan, runner: Runner, step: Step, on_cpu: bool) -> int:
    """The bytes of a training step's activations, on the fullest rank."""
    stages = range(plan.parallel_dims.pipeline)
    size = max(_Activations(plan, runner, on_cpu, stage).step_bytes(step) for stage in stages)
    return round(size * (1 + _slack(plan))) if on_cpu else size


def scoring_bytes(plan: ParallelPlan, runner: Runner, step: Step, on_cpu: bool) -> int:
    """The same without gradients, so that only one layer's activations are alive."""
    shape = _Activations(plan, runner, on_cpu, plan.parallel_dims.pipeline - 1)
    shape.own_layers, shape.runs = 0, []
    return shape.step_bytes(step)


def _slack(plan: ParallelPlan) -> float:
    return 0 if saves_memory(plan.model_args, plan.args) else _CPU_SLACK


def tokens_that_fit(plan: ParallelPlan, runner: Runner, free: int) -> int:
    """How many tokens a flat micro-batch can have on a GPU with `free` bytes left."""
    held, shape = static_bytes(plan, runner), _Activations(plan, runner, on_cpu=False, stage=0)
    room = free - held["gradients"] - held["optimizer"] - shape.loss_bytes(DEVICE_CHUNK)
    # At worst, each token's keys and values are copied once more, as an ancestor's.
    return max(room, 0) // shape.kept_bytes(tokens=1, core=2 * shape.keys)


def static_bytes(
    plan: ParallelPlan, runner: Runner, stage: int = 0, low_rank: Sequence[Tensor] = ()
) -> dict[str, int]:
    """The weights, gradients and optimizer state on a rank of this pipeline stage."""
    parallel_dims, size = plan.parallel_dims, runner.precision.compute.itemsize
    names = {weight: name for name, weight in plan.model.named_parameters()}
    modules = [m for chunk in plan.chunks_on(stage) for m in plan.modules_of(chunk)] or [plan.model]
    numbers = {
        weight: weight.numel()
        // (1 if plan.split_dim(names[weight]) is None else parallel_dims.tensor)
        for module in modules
        for weight in module.parameters()
    }
    idle = idle_weights(plan.model, plan.model_args) if plan.model_args.switches_layers else ()
    trained = {w: count for w, count in numbers.items() if w.requires_grad and w not in idle}
    parts = {
        "weights": sum(count * weight.itemsize for weight, count in numbers.items()),
        "gradients": sum(count * weight.itemsize for weight, count in trained.items()),
        "optimizer": _optimizer_bytes(plan.args, trained, low_rank),
    }
    if (
        not parallel_dims.zero_stage
    ):  # autocast keeps a 16-bit copy of each wider weight that is not fused
        recast = runner.recast_weights()
        wider = (n for w, n in numbers.items() if w.itemsize > size and w not in recast)
        parts["weights"] += size * sum(wider)
        return parts
    parts = {name: count // parallel_dims.data_shards for name, count in parts.items()}
    # The embedding and the head stay gathered; so do the layer that runs, and the next.
    layers = [set(layer.parameters()) for layer in decoder_layers(plan.core, "")]
    in_use = numbers.keys() - set().union(*layers[2:])
    stage = 1 if parallel_dims.pipeline > 1 else parallel_dims.zero_stage
    parts[_GATHERED] = size * sum(numbers[w] for w in (in_use if stage == 3 else numbers))
    whole_gradients = 4 * sum(trained.get(w, 0) for w in (trained if stage == 1 else in_use))
    if stage == 1:  # each is sharded only as it is freed
        parts["gradients"] = 0
    return parts | {"whole gradients": whole_gradients}


def _optimizer_bytes(
    args: TrainingArguments, trained: dict[Tensor, int], low_rank: Sequence[Tensor]
) -> int:
    optim, covered, total = args.optim or "", set(low_rank), 0
    states = next((count for name, count in _STATES.items() if name in optim), 2)
    for weight, numbers in trained.items():
        if weight in covered:  # GaLore's basis, its low-rank tensor, and that tensor's gradient
            short, long = sorted(weight.shape[-2:])
            numbers = numbers // short * args.galore_rank
            total += (numbers * short // long + 2 * numbers) * weight.itemsize
        total += numbers * states * (1 if "8bit" in optim else weight.itemsize)
    return total


class _Activations:
    """What a transformer keeps for its backward pass, counted as for a Llama-like layer."""

    def __init__(self, plan: ParallelPlan, runner: Runner, on_cpu: bool, stage: int) -> None:
        self.plan, self.runner, self.on_cpu, self.stage = plan, runner, on_cpu, stage
        tensor = plan.parallel_dims.tensor
        config = runner.config
        self.size = runner.precision.compute.itemsize
        self.width, self.layers = config.hidden_size, config.num_hidden_layers
        self.own_layers, self.runs = self.layers, runner.recompute.runs if runner.recompute else []
        if plan.parallel_dims.pipeline > 1:
            layers = decoder_layers(plan.core, "")
            own = {layers[number] for chunk in plan.chunks_on(stage).values() for number in chunk}
            self.own_layers, self.runs = len(own), [run for run in self.runs if run[0] in own]
        self.heads = _first_int(config, "num_attention_heads") or 1
        head = _first_int(config, "head_dim") or self.width // self.heads
        self.keys = (_first_int(config, "num_key_value_heads") or self.heads) * head // tensor
        self.heads //= tensor
        self.queries = self.heads * head
        # The width of the hidden states between blocks, on this rank.
        self.kept_width = self.width // tensor if plan.sequence_parallel else self.width
        inner = _first_int(
            config, "moe_intermediate_size", "intermediate_size", "ffn_dim", "n_inner"
        )
        inner = (inner or 4 * self.width) * (_first_int(config, "num_experts_per_tok") or 1)
        adapters = [w for n, w in runner.model.named_parameters() if "lora_A" in n]
        ranks = sum(len(weight) for weight in adapters) // self.layers
        with_dropout = adapters if runner.sharing_blocked_by == "Dropout" else []
        dropped = sum(weight.shape[-1] for weight in with_dropout) // self.layers
        # Two norms' inputs and outputs; attention's inputs and output; the gated MLP's two or four.
        self.has_cpp_kernels = runner.kernels.name == "c++"
        self.attention = (2 if self.has_cpp_kernels else 3) * self.queries + 2 * self.keys
        self.per_token = 2 * (self.kept_width + self.width) + self.attention + ranks + 2 * dropped
        self.per_token += (2 if runner.has_fused_gates else 4) * inner // tensor
        if "use_fused_rms_norm" in runner.unfused:
            self.per_token += 2 * self.width
        elif runner.kernels.has_cheap_norm and not with_dropout and tensor == 1:
            self.per_token -= 2 * self.width

    def step_bytes(self, step: Step) -> int:
        stem = self._layers_bytes(step.shared_prefix[1]) if step.shared_prefix else 0
        sizes = (self._layers_bytes(b) + self._loss_bytes(b) for b in step.batches)
        return stem + max(sizes, default=0)

    def _layers_bytes(self, batch: Batch) -> int:
        tokens = batch.input_ids.numel()
        core = 0
        if layout := batch.layout:  # a prefix's keys are copied, and a shallow tree's may be
            seen = layout.past + layout.length if layout.past else 0
            if not self.on_cpu and layout.may_keep_copies():
                pairs = zip(layout.seen_lengths(), layout.segments, strict=True)
                seen += sum(length for length, segment in pairs if length > segment.length)
            core += 2 * self.keys * seen
            is_tree = sum(layout.seen_lengths()) > tokens
            if self.on_cpu and is_tree and not self.has_cpp_kernels:  # it keeps one output, not two
                core -= tokens * self.queries
        elif self.runner.describe()["attention"] == "eager":
            core += 2 * self.heads * tokens * batch.input_ids.shape[1]
        return self.kept_bytes(tokens, core)

    def kept_bytes(self, tokens: int, core: int) -> int:
        """The activations of so many tokens. Each layer's attention keeps `core` further values."""
        layer = tokens * self.per_token + core
        kept, transient = layer * self.own_layers, layer  # the backward pass needs one more layer's
        if (recompute := self.runner.recompute) and (runs := list(map(len, self.runs))):
            freed = {"full": layer, "full_attn": core + tokens * self.attention, "core_attn": core}
            kept -= freed[recompute.granularity] * sum(runs)
            kept += len(runs) * tokens * self.kept_width * (recompute.granularity == "full")
            transient += freed[recompute.granularity] * max(runs)  # recomputed one run at a time
        if (stages := self.plan.parallel_dims.pipeline) > 1:
            # The chunks that 1F1B has run forward and not yet back, and its buffers for all.
            count, virtual = self.plan.args.gradient_accumulation_steps, self.plan.virtual
            ahead = (stages - self.stage - 1) * min(virtual, 2) + (virtual - 1) * stages + 1
            kept = kept * min(ahead, count * virtual) // virtual
            stored = self.runner.core.get_input_embeddings().weight.itemsize
            wider = 1 if self.plan.parallel_dims.zero_stage else stored // self.size
            transient += 2 * count * virtual * tokens * self.kept_width * wider
        return self.size * (kept + transient)

    def _loss_bytes(self, batch: Batch) -> int:
        parallel_dims = self.plan.parallel_dims
        if self.stage < parallel_dims.pipeline - 1:
            return 0
        vocabulary = self.runner.head().vocab_size // parallel_dims.tensor
        logits = len(batch.targets) * vocabulary
        if self.runner.gives_logits:
            return 2 * self.size * batch.input_ids.numel() * vocabulary + 3 * 4 * logits
        return self.loss_bytes(logits)

    def loss_bytes(self, logits: int) -> int:
        head, parallel_dims = (
            output_head(self.runner.core).weight,
            self.plan.parallel_dims,
        )
        # Logits, and under autocast their fp32 copy; a trained head's gradient, and each chunk's.
        chunk = min(logits, CPU_CHUNK if self.on_cpu else DEVICE_CHUNK)
        return 2 * 4 * chunk + 2 * head.nbytes // parallel_dims.tensor * head.requires_grad


def _first_int(config: Any, *names: str) -> int:
    values = (largest_size(config, name) for name in names)
    return next((value for value in values if isinstance(value, int)), 0)
