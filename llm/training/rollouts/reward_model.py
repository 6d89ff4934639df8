"""A reward model as one of GRPO's rewards. It reads a conversation as `stage rm` trained it to."""

import dataclasses
from pathlib import PurePath
from typing import TYPE_CHECKING

import numpy as np

from llm.arguments import DataArgument, ModelArgument, TrainingArguments
from llm.data.chat.base_templates import with_saved_prompt_settings
from llm.data.chat.chat_encoder import make_encoder
from llm.data.chat.encoder import EncodedRow
from llm.data.examples import Example
from llm.data.preference.encoder import encode_preferences
from llm.errors import InputError
from llm.inference.engine import context_length
from llm.modeling.loading.saved_adapter import SavedAdapter
from llm.modeling.reward_model import is_reward_config
from llm.objectives.reward import RewardLoss
from llm.training.frozen_model import FrozenModel, naming, open_model
from llm.training.rollouts.prompts import Prompts

if TYPE_CHECKING:
    from llm.training.rollouts.rewards import Replies

_KEY = "reward_funcs"


class ModelReward:
    """Building it reads the config and the tokenizer. `load` reads the weights."""

    model: FrozenModel

    def __init__(
        self, entry: str, model_args: ModelArgument | None, args: TrainingArguments
    ) -> None:
        self.name, self.args = PurePath(entry).name or "reward_model", args
        with naming(_KEY):
            self.loader = open_model(entry, model_args, args)
            sources, config = self.loader.sources, self.loader.config
            adapter = sources.adapter_field and SavedAdapter(sources.adapter_field, sources)
        has_own_head = is_reward_config(config) and config.num_labels == 1
        if not (has_own_head or (adapter and adapter.is_reward_model)):
            raise InputError(
                f"{_KEY}: {entry} is not a reward model, which is a sequence classifier with one "
                "label. Train one with `sculler finetune --stage rm`."
            )

    def load(self) -> None:
        with naming(_KEY):
            self.model = FrozenModel(self.loader.load(scores=True), self.args.fast_path)
        tokenizer, objective = self.loader.tokenizer, RewardLoss(self.args)
        objective.config = self.model.runner.core.config
        self.collate = dataclasses.replace(self.model.collator(), sequences_of=objective.sequences)
        # A conversation that is too long for it loses the start of its prompt first.
        reading = with_saved_prompt_settings(DataArgument(long_rows="truncate"), tokenizer)
        self.encoder = make_encoder(tokenizer, reading, context_length(self.model.model))

    def check(self, prompts: Prompts) -> None:
        """It needs nothing but the prompts."""

    def __call__(self, replies: "Replies") -> list[float]:
        examples, size = self._examples(replies), self.args.per_device_train_batch_size
        scores: list[float] = []
        for start in range(0, len(examples), size):
            features = self.model.features(self.collate, examples[start : start + size])
            scores += self.model.logits(features)[:, 0].tolist()
        return scores

    def _examples(self, replies: "Replies") -> list[Example]:
        rows = []
        for prompt, rollout in zip(replies.prompts, replies.rollouts, strict=True):
            (asked,) = prompt.row.replies
            messages = [*asked.messages[:-1], {"role": "assistant", "content": rollout.text}]
            answered = [dataclasses.replace(asked, messages=messages)]
            rows.append(
                dataclasses.replace(
                    prompt.row, replies=answered, is_plain_text=prompt.is_plain_text
                )
            )
        examples = []
        for number, encoded in enumerate(encode_preferences(self.encoder, rows)):
            if not (isinstance(encoded, EncodedRow) and encoded.sequences):
                reason = "it is too long" if isinstance(encoded, EncodedRow) else encoded
                raise InputError(
                    f"{_KEY}: {self.name} cannot read {replies.describe(number)}: {reason}."
                )
            tokens, supervised = encoded.sequences[0]
            examples.append(Example(np.array(tokens, np.int32), np.array(supervised)))
        return examples
