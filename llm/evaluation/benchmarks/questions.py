"""Reads a row as a question, in the layouts of the benchmarks' own files and of the hub."""

import string
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from llm.data.formats.rows import RowError, check_decoded
from llm.data.schemas.values import as_structure, as_text, normalize_key, with_normalized_keys

LETTERS = string.ascii_uppercase
# MMLU's files have no header.
UNNAMED_COLUMNS = ("question", "A", "B", "C", "D", "answer")
_NAMES = ("id", "subject", "category")
_ANSWER_KEYS = ("answer", "answerkey", "answer_key", "label")


@dataclass(frozen=True)
class Question:
    text: str
    choices: tuple[str, ...]
    # The index of the right choice or, without choices, the worked solution.
    answer: int | str
    id: str | None = None
    subject: str | None = None
    category: str | None = None
    # The index of the choice whose text equals the answer, and whether the answer is not also a
    # letter or a label.
    by_text: int | None = None
    is_text_only: bool = False
    # Its file and line.
    source: str = field(default="", compare=False)


def is_header(names: Sequence[str]) -> bool:
    return "question" in {normalize_key(name[:200]) for name in names}


def read_question(has_choices: bool, record: Any, source: str) -> Question:
    if not isinstance(record, dict):
        raise RowError("each row must be a JSON object")
    row = with_normalized_keys(record)
    if isinstance(nested := row.get("question"), dict):  # AI2's layout
        row |= {"question": nested.get("stem"), "choices": nested.get("choices")}
    text = as_text(row.get("question"), "`question`")
    answer = next((row[key] for key in _ANSWER_KEYS if row.get(key, "") != ""), None)
    if answer is None:
        raise RowError(f"it has no `answer`, only {', '.join(row):.200}. Use a split with answers")
    names: dict[str, Any] = {k: as_text(row[k], f"`{k}`") for k in _NAMES if k in row}
    if has_choices:
        choices, labels = _choices(row, {normalize_key(key) for key in record})
        by_label, by_text = _answer_indices(answer, choices, labels)
        index = by_text if by_label is None else by_label
        if index is None:
            way_out = f"Use {', '.join(labels):.80}"
            raise RowError(f"its answer {answer!r:.40} does not name exactly one choice. {way_out}")
        question = Question(
            text, choices, index, by_text=by_text, is_text_only=by_label is None, **names
        )
    else:
        question = Question(text, (), as_text(answer, "`answer`"), **names)
    check_decoded("".join([text, *question.choices, str(question.answer), *names.values()]))
    return replace(question, source=source)


def resolve_ambiguous_answers(questions: list[Question]) -> list[Question]:
    """The answer "a" may be a letter or a choice's text. It is text if any other answer is."""
    if not any(question.is_text_only for question in questions):
        return questions
    return [q if q.by_text is None else replace(q, answer=q.by_text) for q in questions]


def _choices(row: dict[str, Any], keys: set[str]) -> tuple[tuple[str, ...], list[str]]:
    listed = row.get("choices", row.get("options"))
    labels: list[Any] = []
    if listed is None:
        letters = LETTERS.lower()
        count = next((n for n, letter in enumerate(letters) if letter not in keys), len(letters))
        listed = [row.get(letter, "") for letter in letters[:count]]
        while listed and listed[-1] == "":  # a table has columns for its longest question
            listed.pop()
    elif isinstance(listed := as_structure(listed, "`choices`"), dict):
        is_columnar = isinstance(listed.get("text"), list)
        labels = listed.get("label", []) if is_columnar else list(listed)
        listed = listed["text"] if is_columnar else list(listed.values())
    elif isinstance(listed, list) and all(isinstance(choice, dict) for choice in listed):
        labels = [choice["label"] for choice in listed if "label" in choice]
        listed = [choice.get("text") for choice in listed]
    if not isinstance(listed, list) or not 2 <= len(listed) <= len(LETTERS):
        raise RowError("it needs 2 to 26 choices, as a list `choices` or as columns A, B and so on")
    if not isinstance(labels, list) or len(labels) not in (0, len(listed)):
        raise RowError("its choices need a label each, or none")
    choices = tuple(as_text(choice, "a choice") for choice in listed)
    return choices, [str(label) for label in labels or LETTERS[: len(listed)]]


def _answer_indices(
    answer: Any, choices: Sequence[str], labels: list[str]
) -> tuple[int | None, ...]:
    """The answer's index if read as a label, and if read as a choice's text.

    A JSON integer counts from 0, as on the hub.
    """
    word, by_label = as_text(answer, "`answer`").strip(), None
    if word.upper() in (upper := [label.upper() for label in labels]):
        by_label = upper.index(word.upper())
    elif type(answer) is int and 0 <= answer < len(choices):
        by_label = answer
    texts = [choice.strip() for choice in choices]
    # A small number may be an index, from 0 or from 1, as well as a choice's text.
    is_unclear = by_label is None and word in map(str, range(len(choices) + 1))
    return by_label, texts.index(word) if texts.count(word) == 1 and not is_unclear else None
