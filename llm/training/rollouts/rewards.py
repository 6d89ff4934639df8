"""The entries of `reward_funcs`, and their weighted sum."""

import asyncio
import copy
import inspect
import json
import math
import urllib.request
from collections import Counter, defaultdict
from collections.abc import Awaitable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from http.client import HTTPException
from typing import Any, Protocol

from llm.arguments import ModelArgument, TrainingArguments
from llm.arguments.rewards import reward_kind
from llm.display import printable
from llm.errors import Faults, InputError, first_line
from llm.evaluation.metrics import json_fields
from llm.evaluation.metrics.scorer import ROW_METRICS, Scorer
from llm.evaluation.metrics.user_functions import load_function
from llm.inference.reasoning import without_reasoning
from llm.training.rollouts.prompts import Prompt, Prompts
from llm.training.rollouts.reward_model import ModelReward
from llm.training.rollouts.sampler import Rollout

_SERVER_TIMEOUT_SECONDS = 600
# What TRL gives a reward function besides the data's columns.
_KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


@dataclass
class Replies:
    """What a reward is asked about: one prompt and one rollout for each reply."""

    prompts: Sequence[Prompt]
    rollouts: Sequence[Rollout]
    columns: Sequence[str]
    trainer_state: Any
    # What reward functions log: a value for each reply, and single numbers.
    extras: dict[str, list[Any]] = field(default_factory=dict)
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def only(self, number: int) -> "Replies":
        span = slice(number, number + 1)
        return replace(self, prompts=self.prompts[span], rollouts=self.rollouts[span])

    def describe(self, number: int) -> str:
        reply = self.rollouts[number].text
        return printable(f"{self.prompts[number].source}, with the reply {reply!r:.60}")


class Reward(Protocol):
    name: str

    def check(self, prompts: Prompts) -> None:
        """Raises if it could not score replies to these prompts."""

    def __call__(self, replies: Replies) -> Any:
        """A number for each reply, or None where it does not apply."""


class TaskReward:
    """One of the task scores, from 0 to 1, of the reply's answer without its reasoning."""

    def __init__(self, name: str, tokenizer: Any) -> None:
        self.name, self.tokenizer = name, tokenizer

    def check(self, prompts: Prompts) -> None:
        if self.name == "valid_json":
            return
        answers = []
        for prompt in map(prompts.__getitem__, range(len(prompts))):
            if prompt.row.answer is None:
                raise InputError(
                    f"{printable(prompt.source)} has no answer for the reward {self.name} to "
                    "compare with. Add one, or name its key with --columns "
                    """'{"response": "KEY"}'."""
                )
            answers.append((prompt.source, *map(without_reasoning, prompt.row.answers)))
        try:
            Scorer([self.name]).check_references(answers)
        except InputError as error:
            faults = (fault.replace("from metrics", "from reward_funcs") for fault in error.faults)
            raise InputError(*faults) from None

    def __call__(self, replies: Replies) -> list[float]:
        return list(map(self._score, replies.prompts, replies.rollouts))

    def _score(self, prompt: Prompt, rollout: Rollout) -> float:
        # Some templates open the reasoning at the end of the prompt.
        prompt_end = self.tokenizer.decode(prompt.tokens[-16:].tolist())
        reply = without_reasoning(rollout.marked_text, prompt_end)
        answers = list(map(without_reasoning, prompt.row.answers))
        if self.name in ROW_METRICS:
            return max(ROW_METRICS[self.name](reply, answer) for answer in answers)
        if (value := json_fields.parse(reply)) is json_fields.INVALID:
            return 0.0
        return self.name == "valid_json" or any(
            json_fields.is_same(value, json_fields.parse(answer)) for answer in answers
        )


class FunctionReward:
    """A function with TRL's signature. It may be async, and may take only some of the keywords."""

    def __init__(self, entry: str) -> None:
        self.name, self.function = entry.rpartition(":")[2], load_function(entry, "reward_funcs")
        self.signature = inspect.signature(self.function)
        self._loop: asyncio.AbstractEventLoop | None = None

    def check(self, prompts: Prompts) -> None:
        known = dict.fromkeys([*_KEYWORDS, *map(str, prompts.columns)])
        try:
            self.signature.bind(**self._accepted(known))
        except TypeError as error:
            raise InputError(
                f"reward_funcs: {self.name} cannot be called: {error}. It can take these "
                f"keywords: {printable(', '.join(known)):.300}."
            ) from None

    def __call__(self, replies: Replies) -> Any:
        try:
            return self._call(replies)
        except Exception as error:  # the user's code may raise anything
            failure, where = error, f"the {len(replies.prompts)} replies from {replies.describe(0)}"
        for number in range(len(replies.prompts)):  # to find the row that it fails on
            try:
                self._call(replies.only(number))
            except Exception as error:
                if type(error) is type(failure):
                    failure, where = error, replies.describe(number)
                    break
        raise InputError(
            f"reward_funcs: {self.name} failed on {where}: {type(failure).__name__}: "
            f"{first_line(failure)}."
        ) from failure

    def _call(self, replies: Replies) -> Any:
        prompts = [prompt.given for prompt in replies.prompts]
        keywords: dict[str, list[Any]] = {
            str(column): [prompt.record.get(column) for prompt in replies.prompts]
            for column in replies.columns
        }
        keywords["prompts"] = prompts
        keywords["completions"] = [
            reply.text
            if isinstance(prompt, str)
            else [{"role": "assistant", "content": reply.text}]
            for prompt, reply in zip(prompts, replies.rollouts, strict=True)
        ]
        keywords["completion_ids"] = [reply.tokens for reply in replies.rollouts]
        hooks = {
            "trainer_state": replies.trainer_state,
            "log_extra": lambda column, values: replies.extras.update({column: list(values)}),
            "log_metric": lambda name, value: replies.metrics[name].append(float(value)),
        }
        # A copy, so that the function cannot change the data or the tokens that are learned.
        result = self.function(**copy.deepcopy(self._accepted(keywords)) | self._accepted(hooks))
        return self._wait(result) if inspect.isawaitable(result) else result

    def _accepted(self, keywords: dict[str, Any]) -> dict[str, Any]:
        parameters = self.signature.parameters
        if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            return keywords
        return {name: value for name, value in keywords.items() if name in parameters}

    def _wait(self, result: Awaitable[Any]) -> Any:
        """One event loop serves all calls. It has a thread, as a notebook runs a loop already."""
        self._loop = self._loop or asyncio.new_event_loop()
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._loop.run_until_complete, result).result()

    def __del__(self) -> None:
        if loop := getattr(self, "_loop", None):
            loop.close()


class ServerReward:
    """PaddleNLP's protocol: posts lists `src`, `tgt` and `response`, and reads the list `score`."""

    name = "reward_server"

    def __init__(self, url: str, tokenizer: Any) -> None:
        self.url, self.tokenizer = url, tokenizer

    def check(self, prompts: Prompts) -> None:
        """The server may need no answers."""

    def __call__(self, replies: Replies) -> Any:
        body = {
            "src": [self._text(prompt.tokens.tolist()) for prompt in replies.prompts],
            "tgt": [prompt.row.answer or "" for prompt in replies.prompts],
            "response": [self._text(reply.tokens) for reply in replies.rollouts],
        }
        headers = {"Content-Type": "application/json"}
        try:
            request = urllib.request.Request(self.url, json.dumps(body).encode(), headers)
            with urllib.request.urlopen(request, timeout=_SERVER_TIMEOUT_SECONDS) as response:
                answer = json.load(response)
        except (OSError, HTTPException, ValueError) as error:
            problem = first_line(error)
        else:
            if isinstance(answer, dict) and not answer.get("error_code") and "score" in answer:
                return answer["score"]
            problem = f"it answered {answer!r:.200}"
        raise InputError(
            f"reward_funcs: the server {self.url} gave no scores for the {len(replies.prompts)} "
            f"replies from {replies.describe(0)}: {problem}."
        )

    def _text(self, tokens: list[int]) -> str:
        """As PaddleNLP sends it: with special tokens, but for the pad token."""
        text = self.tokenizer.decode(tokens, skip_special_tokens=False)
        return text.replace(self.tokenizer.pad_token or "", "")


class Rewards:
    """Building it loads the user's functions, but no model's weights."""

    def __init__(
        self, model_args: ModelArgument | None, args: TrainingArguments, tokenizer: Any
    ) -> None:
        self.rewards: list[Reward] = []
        faults = Faults()
        for entry in args.reward_funcs or ():
            with faults.gather():
                self.rewards.append(_reward_for(entry, model_args, args, tokenizer))
        faults.raise_any()
        self.weights = args.reward_weights or [1.0] * len(self.rewards)
        self.models = [reward for reward in self.rewards if isinstance(reward, ModelReward)]
        seen = Counter[str]()
        for reward in self.rewards:  # each needs its own name in the logs
            seen[reward.name] += 1
            reward.name += f"_{seen[reward.name]}" if seen[reward.name] > 1 else ""
        self.names = [reward.name for reward in self.rewards]

    def prompts_of(self, examples: Any) -> Prompts:
        """The split's prompts, after checking that every reward can score replies to them."""
        prompts = Prompts(examples)
        for reward in self.rewards:
            reward.check(prompts)
        return prompts

    def __call__(self, replies: Replies) -> list[list[float]]:
        """[replies, rewards], with NaN where a reward gave None."""
        columns = (_checked(each.name, each(replies), replies) for each in self.rewards)
        return list(map(list, zip(*columns, strict=True))) if replies.prompts else []


def _reward_for(
    entry: str, model_args: ModelArgument | None, args: TrainingArguments, tokenizer: Any
) -> Reward:
    match reward_kind(entry):
        case "task score":
            return TaskReward(entry, tokenizer)
        case "function":
            return FunctionReward(entry)
        case "server":
            return ServerReward(entry, tokenizer)
        case "model":
            return ModelReward(entry, model_args, args)


def _checked(name: str, result: Any, replies: Replies) -> list[float]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != len(replies.prompts):
        raise InputError(
            f"reward_funcs: {name} returned {result!r:.60} for {len(replies.prompts)} replies. It "
            "must return a list, with one number for each."
        )
    for number, value in enumerate(values):
        try:
            is_valid = value is None or math.isfinite(value)
        except (TypeError, ValueError, OverflowError):
            is_valid = False
        if not is_valid:
            raise InputError(
                f"reward_funcs: {name} returned {value!r:.60} for {replies.describe(number)}. It "
                "must return a finite number, or None where it does not apply."
            )
    return [math.nan if value is None else float(value) for value in values]
