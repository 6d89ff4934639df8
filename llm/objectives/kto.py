"""KTO: learns from single replies that are rated good or bad."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from llm.data.batching.batches import Batch
from llm.data.examples import Example
from llm.modeling.devices import send_like
from llm.modeling.structure import max_positions
from llm.objectives import Outputs, Workers
from llm.objectives.preference import PreferenceObjective, logprobs_by_sequence

_SIDES = ("chosen", "rejected")


class KTO(PreferenceObjective):
    """Moves a good reply's log-ratio to the reference above a baseline, and a bad one's below it.

    The baseline estimates the KL divergence from the reference. It is the mean log-ratio of the
    step's prompts, each followed by another row's reply.
    """

    uses_reference = True
    kl = 0.0

    def reference_examples(self, example: Example) -> list[Example]:
        return [example, *self._mismatched([example])]

    def score(self, outputs: Outputs, batch: Batch) -> Tensor:
        """[examples]: each reply's log-probability."""
        return logprobs_by_sequence(outputs, batch).sum(1)

    def prepare(self, examples: Iterable[Example], workers: Workers) -> None:
        mismatched = self._mismatched(examples)
        scores = workers.score(mismatched)
        own = sum(scores[each.digest] - self.reference[each.digest] for each in mismatched)
        total, count = workers.total([own, len(mismatched)])
        self.kl = max(total / max(count, 1), 0.0)

    def loss(self, outputs: Outputs, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        if not batch.members:
            return outputs.token_logprobs().sum(), {}
        args, logprobs = self.args, self.score(outputs, batch)
        logratios = logprobs - self.reference_scores(batch.members, logprobs.device)
        ratings = send_like([each.rating for each in batch.members], logprobs)
        weights = torch.where(ratings > 0, args.desirable_weight, args.undesirable_weight)
        losses = weights * torch.sigmoid(-ratings * args.beta * (logratios - self.kl))

        metrics = {"kl": send_like(self.kl * batch.examples, logprobs)}
        for side, is_on_side in zip(_SIDES, (ratings > 0, ratings < 0), strict=True):
            metrics[f"count/{side}"] = is_on_side.sum()
            metrics[f"rewards/{side}"] = args.beta * logratios.where(is_on_side, 0).sum()
            metrics[f"logps/{side}"] = logprobs.where(is_on_side, 0).sum()
        return losses.sum(), metrics

    @staticmethod
    def summarize(sums: Mapping[str, float], count: float) -> dict[str, float]:
        """A side's figures are means over its own replies, and are left out if it had none."""
        means = {name: sums[name] / max(count, 1) for name in ("loss", "kl") if name in sums}
        sides = [side for side in _SIDES if sums.get(f"count/{side}")]
        for name, side in (
            (kind + side, side) for kind in ("rewards/", "logps/") for side in sides
        ):
            means[name] = sums[name] / sums[f"count/{side}"]
        if len(sides) == 2:
            means["rewards/margins"] = means["rewards/chosen"] - means["rewards/rejected"]
        return means

    def _mismatched(self, examples: Iterable[Example]) -> list[Example]:
        if self.args.losses != ["kto"]:  # apo_zero_unpaired has no baseline
            return []
        # A prompt with another row's reply may be longer than any row.
        limit = max_positions(self.config)
        cut = (example.mismatched[:limit] for example in examples if example.mismatched)
        return [each for each in cut if each.supervised.any()]
