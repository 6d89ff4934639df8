"""What DPO and KTO share: the log-probabilities of whole replies, and the reference's."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from llm.data.batching.batches import Batch
from llm.data.examples import Example
from llm.modeling.devices import send
from llm.objectives import Objective, Outputs


class PreferenceObjective(Objective):
    """Its loss has one term for each example, whatever its length."""

    def sequences(self, example: Example) -> list[Example]:
        # What a template writes after the end token has no loss, and nothing later depends on it.
        return [each[: each.supervised.nonzero()[0][-1] + 1] for each in example.split()]

    def count(self, batch: Batch) -> int:
        return batch.examples

    def reference_scores(self, examples: Sequence[Example], device: torch.device) -> Tensor:
        """[examples, ...]: what `score` gave for each, on the model as the run found it."""
        return send(torch.tensor([self.reference[each.digest] for each in examples]), device)


def logprobs_by_sequence(outputs: Outputs, batch: Batch) -> Tensor:
    """[sequences, the most targets]: each sequence's token log-probabilities, padded with 0."""
    return pad_sequence(list(outputs.token_logprobs().split(batch.target_counts)), batch_first=True)
