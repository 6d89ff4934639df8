"""Benchmarks' files, in their own layouts and as users save them."""

import csv
import json

import pytest

from llm.arguments import TaskArgument
from llm.errors import InputError
from llm.evaluation.benchmarks.loading import load_question_set, load_text
from llm.evaluation.benchmarks.tasks import TASKS
from tests.conftest import shared_file
from tests.support import tiny


def load(task, path=None, **keys):
    args = TaskArgument(task=task, data_path=path and [str(path)], **keys)
    return (load_text if task == "ppl" else load_question_set)(TASKS[task], args)


def cells(exam, part="questions"):
    return {
        s: [(q.text, *q.choices, q.answer) for q in qs] for s, qs in getattr(exam, part).items()
    }


@pytest.mark.parametrize(
    ("task", "split", "count", "subjects"),
    [("mmlu", "test", 14042, 57), ("ceval", "val", 1346, 52)],
)
@pytest.mark.thorough
def test_every_cell_of_the_tables_is_read_as_it_is(task, split, count, subjects):
    root = shared_file(f"data/{task}")

    def plainly(split, most=None):
        found = {}
        for file in (root / split).glob("*.csv"):
            with file.open(newline="", encoding="utf-8") as text:
                rows = list(csv.reader(text))
            rows = [row[1:7] for row in rows[1:]] if task == "ceval" else rows
            found[file.stem.removesuffix(f"_{split}")] = [
                (*row[:5], "ABCD".index(row[5])) for row in rows[:most]
            ]
        return found

    expected = plainly(split)
    assert (sum(map(len, expected.values())), len(expected)) == (count, subjects)
    for path in (root, root / split, root.parent):
        exam = load(task, path)
        assert cells(exam) == expected and cells(exam, "shots") == plainly("dev", 5)
    assert set(TASKS[task].categories) == set(expected)


def test_arc_and_gsm8k_are_read_whole():
    root = shared_file("data/arc")
    exam = load("arc", root)
    assert {s: len(q) for s, q in exam.questions.items()} == {
        "ARC-Challenge": 1172,
        "ARC-Easy": 2376,
    }
    for subject, questions in exam.questions.items():
        rows = map(json.loads, (root / subject / f"{subject}-Test.jsonl").read_text().splitlines())
        for question, row in zip(questions, rows, strict=True):
            choices = row["question"]["choices"]
            assert (question.id, question.text) == (row["id"], row["question"]["stem"])
            assert list(question.choices) == [choice["text"] for choice in choices]
            assert choices[question.answer]["label"] == row["answerKey"]
    assert list(load("arc", root / "ARC-Easy", num_fewshot=2).shots) == ["ARC-Easy"]
    for path in ("gsm8k", "gsm8k/test.jsonl"):
        exam = load("gsm8k", root.parent / path)
        assert (len(exam.questions["gsm8k"]), len(exam.shots["gsm8k"])) == (1319, 5)


OWN = [('Say, "None"\nor', "None", "N/A", "0.50", 2), ("Two?", "x", "y", 0)]


@pytest.mark.parametrize(
    "content",
    [
        'Question;A;B;C;Answer\r\n"Say, ""None""\nor";None;N/A;0.50;c\r\nTwo?;x;y;;A\r\n;;;;\r\n',
        [{"question": q, "choices": choices, "answer": answer} for q, *choices, answer in OWN],
        [{"question": q, "options": choices, "answer": choices[n]} for q, *choices, n in OWN],
        [
            {"question": q, **dict(zip("ABC", c, strict=False)), "label": "ABC"[n]}
            for q, *c, n in OWN
        ],
        [
            {
                "question": q,
                "choices": {"text": c, "label": [*"123"][: len(c)]},
                "answerKey": f"{n + 1}",
            }
            for q, *c, n in OWN
        ],
    ],
)
def test_a_users_own_file(content, tmp_path):
    if isinstance(content, str):
        (file := tmp_path / "quiz.csv").write_bytes(content.encode("utf-8-sig"))
    else:
        file = tiny.write_rows(tmp_path / "quiz.jsonl", content)
    assert cells(load("choice", file)) == {"quiz": OWN}


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ({"choices": ["a", "b"]}, "no `answer`"),
        ({"choices": ["a", "b"], "answer": "C"}, "does not name exactly one choice"),
        ({"choices": ["a", "b"], "answer": 2}, "does not name exactly one choice"),
        ({"choices": ["2", "1"], "answer": "1"}, "does not name exactly one choice"),
        ({"choices": ["a"], "answer": "A"}, "2 to 26"),
        ({"choices": ["a", None], "answer": "A"}, "a choice must be text"),
    ],
)
def test_a_bad_question_is_an_error_with_its_line(row, fault, tmp_path):
    good = {"question": "?", "choices": ["a", "b"], "answer": 0}
    with pytest.raises(InputError, match=f"line 2: .*{fault}"):
        load("choice", tiny.write_rows(tmp_path / "q.jsonl", [good, {"question": "?"} | row]))


def test_own_answers_are_all_letters_or_texts_and_no_file_or_category_is_lost(tmp_path):
    rows = [
        {"question": "?", "choices": ["the", "a", "an"], "answer": each} for each in ("a", "an")
    ]
    tiny.write_rows(tmp_path / "all.jsonl", rows)
    tiny.write_rows(tmp_path / "license_exam.jsonl", rows[:1])
    tiny.write_rows(tmp_path / "data/q.jsonl", [rows[1] | {"category": each} for each in "xy"])
    found = {s: [q.answer for q in qs] for s, qs in load("choice", tmp_path).questions.items()}
    assert found == {"all": [1, 2], "license_exam": [0], "x": [2], "y": [2]}
    for name in ("a_test.txt", "b_test.txt"):
        (tmp_path / name).write_text("text")
    with pytest.raises(InputError, match="test split of a, b"):
        load("ppl", tmp_path)


def test_copies_beside_the_original_files_are_not_scored_twice(tmp_path):
    row = {"question": "?", "answer": "#### 1"}
    for name in ("test", "test_socratic", "train", "train_socratic"):
        tiny.write_rows(tmp_path / f"gsm/data/{name}.jsonl", [row | {"question": name}])
    exam = load("gsm8k", tmp_path / "gsm", num_fewshot=1)
    assert [cells(exam), cells(exam, "shots")] == [
        {"gsm8k": [(n, "#### 1")]} for n in ("test", "train")
    ]
    file = tiny.write_rows(
        tmp_path / "ARC-Easy/ARC-Easy-Test.jsonl", [row | {"A": "a", "B": "b", "answer": "B"}]
    )
    file.with_suffix(".csv").write_text("questionID,AnswerKey\n")
    assert cells(load("arc", file.parent)) == {"ARC-Easy": [("?", "a", "b", 1)]}


def test_shots_come_neither_from_the_scored_split_nor_from_other_data(tmp_path):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/law_dev.csv").write_text("q,a,b,c,d,A\n" * 5)
    with pytest.raises(InputError, match="law has 0 solved examples"):
        load("mmlu", tmp_path / "dev")
    for name in ("sums_test.jsonl", "other/train.jsonl"):
        tiny.write_rows(tmp_path / name, [{"question": "?", "answer": "1"}] * 5)
    with pytest.raises(InputError, match="has 0 solved examples"):
        load("gsm8k", tmp_path / "sums_test.jsonl")


def test_the_hubs_layouts(monkeypatch):
    datasets = pytest.importorskip("datasets")
    letters = datasets.ClassLabel(names=[*"ABCD"])
    tables = {
        "cais/mmlu": {"question": "q", "subject": "virology", "choices": [*"wxyz"], "answer": 3},
        "ceval/ceval-exam": {
            "id": 0,
            "question": "q",
            **dict(zip("ABCD", "wxyz", strict=True)),
            "answer": "D",
        },
        "allenai/ai2_arc": {
            "question": "q",
            "choices": {"text": [*"wxyz"], "label": [*"1234"]},
            "answerKey": "4",
        },
        "openai/gsm8k": {"question": "q", "answer": "#### 4"},
        "Salesforce/wikitext": {"text": "a line\n"},
    }
    asked = []

    def load_dataset(path, lazy, split, options):
        asked.append(f"{options['name']}/{split}")
        table = datasets.Dataset.from_list([tables[path]] * 5)
        return table.cast_column("answer", letters) if "mmlu" in path else table

    monkeypatch.setattr("llm.data.sources.source.load_hub_dataset", load_dataset)
    for task, subject in {"mmlu": "virology", "ceval": "law", "arc": "ARC-Easy"}.items():
        assert cells(load(task, subjects=subject, limit=1)) == {subject: [("q", *"wxyz", 3)]}
    assert load("gsm8k").questions["gsm8k"][0].answer == "#### 4"
    assert load("ppl").text == "\n\n".join(["a line\n"] * 5)
    assert asked == [
        *("all/test", "all/dev", "law/val", "law/dev", "ARC-Easy/test"),
        *("main/test", "main/train", "wikitext-2-raw-v1/test"),
    ]
