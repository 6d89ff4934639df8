"""Saves some of the sampled replies, to show what the rewards are teaching."""

import json
import math
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torch import Tensor

from llm.outputs.row_files import json_lines
from llm.training.records.output import ROLLOUTS_FILE
from llm.training.records.run_record import write_text
from llm.training.rollouts.scoring import Groups

if TYPE_CHECKING:
    from llm.training.trainer import SFTTrainer


class RolloutsFile:
    """One line for each reply to the first prompt of every `save_rollouts_steps`-th step."""

    def __init__(self, trainer: "SFTTrainer") -> None:
        self.trainer = trainer
        self._lines: list[dict[str, Any]] | None = None

    def add(self, step: int, groups: Groups, advantages: Tensor) -> None:
        """`step` counts from 0, and in the file from 1, as in the logs."""
        trainer, every = self.trainer, self.trainer.settings.save_rollouts_steps
        every = math.ceil(every * trainer.state.max_steps) if every < 1 else every
        if trainer.ranks.rank or not every or step % every >= trainer.settings.num_iterations:
            return
        if self._lines is None:
            self._lines = self._saved_before(step)
        for number, advantage in enumerate(advantages[0].tolist()):
            rollout, prompt = groups.rollouts[number], groups.prompts[0]
            line = {"step": step + 1, "source": prompt.source, "prompt": prompt.given}
            line |= {"completion": rollout.text, "truncated": rollout.is_truncated}
            line |= {"reward": _number(groups.rewards[0, number]), "advantage": advantage}
            line["rewards"] = {name: _number(x[0, number]) for name, x in groups.by_reward.items()}
            self._lines.append(
                line | {k: v for k, v in groups.extras[number].items() if k not in line}
            )
        write_text(trainer, ROLLOUTS_FILE, json_lines(self._lines))

    def _saved_before(self, step: int) -> list[dict[str, Any]]:
        """A resumed run keeps the lines up to its checkpoint, and samples the later ones again."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            saved = (self.trainer.output.path / ROLLOUTS_FILE).read_bytes().splitlines()
            return [line for line in map(json.loads, saved) if line["step"] <= step]
        return []


def _number(reward: Tensor) -> float | None:
    return None if reward.isnan() else reward.item()
