"""Writes a reward model's score for each row of a split."""

import json
import logging
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from llm.data import Examples
from llm.data.formats.json_text import record_of
from llm.parallel.workers import AllRanks
from llm.training.records.run_record import write_text

if TYPE_CHECKING:
    from llm.training.trainer import SFTTrainer

logger = logging.getLogger(__name__)

REWARDS_FILE = "rewards.jsonl"


def predict_rewards(trainer: "SFTTrainer", examples: Examples) -> list[Any]:
    """Writes `rewards.jsonl`, and returns each example's reward, or a pair's two."""
    scores = AllRanks(trainer.parallel).score(list(trainer.own_examples(examples)))
    if not trainer.identity:  # training has not claimed the folder
        trainer.ranks.on_rank_zero(trainer.output.check)
    write_text(trainer, REWARDS_FILE, "".join(_lines(examples, scores)))
    logger.info(f"The rewards go to {trainer.output.path / REWARDS_FILE}.")
    every = map(examples.example, range(len(examples)))
    return [scores[each.digest] if each.is_pair else scores[each.digest][0] for each in every]


def _lines(examples: Examples, scores: Mapping[str, list[float]]) -> Iterator[str]:
    """Each scored row as it was given, with `reward`, or for a pair the reward of each reply."""
    for part in examples.parts:
        alone = Examples(examples.args, [part])
        numbers = {row: number for number, row in enumerate(part.block.index["row"].tolist())}
        for row in part.source.rows(examples.args.encoding) if part.source else []:
            if row.number in numbers and isinstance(row.content, str | dict):
                example = alone.example(numbers[row.number])
                names = ["chosen_reward", "rejected_reward"] if example.is_pair else ["reward"]
                record: Any = record_of(row.content) | dict(
                    zip(names, scores[example.digest], strict=False)
                )
                yield json.dumps(record, ensure_ascii=False, default=str) + "\n"
