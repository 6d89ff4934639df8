"""A second model that a run only reads from: a teacher, or a reward model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from llm.arguments import DataArgument, InferenceArgument, ModelArgument, TrainingArguments
from llm.arguments.paths import missing_folders
from llm.data.batching.batches import Batch, Collator
from llm.data.examples import Example
from llm.errors import Faults, InputError
from llm.inference.engine import Engine
from llm.inference.loading import InferenceLoader
from llm.modeling.devices import send
from llm.modeling.precision import Precision

_HUB_FIELDS = ("trust_remote_code", "hub_token", "from_aistudio", "aistudio_token")


@contextmanager
def naming(key: str) -> Iterator[None]:
    """The loader's errors are about `model_name_or_path`. This puts the user's key in its place."""
    try:
        yield
    except InputError as error:
        faults = (fault.replace("model_name_or_path", key, 1) for fault in error.faults)
        raise InputError(*(f if f.startswith(key) else f"{key}: {f}" for f in faults)) from None


def open_model(
    name: str, model_args: ModelArgument | None, args: TrainingArguments, **keys: Any
) -> InferenceLoader:
    """Reads the config and the tokenizer of a model, with the run's own hub settings."""
    keys |= {field: getattr(model_args, field) for field in _HUB_FIELDS if model_args}
    inference = InferenceArgument(model_name_or_path=name, device=args.device, **keys)
    Faults(missing_folders(inference)).raise_any()
    return InferenceLoader(inference)


def dtype_beside(precision: Precision) -> str:
    """A second model follows a run in bf16. Under fp16 it keeps its own dtype, and its range."""
    return "bfloat16" if precision.compute == torch.bfloat16 else "auto"


class FrozenModel:
    def __init__(self, model: Any, fast: bool) -> None:
        self.model, self.runner = model, Engine.of(model, 1, fast).runner
        self.description = model.sculler_loaded.description
        self.fallbacks = [*model.sculler_loaded.fallbacks, *self.runner.fallbacks]

    def collator(self) -> Collator:
        return self.runner.collator(DataArgument(), training=False)

    def features(self, collate: Collator, examples: Sequence[Example]) -> Tensor:
        """[targets, width]: what `logits` needs for these examples' targets, in order."""
        runner, found = self.runner, []
        for batch in collate([[examples]]).batches:
            # A student may sample one of the ids that pad its vocabulary, which this one may lack.
            batch.input_ids.clamp_(max=runner.config.vocab_size - 1)
            with runner.active(), self._computing():
                found.append(runner.forward(batch.to(runner.device))[0])
        return torch.cat(found)

    def logits(self, features: Tensor) -> Tensor:
        with self._computing():
            return self.runner.head().logits(features).float()

    @contextmanager
    def _computing(self) -> Iterator[None]:
        """In its own precision, even inside the trained model's autocast."""
        device = self.runner.device
        with (
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
            self.runner.precision.autocast(device),
        ):
            yield


class TeacherModel(FrozenModel):
    """Implements `llm.objectives.distill.Teacher`."""

    # The template's end of turn, and the token that the student writes in its place, if it does.
    replaced_end: tuple[int, int] | None = None

    def logits_of(self, batch: Batch) -> Callable[[Tensor], Tensor]:
        features = self.features(self.collator(), batch.members)

        def logits(rows: Tensor) -> Tensor:
            found = self.logits(features[rows.to(features.device)]).to(rows.device)
            if self.replaced_end:  # the student's gets the higher logit
                ends = send(torch.tensor(self.replaced_end), found.device)
                found[:, ends] = found[:, ends].sort().values
            return found

        return logits


TEACHER_KEY = "teacher_model_name_or_path"


def open_teacher(
    model_args: ModelArgument | None, args: TrainingArguments, tokenizer: Any, dtype: str = "auto"
) -> InferenceLoader:
    """Checks that the teacher's tokens are the student's. It loads no weights."""
    if not args.teacher_model_name_or_path:
        raise InputError(f"stage distill needs {TEACHER_KEY}.")
    if tokenizer is None:
        raise InputError("stage distill needs the tokenizer. Pass it as processing_class.")
    with naming(TEACHER_KEY):
        loader = open_model(
            args.teacher_model_name_or_path,
            model_args,
            args,
            dtype=dtype,
            weight_quantize_algo=args.teacher_weight_quantize_algo,
        )
    ours, theirs = tokenizer.get_vocab(), loader.tokenizer.get_vocab()
    if different := {token for token, _ in ours.items() ^ theirs.items()}:
        first = min(different, key=lambda token: (ours.get(token, theirs.get(token)), token))
        raise InputError(
            f"{TEACHER_KEY}: the teacher's tokenizer is not the student's. {len(different):,} "
            f"tokens differ, such as {first!r:.40}. Choose a teacher with the same tokenizer, or "
            "have it write replies with `sculler generate`, and fine-tune on those."
        )
    return loader
