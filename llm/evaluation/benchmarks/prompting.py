"""Builds few-shot prompts, with as many shots as fit, and the answers that may follow them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llm.arguments import DataArgument
from llm.data.chat.encoder import Encoder, Tokens
from llm.data.chat.prompts import PromptBuilder
from llm.data.formats.rows import RowError
from llm.data.long_texts import encode_texts
from llm.data.schemas.conversation import Conversation
from llm.errors import InputError
from llm.evaluation.benchmarks.loading import QuestionSet
from llm.evaluation.benchmarks.questions import LETTERS, Question
from llm.inference.reasoning import answer_prefix


@dataclass
class QuestionPrompt:
    question: Question
    prompt: Tokens
    continuations: list[Tokens]
    shots: int
    truncated: bool = False


class FewShotPrompter:
    def __init__(
        self, question_set: QuestionSet, tokenizer: Any, chat: bool, limit: int, max_new_tokens: int
    ) -> None:
        """`limit` is the most tokens in a prompt and its answer together."""
        self.question_set, self.task, self.tokenizer = question_set, question_set.task, tokenizer
        self.limit, self.max_new_tokens = limit, max_new_tokens
        self.encoder = Encoder(tokenizer, DataArgument())
        self.chat_builder = PromptBuilder(tokenizer) if chat else None
        prefix = answer_prefix(tokenizer) if chat and self.task.scoring != "number" else " "
        # A space before the answer belongs to the answer's first token, and not to the prompt.
        self.separator = prefix.removeprefix(start := prefix.rstrip(" "))
        self.reply_start = self.encoder.continuation(start)
        self.skips_reasoning = "</think>" in start
        self._cached_continuation = functools.cache(self._continuation)

    def build(self, subject: str) -> list[QuestionPrompt]:
        questions = self.question_set.questions[subject]
        prompts = [
            QuestionPrompt(q, [], list(map(self._cached_continuation, self.answer_texts(q))), 0)
            for q in questions
        ]
        too_long = prompts
        for count in range(self.question_set.num_fewshot, -1, -1):
            shots = self.question_set.shots.get(subject, [])[:count]
            encoded = self._prompts(subject, shots, [each.question for each in too_long])
            for each, prompt in zip(too_long, encoded, strict=True):
                each.prompt, each.shots = prompt + self.reply_start, count
            too_long = [p for p in too_long if len(p.prompt) > self._max_prompt_tokens(p)]
            if not too_long:
                break
        for each in too_long:  # keep the end, which the answer follows from
            start_tokens = self.encoder.start_tokens
            if (room := self._max_prompt_tokens(each) - len(start_tokens)) < 1:
                raise InputError(
                    f"{self.task.name}: an answer leaves no room for its question in "
                    f"{self.limit:,} tokens. Raise max_length."
                )
            each.prompt, each.truncated = start_tokens + each.prompt[-room:], True
        return prompts

    def answer_texts(self, question: Question) -> Sequence[str]:
        by_letter = self.task.scoring == "letters"
        return LETTERS[: len(question.choices)] if by_letter else question.choices

    def _max_prompt_tokens(self, prompt: QuestionPrompt) -> int:
        return self.limit - max(map(len, prompt.continuations), default=self.max_new_tokens)

    def _continuation(self, answer: str) -> Tokens:
        """The answer's tokens after the prompt's last line, which is the same in all prompts."""
        end = "\n" if self.chat_builder else "\n" + self.task.question.rpartition("\n")[2]
        before, both = self.encoder.tokens(end), self.encoder.tokens(end + self.separator + answer)
        tokens = both[len(before) :] if both[: len(before)] == before else []
        return tokens or self.encoder.continuation(self.separator + answer or " ")

    def _prompts(
        self, subject: str, shots: list[Question], questions: list[Question]
    ) -> list[Tokens]:
        header = self.task.header_for(subject)
        examples = [
            (
                self._text(q),
                q.answer if isinstance(q.answer, str) else self.answer_texts(q)[q.answer],
            )
            for q in shots
        ]
        if self.chat_builder is None:
            header += "".join(f"{question} {answer}\n\n" for question, answer in examples)
            texts = [header + self._text(question) for question in questions]
            encoded = encode_texts(self.tokenizer, texts)
            return [self.encoder.start_tokens + tokens for tokens in encoded]
        earlier = [text for pair in examples for text in pair]
        built = self.chat_builder.build(
            [_chat(header, [*earlier, self._text(q)]) for q in questions]
        )
        if errors := [error for error in built if isinstance(error, RowError)]:
            raise InputError(f"{self.task.name}: a question's prompt cannot be built: {errors[0]}.")
        return [prompt.tokens for prompt in built if not isinstance(prompt, RowError)]

    def _text(self, question: Question) -> str:
        options = "\n".join(f"{a}. {b}" for a, b in zip(LETTERS, question.choices, strict=False))
        text = question.text.strip() if self.task.scoring == "letters" else question.text
        return self.task.question.format(question=text, options=options)


def _chat(header: str, turns: list[str]) -> Conversation:
    """The header opens the first turn, since not every template has a system prompt."""
    texts, roles = [header + turns[0], *turns[1:]], ("user", "assistant")
    return Conversation([{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)])
