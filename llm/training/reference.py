"""The reference of DPO, KTO and GRPO: the model as the run found it.

No second model is ever loaded. The rows' scores are computed before the first update, and cached on
disk, for a resumed run and for runs that differ only in how they train. GRPO's replies are new at
each step, so it keeps the trained weights' starting values on the host, and swaps them in.
"""

import itertools
import json
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from peft import PeftModel
from torch import Tensor
from tqdm.auto import tqdm

from llm import __version__
from llm.arguments.paths import cache_home, resolve_path
from llm.data import Examples
from llm.data.batching.steps import StepSource
from llm.data.examples import Example
from llm.data.stream import Stream
from llm.errors import InputError, StoppedError
from llm.parallel.weight_shard import local_tensor
from llm.parallel.workers import AllRanks
from llm.stored import digest, read_json_object
from llm.training.checkpointing.identity import model_identity

if TYPE_CHECKING:
    from llm.training.trainer import SFTTrainer

logger = logging.getLogger(__name__)

_FORMAT, _VERSION = "sculler-reference-scores", 1
# So many examples are sorted by their prompts, scored, and cached in one file.
_WINDOW = 2048
_KEEP_SECONDS = 30 * 24 * 3600


class Reference:
    """Fills the objective's `reference`. Every rank calls each method."""

    def __init__(self, trainer: "SFTTrainer") -> None:
        self.trainer, self.parallel, self.ranks = trainer, trainer.parallel, trainer.ranks
        self.objective = trainer.criterion.objective
        self.has_trained = False
        # The trained weights' starting values, on the host. With them, new rows can be scored.
        self._initial: dict[Tensor, Tensor] = {}
        self._model_key = ""
        self._expected: list[Examples] = []

    def expect(self, examples: Examples) -> None:
        """Has `add_run` score a split that is evaluated only after training."""
        self._expected.append(examples)

    def add(self, examples: Iterable[Example]) -> None:
        """Scores those of this rank's examples that have no reference scores yet."""
        if not self.objective.uses_reference:
            return
        needed = (
            each for example in examples for each in self.objective.reference_examples(example)
        )
        missing = (each for each in needed if each.digest not in self.objective.reference)
        while self.ranks.largest(len(window := list(itertools.islice(missing, _WINDOW)))):
            with self._initial_weights():
                self._score(window)

    def add_run(self, steps: StepSource, first: int, last: int) -> None:
        """Scores all that the run needs, from step `first` on, and then lets the weights change."""
        if not self.objective.uses_reference:
            return
        trainer, began = self.trainer, time.perf_counter()
        if trainer.settings.samples_replies:
            self._keep_initial_weights()
            return
        # A stream can only be read from its start, and a later epoch repeats the first.
        may_skip = last <= len(steps) and not isinstance(trainer.train_dataset, Stream)
        size, count = max(_WINDOW // trainer.settings.global_batch, 1), min(last, len(steps))
        for start in self._bar(range(0, count, size), "Scoring the reference", count > size):
            numbers = range(start, min(start + size, count))
            if not (may_skip and numbers.stop <= first):
                examples = (each for number in numbers for each in steps.step(number).examples)
                if self.has_trained:  # a second call of `train` keeps the first one's reference
                    self.add(examples)
                else:
                    self._score(
                        [each for e in examples for each in self.objective.reference_examples(e)]
                    )
        steps.load_state_dict(None)
        for split in filter(None, [trainer.eval_dataset, *self._expected]):
            self.add(trainer.own_examples(split))
        if isinstance(trainer.model, PeftModel):
            self._keep_initial_weights()
        self.has_trained = True
        logger.info(f"The reference's scores took {time.perf_counter() - began:.1f} s.")

    def score(self, examples: Sequence[Example]) -> dict[str, Any]:
        """Every rank's scores by digest, for examples that come only once. They are not kept."""
        with self._initial_weights():
            return AllRanks(self.parallel).score(examples)

    def _keep_initial_weights(self) -> None:
        if not self.has_trained:
            self._initial = {w: local_tensor(w).to("cpu", copy=True) for w in self.parallel.trained}
        self.has_trained = True

    def _score(self, examples: list[Example]) -> None:
        path = self._cache_file(examples)
        if (scores := self.ranks.on_rank_zero(lambda: self._read(path))) is None:
            with self._bar({each.digest for each in examples}, "Reference scores") as bar:
                workers = AllRanks(self.parallel)
                scores = workers.score(examples, lambda: self.trainer.stop.signal, bar.update)
            if signal := self.trainer.stop_signal():
                raise StoppedError("Stopped by a signal, while scoring the reference.", signal)
            if self.ranks.rank == 0:
                self._write(path, scores)
        self.objective.reference |= scores

    def _bar(self, items: Iterable[Any], title: str, is_useful: bool = True) -> tqdm:
        is_quiet = self.trainer.settings.disable_tqdm or self.ranks.rank > 0 or not is_useful
        return tqdm(items, title, leave=False, disable=is_quiet)

    def _cache_file(self, examples: list[Example]) -> Path:
        """Named after all that the scores depend on, down to how they were rounded."""
        trainer, runner = self.trainer, self.parallel.runner
        if not self._model_key:  # the first call comes before any update
            model = model_identity(self.parallel, trainer.settings)
            weights = self.parallel.fingerprint(self.parallel.full_model.parameters())
            versions = [__version__, torch.__version__, transformers.__version__]
            path = [
                runner.describe(),
                runner.device.type,
                runner.replaced_end,
                self.ranks.parallel_dims,
            ]
            self._model_key = _digest(
                [_VERSION, model, weights, versions, path, trainer.settings.stage]
            )
        sequences = sorted(
            [e.digest, *(s.digest for s in self.objective.sequences(e))] for e in examples
        )
        folder = next((split.args.data_cache for split in trainer.splits.values()), None)
        root = resolve_path(folder) if folder else cache_home()
        key = _digest([self._model_key, self.ranks.gather(_digest(sequences))])
        return root / "reference_scores" / f"{key}.json"

    def _read(self, path: Path) -> dict[str, Any] | None:
        if not any(split.args.overwrite_cache for split in self.trainer.splits.values()):
            with suppress(OSError, ValueError, LookupError, TypeError):
                saved = read_json_object(path)
                if saved["checksum"] == _digest(saved["scores"]):
                    path.touch()
                    return saved["scores"]
        return None

    def _write(self, path: Path, scores: dict[str, Any]) -> None:
        content = {
            "format": _FORMAT,
            "version": _VERSION,
            "checksum": _digest(scores),
            "scores": scores,
        }
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # A file that is cut short fails its checksum, and is computed again.
            path.write_text(json.dumps(content), "utf-8")
            for old in path.parent.glob("?" * 32 + ".json"):
                if time.time() - old.stat().st_mtime > _KEEP_SECONDS:
                    old.unlink(missing_ok=True)
        except OSError as error:
            self.trainer.note(
                f"The reference's scores are not cached in {path.parent}: {error.strerror}."
            )

    @contextmanager
    def _initial_weights(self) -> Iterator[None]:
        if not self.has_trained:
            yield
            return
        if not self._initial:
            raise InputError(
                "These rows have no reference scores, and training has changed the weights that "
                "would give them. Pass them as eval_dataset, or evaluate them once before train()."
            )
        with ExitStack() as swapped:
            for weight in list(self._initial):
                self._swap(weight)
                swapped.callback(self._swap, weight)
            yield

    def _swap(self, weight: Tensor) -> None:
        """Exchanges one weight with the host's copy, so that the device needs no room for both."""
        value = local_tensor(weight).to("cpu", copy=True)
        local_tensor(weight).copy_(self._initial[weight])
        self._initial[weight] = value


def _digest(value: Any) -> str:
    return digest(json.dumps(value, default=str), 32)
