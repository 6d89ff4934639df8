"""Loads a benchmark's questions and shots, or a text, from files or from the hub."""

import dataclasses
import functools
import logging
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llm.arguments import TaskArgument
from llm.data.formats import SUFFIXES, read_rows, read_text, suffix_of
from llm.data.formats.json_text import record_of
from llm.data.formats.rows import RowError, SkippedLine
from llm.data.schemas.values import as_text, normalize_key
from llm.data.sources.source import Source, hub_sources
from llm.data.token_blocks import MAX_ERRORS_SHOWN
from llm.display import printable
from llm.errors import InputError
from llm.evaluation.benchmarks import discovery
from llm.evaluation.benchmarks.questions import (
    UNNAMED_COLUMNS,
    Question,
    is_header,
    read_question,
    resolve_ambiguous_answers,
)
from llm.evaluation.benchmarks.tasks import Task
from llm.stored import digest

logger = logging.getLogger(__name__)

BySubject = dict[str, list[Question]]


@dataclass
class QuestionSet:
    """One benchmark's questions, and the solved examples (shots) for its few-shot prompts."""

    task: Task
    source: str
    split: str
    questions: BySubject
    shots: BySubject
    num_fewshot: int
    # The names in the `subjects` argument that matched a subject or a category.
    matched_subjects: list[str]

    def category(self, subject: str) -> str | None:
        return self.questions[subject][0].category or self.task.categories.get(subject)

    def fingerprint(self) -> str:
        """The same for the same questions and shots, whatever their files' layout."""
        rows = [
            (subject, [(q.text, q.choices, q.answer) for q in questions])
            for part in (self.questions, self.shots)
            for subject, questions in part.items()
        ]
        return digest(repr(rows))


@dataclass
class PerplexityText:
    source: str
    split: str
    text: str


def load_question_set(task: Task, args: TaskArgument) -> QuestionSet:
    path, split, scored = _scored_sources(task, args, SUFFIXES)
    count = task.shots if args.num_fewshot is None else args.num_fewshot
    questions = _read(task, scored, args)
    question_set = QuestionSet(
        task, str(path.absolute()) if path else task.hub, split, questions, {}, count, []
    )

    names = {
        s: {normalize_key(s), normalize_key(question_set.category(s) or "")} for s in questions
    }
    question_set.matched_subjects = [
        n for n in args.subjects or () if _matches([n], set().union(*names.values()))
    ]
    chosen = [s for s in sorted(questions) if _matches(question_set.matched_subjects, names[s])]
    question_set.questions = {subject: questions[subject][: args.limit] for subject in chosen}
    if count:
        examples = _read(task, _shot_sources(task, path, split, dict(scored), args), args)
        question_set.shots = {subject: examples.get(subject, [])[:count] for subject in chosen}
        for subject, shots in question_set.shots.items():
            if len(shots) < count:
                raise InputError(
                    f"{task.name}: {printable(subject)} has {len(shots)} solved examples in a "
                    f"{' or '.join(task.shot_splits)} split beside {question_set.source}, and "
                    f"num_fewshot is {count}. Add that split, or lower num_fewshot."
                )
    return question_set


def load_text(task: Task, args: TaskArgument) -> PerplexityText:
    """Rows of `text` are joined by blank lines, as quantization papers join WikiText's."""
    path, split, sources = _scored_sources(task, args, discovery.TEXT_SUFFIXES)
    if path and split and len(names := dict(sources)) > 1:
        raise InputError(
            f"{path} has the {split} split of {', '.join(names):.200}. Name one of their files."
        )
    parts = []
    for _, source in sources:
        if source.table is None and suffix_of(source.files[0]) not in SUFFIXES:
            parts.append(read_text(source.files[0], args.encoding))
        else:
            parts += _parse_rows(source, source.rows(args.encoding), _text_of)
    return PerplexityText(str(path.absolute()) if path else task.hub, split, "\n\n".join(parts))


def _scored_sources(
    task: Task, args: TaskArgument, suffixes: Sequence[str]
) -> tuple[Path | None, str, list[tuple[str, Source]]]:
    """The task's local path, if any, the split to score, and its sources with their subjects."""
    if not (path := discovery.path_for(task.name, args)):
        return None, task.splits[0], _hub_sources(task, task.splits[0], args)
    found = discovery.find_files(path, suffixes)
    split = discovery.choose_split(path, found, task)
    return path, split, _file_sources(task, found[split])


def _matches(wanted: Iterable[str], names: set[str]) -> bool:
    return not wanted or any(normalize_key(name) in names for name in wanted)


def _text_of(record: Any, place: str) -> str:
    if not isinstance(record, dict) or "text" not in record:
        raise RowError("it has no `text`. Give plain text, or rows with that key")
    return as_text(record["text"] or "", "`text`")


def _file_sources(task: Task, by_subject: dict[str, list[Path]]) -> list[tuple[str, Source]]:
    if task.name not in ("choice", "ppl"):
        by_subject = discovery.without_copies(by_subject)
    return [(name, Source(str(f), (f,))) for name, files in by_subject.items() for f in files]


def _hub_sources(task: Task, split: str, args: TaskArgument) -> list[tuple[str, Source]]:
    names = {c: {normalize_key(c), task.categories.get(c, "")} for c in task.hub_configs}
    configs = [c for c in names if _matches(args.subjects or (), names[c])] or names
    try:
        return [
            (config, source)
            for config in configs
            for source in hub_sources(task.hub, False, name=config, split=split).values()
        ]
    except InputError as error:
        raise InputError(f"{error} Or give the files of {task.name} in data_path.") from None


def _shot_sources(
    task: Task, path: Path | None, scored: str, names: Container[str], args: TaskArgument
) -> list[tuple[str, Source]]:
    if path is None:
        return _hub_sources(task, task.shot_splits[0], args)
    around = discovery.files_around(path)
    for split in (split for split in task.shot_splits if split != scored):
        # Only files named like the scored ones, since the folder may hold any other data too.
        if files := {name: each for name, each in around.get(split, {}).items() if name in names}:
            return _file_sources(task, files)
    return []


def _read(task: Task, sources: list[tuple[str, Source]], args: TaskArgument) -> BySubject:
    by_subject: BySubject = {}
    has_choices = task.scoring != "number"
    for name, source in sources:
        if source.table is None:
            unnamed = UNNAMED_COLUMNS if has_choices else ("question", "answer")
            rows = read_rows(source.files[0], args.encoding, is_header, unnamed)
        else:
            rows = source.rows(None)
        questions = _parse_rows(source, rows, functools.partial(read_question, has_choices))
        for question in resolve_ambiguous_answers(questions):
            own = question.subject or question.category
            subject = (own or name) if has_choices else task.name
            by_subject.setdefault(subject, []).append(
                dataclasses.replace(question, subject=subject)
            )
    for subject, questions in by_subject.items():
        if len({question.category for question in questions}) > 1:
            raise InputError(f"The subject {subject!r:.60} has several categories. Give it one.")
    return by_subject


def _parse_rows(source: Source, rows: Iterator[Any], read: Any) -> list[Any]:
    """Reads every row. A bad one is an error, since a score over fewer rows would not compare."""
    found, faults = [], []
    for row in rows:
        place = source.place(row.file, row.line, row.item)
        try:
            if isinstance(content := row.content, SkippedLine):
                logger.warning(printable(f"{place}: {content.remark}."))
            else:
                found.append(read(record_of(content), place))
        except RowError as error:
            faults.append(printable(f"{place}: {error}."))
    if faults or not found:
        raise InputError(*faults[: MAX_ERRORS_SHOWN // 2] or [f"{source.label} has no rows."])
    return found
