"""Writes a question's prompt, with as many shots as fit, and the answers that may follow it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llm.arguments import DataArgument
from llm.data.chat.base_templates import saved_prompt_settings
from llm.data.chat.encoder import Encoder, Tokens
from llm.data.chat.prompts import PromptBuilder
from llm.data.chat.templates import ChatTemplate
from llm.data.formats.rows import RowError
from llm.data.long_texts import encode_texts
from llm.data.schemas.row_schema import Conversation
from llm.errors import InputError
from llm.evaluation.benchmarks.loading import QuestionSet
from llm.evaluation.benchmarks.questions import LETTERS, Question


@dataclass
class QuestionPrompt:
    question: Question
    prompt: Tokens
    continuations: list[Tokens]
    shots: int
    truncated: bool = False


class FewShotPrompter:
    def __init__(
        self, exam: QuestionSet, tokenizer: Any, chat: bool, limit: int, new_tokens: int
    ) -> None:
        """`limit` is for a prompt and its answer, and `new_tokens` an answer that is generated."""
        self.exam, self.task, self.tokenizer = exam, exam.task, tokenizer
        self.limit, self.new_tokens = limit, new_tokens
        self.encoder = Encoder(tokenizer, DataArgument())
        self.prompter = PromptBuilder(tokenizer) if chat else None
        before = _before_answer(tokenizer) if chat and exam.task.scoring != "number" else " "
        self.gap = before.removeprefix(lead := before.rstrip(" "))
        self.lead, self.skips_reasoning = self.encoder.continuation(lead), "</think>" in lead
        self._tokens = functools.cache(self._continuation)

    def ask(self, subject: str) -> list[QuestionPrompt]:
        questions = self.exam.questions[subject]
        asked = [
            QuestionPrompt(q, [], list(map(self._tokens, self.answers(q))), 0) for q in questions
        ]
        waiting = asked
        for count in range(self.exam.num_fewshot, -1, -1):
            shots = self.exam.shots.get(subject, [])[:count]
            prompts = self._prompts(subject, shots, [each.question for each in waiting])
            for each, prompt in zip(waiting, prompts, strict=True):
                each.prompt, each.shots = prompt + self.lead, count
            if not (waiting := [each for each in waiting if len(each.prompt) > self._room(each)]):
                break
        for each in waiting:  # the end is what the answer follows from
            opening = self.encoder.start_tokens
            if (room := self._room(each) - len(opening)) < 1:
                raise InputError(
                    f"{self.task.name}: an answer leaves no room for its question in "
                    f"{self.limit:,} tokens. Raise max_length."
                )
            each.prompt, each.truncated = opening + each.prompt[-room:], True
        return asked

    def answers(self, question: Question) -> Sequence[str]:
        by_letter = self.task.scoring == "letters"
        return LETTERS[: len(question.choices)] if by_letter else question.choices

    def _room(self, asked: QuestionPrompt) -> int:
        return self.limit - max(map(len, asked.continuations), default=self.new_tokens)

    def _continuation(self, answer: str) -> Tokens:
        """As it is tokenized after the prompt's last line, which all prompts have in common."""
        end = "\n" if self.prompter else "\n" + self.task.question.rpartition("\n")[2]
        before, both = self.encoder.tokens(end), self.encoder.tokens(end + self.gap + answer)
        tokens = both[len(before) :] if both[: len(before)] == before else []
        return tokens or self.encoder.continuation(self.gap + answer or " ")

    def _prompts(self, subject: str, shots: list[Question], asked: list[Question]) -> list[Tokens]:
        header = self.task.header_for(subject)
        solved = [(self._text(shot), self._solution(shot)) for shot in shots]
        if self.prompter is None:
            header += "".join(f"{question} {answer}\n\n" for question, answer in solved)
            texts = [header + self._text(question) for question in asked]
            encoded = encode_texts(self.tokenizer, texts)
            return [self.encoder.start_tokens + tokens for tokens in encoded]
        earlier = [text for pair in solved for text in pair]
        built = self.prompter.build([_chat(header, [*earlier, self._text(q)]) for q in asked])
        if errors := [error for error in built if isinstance(error, RowError)]:
            raise InputError(f"{self.task.name}: a question cannot be asked, as {errors[0]}.")
        return [prompt.tokens for prompt in built if not isinstance(prompt, RowError)]

    def _text(self, question: Question) -> str:
        options = "\n".join(f"{a}. {b}" for a, b in zip(LETTERS, question.choices, strict=False))
        text = question.text.strip() if self.task.scoring == "letters" else question.text
        return self.task.question.format(question=text, options=options)

    def _solution(self, shot: Question) -> str:
        return shot.answer if isinstance(shot.answer, str) else self.answers(shot)[shot.answer]


def _before_answer(tokenizer: Any) -> str:
    """What stands between the prompt and a reply, such as reasoning, which must stay empty."""
    frame = ChatTemplate(tokenizer).reply_frame(**saved_prompt_settings(tokenizer))
    return "\n</think>\n\n" if frame.opened == "<think>" else frame.before


def _chat(header: str, turns: list[str]) -> Conversation:
    """The header opens the first turn, since not every template has a system prompt."""
    texts, roles = [header + turns[0], *turns[1:]], ("user", "assistant")
    return Conversation([{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)])
