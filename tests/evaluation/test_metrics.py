"""The task metrics, on text alone."""

import json
import pickle

import numpy as np
import pytest

from llm.arguments import TaskArgument
from llm.data.chat.prompts import Prompt
from llm.errors import InputError
from llm.evaluation.metrics import text
from llm.evaluation.metrics.scorer import Scorer
from llm.evaluation.task_rows import TaskRow, row_id
from llm.inference.reasoning import without_reasoning
from llm.reporting.predictions import count_changes, pair_rows
from llm.reporting.task_tables import score_tables, verdict


def row(references, record=None):
    first, *others = [references] if isinstance(references, str) else references
    return TaskRow(Prompt([1]), "prompt", first, 1, "rows.csv, line 2", 2, record, tuple(others))


def summary(metrics, pairs, **keys):
    scorer = Scorer(TaskArgument(metrics=metrics).metrics, **keys)
    rows = [row(references, {"weight": 3}) for _, references in pairs]
    predictions = [
        {"prediction": answer} | scorer.score_row(each, answer)
        for (answer, _), each in zip(pairs, rows, strict=True)
    ]
    return scorer.summarize(rows, predictions) | {"correct": [p["correct"] for p in predictions]}


@pytest.mark.parametrize(
    ("prediction", "reference", "is_match"),
    [
        (" billing\n", "billing", True),
        ("Billing", "billing", False),
        ("billing\nBecause it is about money.", "billing", False),
        ("cafe\u0301", "caf\u00e9", True),
        ("1,000.0", "1000", True),
        ("007", "7", False),
        ("35", "3.5", False),
        ("-5", "5", False),
        ("12345678901234567891", "12345678901234567890", False),
    ],
)
def test_exact_match_sees_the_whole_answer_and_numbers_by_value(prediction, reference, is_match):
    assert text.exact_match(prediction, reference) is is_match


@pytest.mark.parametrize(
    ("answer", "number"),
    [
        ("3 and 4 make 7.", 7),
        ("It costs $1,234.50.", 1234.5),
        ("#### 18.00\nCheck: 9 * 2", 18),
        ("So \\boxed{\\frac{3}{4}}, in 2 steps", 0.75),
        ("from 3-5", 5),
        ("a loss of -$20", -20),
        ("\u22124 degrees", -4),
        ("答案是-\uff11\uff12个", -12),
        ("1e3", 1000),
        ("25 m²", 25),
        ("25 cm^2 of CO₂", 25),
        ("\\boxed{5 \\text{ cm}^2}, in 3 steps", 5),
        ("#### Step 1: add\n40 + 2\n#### 2. Check\nIt is 42", 42),
        ("#### 18 dollars\nCheck: 9 * 2", 18),
        ("#### Final answer: 18\nCheck: 9 * 2", 18),
        ("1½ cups", 1.5),
        ("-2 3/4", -2.75),
        ("1/0", None),
        ("none", None),
    ],
)
def test_the_final_number(answer, number):
    assert text.final_number(answer) == number
    assert text.numeric_match(answer, str(number)) is (number is not None)


def test_token_f1_ignores_case_punctuation_and_articles():
    assert text.token_f1("The Cat, the cat isn't here", "a cat isnt there") == 2 * 2 / (4 + 3)


def test_token_f1_where_squads_would_be_wrong():
    assert text.token_f1("35 kg", "3.5 kg") == 0.5 and text.token_f1("3.50 kg", "3.5 kg") == 1
    assert text.token_f1("北京大学", "北京") == pytest.approx(2 / 3)
    assert text.token_f1("", "A") == 0 and text.token_f1("a", "A") == 1
    assert text.token_f1("-", "+") == 0


def test_classes_and_their_confusion():
    pairs = [("a", "a"), ("a", "a"), ("b", "a"), ("b ", "b"), ("I think b", "b"), ("d", "c")]
    found = summary("classification", pairs, labels=["a", "b", "c", "d", "e"])
    assert found["scores"] == {"label_accuracy": 0.5, "macro_f1": pytest.approx((0.8 + 0.5) / 4)}
    assert found["classes"]["a"] == {"precision": 1, "recall": 2 / 3, "f1": 0.8, "support": 3}
    assert found["confusion"] == {
        "a": {"a": 2, "b": 1},
        "b": {"(not a label)": 1, "b": 1},
        "c": {"d": 1},
    }


def test_many_classes_are_shown_as_their_commonest_confusions():
    pairs = [(f"c{n}", f"c{n}") for n in range(30)] + [("c1", "c2")] * 2 + [("c3", "c4")]
    counts = {"counts": {"rows": 33, "correct": 30, "answers_cut": 0}}
    *_, confusions = score_tables(summary("classification", pairs) | counts)
    assert confusions.rows == [["c2", "c1", "2"], ["c4", "c3", "1"]]


def test_json_by_field():
    reference = json.dumps({"n": 1, "ok": True, "tags": ["a", "b"], "to": {"city": None}})
    answers = [
        '{"to": {"city": null}, "tags": ["a", "b"], "ok": true, "n": 1.0}',
        '{"n": true, "ok": 1, "tags": ["b"], "to": {"city": "Oslo"}}',
        f"```json\n{reference}\n```",
        '{"n": NaN}',
        "[" * 5000,
    ]
    schema = {"type": "object", "properties": {"n": {"type": "number"}}}
    found = summary("json", [(answer, reference) for answer in answers], schema=schema)
    assert found["scores"] == {
        "json_match": 0.2,
        "valid_json": 0.4,
        "valid_schema": 0.2,
        "field_f1": 2 * 5 / (8 + 20),
    }
    assert found["fields"]["tags[]"] == {"precision": 1, "recall": 0.3, "f1": 6 / 13, "support": 10}
    assert found["fields"]["n"]["precision"] == 0.5 and "(other fields)" in found["fields"]


@pytest.mark.parametrize(
    ("metric", "labels", "message"),
    [
        ("json", None, "not valid JSON"),
        ("numeric", None, "no number"),
        ("token_f1", "ab", "labels"),
    ],
)
def test_a_reference_that_nothing_can_match_is_refused(metric, labels, message):
    with pytest.raises(InputError, match=f"rows.csv, line 2: its answer 'c' .*{message}"):
        Scorer([metric], labels).check_references([("rows.csv, line 2", "c")])


def test_a_function_from_a_file_and_one_from_python(tmp_path):
    def starts_right(prediction, reference):
        return np.bool_(prediction[0] == reference[0])

    (file := tmp_path / "mine.py").write_text(
        "SCALE = 2\n"
        "def sizes(prediction, reference, row):\n"
        "    return {'size': SCALE * len(prediction) * row['weight']}\n"
    )
    found = summary([starts_right, f"{file}:sizes"], [(" ab", "ax"), ("b", "a")])
    assert found == {"scores": {"starts_right": 0.5, "size": 9}, "correct": [True, False]}
    args = TaskArgument(metrics=starts_right)
    assert json.dumps(args.to_dict()["metrics"]) == '["python:starts_right"]'
    assert pickle.loads(pickle.dumps(args)).metrics == ["python:starts_right"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(a, b): return 1 / 0", "failed on rows.csv, line 2.*ZeroDivisionError"),
        ("def f(a, b): return 'good'", "returned 'good'"),
        ("def f(a, b): return float('nan')", "returned nan"),
        ("def f(a, b): return {'loss': 1}", "already is a score named loss"),
        ("def f(a): return 1", "must take"),
        ("def g(a, b): return 1", "no function named f"),
        ("def f(", "does not run: SyntaxError"),
    ],
)
def test_a_bad_function_gives_a_short_error(source, message, tmp_path):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(InputError, match=message):
        summary(f"{tmp_path}/mine.py:f", [("a", "b")])


@pytest.mark.parametrize(
    ("reply", "prompt_end", "answer"),
    [
        ("<think>\nIs it 3?\n</think>\n\n4\nexactly", "", "4\nexactly"),
        ("Is it 3?</think>4", "<think>\n", "4"),
        ("<think>It is 4", "", ""),
        ("It is 4", "assistant\n<think>\n", ""),
        ("4", "<think>\n\n</think>\n\n", "4"),
        ("<|channel|>analysis<|message|>3?<|end|><|channel|>final<|message|>4", "", "4"),
    ],
)
def test_reasoning_is_no_part_of_the_answer(reply, prompt_end, answer):
    assert without_reasoning(reply, prompt_end) == answer


def test_a_rows_id():
    assert row_id({"Order ID": 5, "ID": 7}) == 7 and row_id({"Ticket ID": "T-1"}) == "T-1"
    assert row_id({"paid": True}) is None


def test_rows_pair_in_any_order_and_few_changes_are_noise():
    def rows(marks):
        return [
            {"task": "custom", "prompt": str(n), "reference": "a", "correct": mark == "1"}
            for n, mark in enumerate(marks)
        ]

    changes = count_changes(pair_rows(rows("0000011"), rows("11111010")[::-1]))
    assert changes == {"fixed": 5, "broken": 1, "p_value": pytest.approx(2 * 7 / 64)}
    assert "could be noise" in verdict(changes)
    changes = count_changes(pair_rows(rows("111111"), rows("000000")))
    assert "The loss is more than noise (McNemar's test, p = 0.031)" in verdict(changes)


@pytest.mark.parametrize(
    ("metric", "pairs", "scores"),
    [
        ("exact_match", [("b", ["a", "b"]), ("c", ["a", "b"])], {"exact_match": 0.5}),
        ("token_f1", [("x y", ["z", "x y"]), ("x y", ["z", "x w"])], {"token_f1": 0.75}),
        ("numeric", [("7.0", ["seven", "7"]), ("8", ["seven", "7"])], {"numeric_match": 0.5}),
        (
            "classification",
            [("b", ["a", "b"]), ("c", ["a", "b"])],
            {"label_accuracy": 0.5, "macro_f1": 0.5},
        ),
        (
            "json",
            [("[1, 2]", ["[2, 1]", "[1, 2]"]), ("[1, 2]", ["no", "[5, 6]", "[1, 3]"])],
            {"json_match": 0.5, "valid_json": 1, "field_f1": 0.75},
        ),
    ],
)
def test_a_score_is_the_best_over_a_rows_references(metric, pairs, scores):
    Scorer([metric]).check_references([("line 2", *references) for _, references in pairs])
    found = summary([metric], pairs)
    assert (found["scores"], found["correct"]) == (scores, [True, False])
