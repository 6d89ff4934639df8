"""A run's data, tensor and pipeline parallel sizes, and the methods that they rule out."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass
from typing import Any

from llm.arguments.base import UnusedReasons

ZERO_STAGES = ("stage1", "stage2", "stage3")
_DEGREES = ("tensor_parallel_degree", "pipeline_parallel_degree", "sharding_parallel_degree")
_NEEDS_WEIGHTS = "it is initialized from the whole weights"
_NEEDS_MATRICES = "it works on whole matrices"
# The fields that need the whole model on each rank, and why.
_NEED_WHOLE_MODEL = {
    **dict.fromkeys(
        ("use_dora", "adalora", "peft_method", "weight_quantize_algo"), _NEEDS_MATRICES
    ),
    **dict.fromkeys(("pissa", "olora", "lora_ga", "prefix_tuning", "longlora"), _NEEDS_WEIGHTS),
    **dict.fromkeys(("lisa_activated_layers", "use_badam"), "it changes which weights are trained"),
    **dict.fromkeys(("llamapro_num_new_blocks", "resize_vocab"), _NEEDS_WEIGHTS),
}
_ELEMENTWISE_OPTIMIZERS = (None, "adamw_torch", "adamw_torch_fused", "sgd")
GENERATION_NEEDS_WHOLE_MODEL = (
    "it generates, which needs the whole model; `sculler eval` scores the result"
)


@dataclass(frozen=True)
class ParallelDims:
    """The device mesh, pipeline x data x tensor."""

    data: int = 1
    tensor: int = 1
    pipeline: int = 1
    # The number of data parallel ranks that one copy of the model is sharded over.
    data_shards: int = 1
    # The ZeRO stage, from 1 to 3, or 0 without sharding.
    zero_stage: int = 0
    offload: bool = False

    @classmethod
    def of(cls, args: Any) -> "ParallelDims":
        """Reads a TrainingArguments. In a single process, its parallel sizes are ignored."""
        if args.processes == 1:
            return cls()
        tensor, pipeline = (
            max(args.tensor_parallel_degree, 1),
            max(args.pipeline_parallel_degree, 1),
        )
        data, words = max(args.processes // (tensor * pipeline), 1), (args.sharding or "").split()
        stage = next((number for number, name in enumerate(ZERO_STAGES, 1) if name in words), 0)
        shards = args.sharding_parallel_degree if args.sharding_parallel_degree > 0 else data
        if not stage or (shards == 1 and "offload" not in words):
            return cls(data, tensor, pipeline)
        return cls(data, tensor, pipeline, shards, stage, "offload" in words)

    @property
    def processes(self) -> int:
        return self.data * self.tensor * self.pipeline

    @property
    def cause(self) -> str | None:
        """The argument that keeps any one rank from holding the whole model, if there is one."""
        causes = {
            "sharding": self.zero_stage,
            _DEGREES[0]: self.tensor > 1,
            _DEGREES[1]: self.pipeline > 1,
        }
        return next((name for name, is_on in causes.items() if is_on), None)

    @property
    def splits_model(self) -> bool:
        return self.cause is not None

    def to_dict(self) -> dict[str, Any]:
        """The fields under the keys that stored run records have."""
        keys = ("data", "tensor", "pipeline", "shards", "stage", "offload")
        return dict(zip(keys, astuple(self), strict=True))

    def refusal(self, subject: str, reason: str) -> str:
        return f"{subject} cannot be combined with {self.cause}: {reason}. Remove one."

    def describe(self) -> str:
        sizes = {"data": self.data, "tensor": self.tensor, "pipeline": self.pipeline}
        text = " x ".join(f"{size} {name}" for name, size in sizes.items())
        if self.zero_stage:
            text += f"; stage{self.zero_stage} over {self.data_shards} of the data ranks"
        return f"{self.processes} processes = {text}{', offloaded' if self.offload else ''}"


def parallel_faults(args: Any) -> Iterator[str]:
    """Yields the rules of parallelism that a TrainingArguments breaks."""
    words = (args.sharding or "").split()
    if words and (
        set(words) - {*ZERO_STAGES, "offload"} or len(set(words) & set(ZERO_STAGES)) != 1
    ):
        yield f"sharding = {args.sharding!r}: must be stage1, stage2 or stage3, plus any offload."
    dims = ParallelDims.of(args)
    if dims.processes != args.processes:
        yield (
            f"tensor_parallel_degree x pipeline_parallel_degree = {dims.tensor} x "
            f"{dims.pipeline} does not divide the {args.processes} processes. Change one."
        )
    elif dims.data % dims.data_shards:
        yield (
            f"sharding_parallel_degree = {dims.data_shards} does not divide the {dims.data} data "
            f"ranks ({args.processes} processes / {dims.tensor} tensor / {dims.pipeline} "
            "pipeline). Change it, or remove it."
        )
    if not dims.splits_model:
        return
    if args.use_galore:
        yield dims.refusal("use_galore", _NEEDS_MATRICES)
    if args.optim not in _ELEMENTWISE_OPTIMIZERS:
        yield dims.refusal(f"optim = {args.optim}", "only AdamW and SGD work on parts of a weight")
    if args.token_weighting == "eaft" and dims.tensor > 1:
        yield "eaft needs the whole vocabulary's logits. Remove tensor_parallel_degree."
    if args.eval_tasks:
        yield dims.refusal("eval_tasks", GENERATION_NEEDS_WHOLE_MODEL)
    if not args.fast_path and dims.tensor * dims.pipeline > 1:
        yield "Tensor and pipeline parallelism run on flat batches. Set fast_path."


def parallel_method_faults(model: Any, dims: ParallelDims) -> Iterator[str]:
    """The rules that a ModelArgument breaks with these parallel sizes."""
    if not dims.splits_model:
        return
    reasons = _NEED_WHOLE_MODEL | (
        {"additional_target": _NEEDS_WEIGHTS} if model.has_adapter else {}
    )
    yield from (dims.refusal(name, why) for name, why in reasons.items() if getattr(model, name))
    if dims.pipeline > 1 and model.freeze_trainable_layers:
        yield "freeze_trainable_layers would leave pipeline stages idle. Use sharding instead."
    if dims.tensor > 1 and model.sequence_parallel and model.neftune:
        yield "neftune needs whole examples, which sequence_parallel splits. Remove one."
    if dims.pipeline > 1 and all(
        map(model.is_non_default, ("pp_recompute_interval", "recompute_num_layers"))
    ):
        yield "pp_recompute_interval and recompute_num_layers set the same thing. Keep one."


def unused_parallel_keys(args: Any) -> Iterator[tuple[str, str]]:
    if args.processes == 1:
        if args.sharding:
            yield "sharding", "a single process"
        yield from ((name, "a single process") for name in _DEGREES if getattr(args, name) > 1)
    elif args.sharding and not args.parallel_dims.zero_stage:
        yield "sharding", "there is one data rank to shard over"
    elif not args.sharding and args.sharding_parallel_degree > 1:
        yield "sharding_parallel_degree", "sharding is not set"


def unused_parallel_model_keys(model: Any, args: Any) -> Iterator[tuple[str, str]]:
    dims, reasons = args.parallel_dims, UnusedReasons()
    pipelining = ("virtual_pp_degree", "pp_recompute_interval")
    splitting = ("sequence_parallel", "fuse_sequence_parallel_allreduce")
    reasons.unless(args.recompute, "recompute is off", "pp_recompute_interval")
    reasons.unless(model.sequence_parallel, "sequence_parallel is off", splitting[1])
    reasons.unless(dims.pipeline > 1, "there is no pipeline", *pipelining)
    reasons.unless(dims.tensor > 1, "there is no tensor parallelism", *splitting)
    reasons.unless(args.processes > 1, "a single process", *pipelining, *splitting)
    return reasons.of(model)
