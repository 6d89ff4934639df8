"""How a run's processes share its data and its model, and what cannot go with that."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass
from typing import Any

ZERO_STAGES = ("stage1", "stage2", "stage3")
_DEGREES = ("tensor_parallel_degree", "pipeline_parallel_degree", "sharding_parallel_degree")
_NEEDS_WEIGHTS = "it starts from whole weights"
_NEEDS_MATRICES = "it works on whole matrices"
# The fields that need the whole model on each rank, and why.
_UNDIVIDED = {
    **dict.fromkeys(("use_dora", "adalora", "weight_quantize_algo"), _NEEDS_MATRICES),
    **dict.fromkeys(("pissa", "prefix_tuning", "longlora"), _NEEDS_WEIGHTS),
    **dict.fromkeys(("llamapro_num_new_blocks", "resize_vocab"), _NEEDS_WEIGHTS),
}
_ELEMENTWISE = (None, "adamw_torch", "adamw_torch_fused", "sgd")
GENERATION_NEEDS_WHOLE_MODEL = (
    "it generates, which needs the whole model; `sculler eval` scores the result"
)


@dataclass(frozen=True)
class ParallelDims:
    """The mesh is pipeline x data x tensor. Of the data ranks, each `data_shards` hold one model."""

    data: int = 1
    tensor: int = 1
    pipeline: int = 1
    data_shards: int = 1
    # 0 is no sharding.
    zero_stage: int = 0
    offload: bool = False

    @classmethod
    def of(cls, args: Any) -> "ParallelDims":
        """In a single process, a config for many still runs."""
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
        """The field for which no rank has the whole model, if there is one."""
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
        return f"{subject} cannot go with {self.cause}: {reason}. Remove one."

    def describe(self) -> str:
        sizes = {"data": self.data, "tensor": self.tensor, "pipeline": self.pipeline}
        text = " x ".join(f"{size} {name}" for name, size in sizes.items())
        sharding = f"; stage{self.zero_stage} over {self.data_shards} of the data ranks" * bool(
            self.zero_stage
        )
        return f"{self.processes} processes = {text}{sharding}{', offloaded' * self.offload}"


def parallel_faults(args: Any) -> Iterator[str]:
    """The rules of a TrainingArguments alone."""
    words = (args.sharding or "").split()
    if words and (
        set(words) - {*ZERO_STAGES, "offload"} or len(set(words) & set(ZERO_STAGES)) != 1
    ):
        yield f"sharding = {args.sharding!r}: must be stage1, stage2 or stage3; add any offload."
    parallel_dims = ParallelDims.of(args)
    if parallel_dims.processes != args.processes:
        yield (
            f"tensor_parallel_degree x pipeline_parallel_degree = {parallel_dims.tensor} x "
            f"{parallel_dims.pipeline} does not divide the {args.processes} processes. Change one."
        )
    elif parallel_dims.data % parallel_dims.data_shards:
        yield (
            f"sharding_parallel_degree = {parallel_dims.data_shards} does not divide the {parallel_dims.data} data "
            f"ranks ({args.processes} processes / {parallel_dims.tensor} tensor / {parallel_dims.pipeline} "
            "pipeline). Change it, or remove it."
        )
    if not parallel_dims.splits_model:
        return
    if args.use_galore:
        yield parallel_dims.refusal("use_galore", _NEEDS_MATRICES)
    if args.optim not in _ELEMENTWISE:
        yield parallel_dims.refusal(
            f"optim = {args.optim}", "only AdamW and SGD work on parts of a weight"
        )
    if args.eval_tasks:
        yield parallel_dims.refusal("eval_tasks", GENERATION_NEEDS_WHOLE_MODEL)
    if not args.fast_path and parallel_dims.tensor * parallel_dims.pipeline > 1:
        yield "Tensor and pipeline parallelism run on flat batches. Set fast_path."


def parallel_method_faults(model: Any, parallel_dims: ParallelDims) -> Iterator[str]:
    """The rules that a ModelArgument breaks under these degrees."""
    if not parallel_dims.splits_model:
        return
    reasons = _UNDIVIDED | ({"additional_target": _NEEDS_WEIGHTS} if model.has_adapter else {})
    yield from (
        parallel_dims.refusal(name, why) for name, why in reasons.items() if getattr(model, name)
    )
    if parallel_dims.pipeline > 1 and model.freeze_trainable_layers:
        yield "freeze_trainable_layers would leave pipeline stages idle. Use sharding instead."
    if parallel_dims.tensor > 1 and model.sequence_parallel and model.neftune:
        yield "neftune needs whole examples, which sequence_parallel splits. Remove one."
    if parallel_dims.pipeline > 1 and all(
        map(model.is_non_default, ("pp_recompute_interval", "recompute_num_layers"))
    ):
        yield "pp_recompute_interval and recompute_num_layers say the same. Keep one."


def unused_parallel_keys(args: Any) -> Iterator[tuple[str, str]]:
    asked = ["sharding"] * bool(args.sharding) + [n for n in _DEGREES if getattr(args, n) > 1]
    if args.processes == 1:
        yield from ((name, "a single process") for name in asked)
    elif args.sharding and not args.parallel_dims.zero_stage:
        yield "sharding", "there is one data rank to shard over"
    elif not args.sharding and args.sharding_parallel_degree > 1:
        yield "sharding_parallel_degree", "sharding is not set"


def unused_parallel_model_keys(model: Any, args: Any) -> Iterator[tuple[str, str]]:
    parallel_dims, idle = args.parallel_dims, {}
    if not args.recompute:
        idle["pp_recompute_interval"] = "recompute is off"
    if not model.sequence_parallel:
        idle["fuse_sequence_parallel_allreduce"] = "sequence_parallel is off"
    if parallel_dims.pipeline == 1:
        idle |= dict.fromkeys(
            ("virtual_pp_degree", "pp_recompute_interval"), "there is no pipeline"
        )
    if parallel_dims.tensor == 1:
        names = ("sequence_parallel", "fuse_sequence_parallel_allreduce")
        idle |= dict.fromkeys(names, "there is no tensor parallelism")
    for name in filter(model.is_non_default, idle):
        yield name, "a single process" if args.processes == 1 else idle[name]
