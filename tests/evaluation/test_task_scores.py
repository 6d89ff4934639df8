"""Task scores on the user's rows: in `eval`, while training, and in reports."""

import csv
import json
import shutil

import pytest
import torch
from sklearn import metrics

from llm import cli
from llm.arguments import DataArgument, GenerateArgument, TaskArgument, TrainingArguments
from llm.data import load_splits
from llm.evaluation import evaluate
from llm.inference.engine import Engine
from llm.training import SFTTrainer, base_comparison
from tests.checkpoint.test_resume import stop_at
from tests.conftest import Job
from tests.data.test_real_templates import real_tokenizer
from tests.support import tiny
from tests.support.processes import run_on_ranks

LABELS = "billing,repairs,returns"
NASTY = "=1+1 <script>document.title='sprung'</script>"
WORDS = {"billing": "invoice", "repairs": "broken", "returns": "return"}


def ticket(number):
    team = list(WORDS)[number % 3]
    return {"Ticket ID": f"T-{number}", "Text": f"Order {number}: {WORDS[team]}", "Team": team}


def write_sheet(file, rows):
    with file.open("w", newline="") as text:
        writer = csv.DictWriter(text, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return file


def read_lines(file):
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]]


def classifier_keys(sheet):
    return {
        "dataset_name_or_path": sheet,
        "columns": '{"prompt": "Text", "response": "Team"}',
        "val_size": 12,
        "do_eval": True,
        "metrics": "classification",
        "max_new_tokens": 8,
        "per_device_train_batch_size": 12,
        "gradient_accumulation_steps": 1,
    }


@pytest.fixture(scope="module")
def tuned(model_dir, tmp_path_factory):
    """A folder with a classifier that stopped early, and its and its base's evaluations."""
    root = tmp_path_factory.mktemp("classifier")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        sheet = write_sheet(root / "tickets.csv", list(map(ticket, range(60))))
        keys = classifier_keys(sheet) | {"max_steps": 200, "eval_steps": 10, "logging_steps": 10}
        keys |= {"metric_for_best_model": "macro_f1", "early_stopping_patience": 2}
        assert cli.main(Job(model_dir, None, root / "run", None).words(**keys)) == 0
        rows = [*map(ticket, range(100, 112)), ticket(112) | {"Text": NASTY, "Team": "other"}]
        rows.append(ticket(113) | {"Team": "billing"})
        flags = [f"--data_path={write_sheet(root / 'later.csv', rows)}", "--metrics=classification"]
        flags += ["--max_new_tokens=8", "--disable_tqdm"]
        before = [f"--model_name_or_path={model_dir}", f"--columns={keys['columns']}"]
        assert cli.main(["eval", *flags, *before, f"--output_dir={root}/before"]) == 0
        after = [f"--model_name_or_path={root}/run", f"--output_dir={root}/after"]
        assert cli.main(["eval", *flags, *after]) == 0
    return root


def test_a_run_stops_early_with_its_best_weights_and_says_what_changed(tuned):
    record = json.loads((tuned / "run/run.json").read_text())
    progress, results = record["progress"], record["results"]
    assert progress["step"] == progress["best_step"] + 20 < 200
    assert (results["base_macro_f1"], results["tuned_macro_f1"], results["eval_macro_f1"]) == (
        0,
        1,
        1,
    )
    at_best = next(
        h for h in record["history"] if h["step"] == progress["best_step"] and "eval_loss" in h
    )
    assert results["tuned_loss"] == pytest.approx(at_best["eval_loss"], abs=5e-3)
    assert record["base_comparison"]["changes"] == {"fixed": 12, "broken": 0, "p_value": 2 / 2**12}
    assert sum(each["support"] for each in record["task_scores"]["dev"]["classes"].values()) == 12


def test_each_prediction_and_held_out_row_points_to_its_line(tuned):
    listed = read_lines(tuned / "run/validation_rows.jsonl")
    for name in ("dev", "base"):
        predictions = read_lines(tuned / f"run/{name}_predictions.jsonl")
        assert [{key: each[key] for key in listed[0]} for each in predictions] == listed
        for each in predictions:
            found = {"Ticket ID": each["id"], "Text": each["prompt"], "Team": each["reference"]}
            assert found == ticket(each["line"] - 2) and each["correct"] == (name == "dev")
            assert each["source"] == f"{tuned}/tickets.csv, line {each['line']}"


def test_eval_scores_what_generate_writes_as_scikit_learn_does(tuned, tmp_path):
    flags = [f"--model_name_or_path={tuned}/run", f"--dataset_name_or_path={tuned}/later.csv"]
    assert cli.main(["generate", *flags, "--max_new_tokens=8", f"--output_file={tmp_path}/g"]) == 0
    generated, predictions = (
        read_lines(tmp_path / "g"),
        read_lines(tuned / "after/predictions.jsonl"),
    )
    answers, references = ([row[key] for row in generated] for key in ("output", "tgt"))
    assert answers == [each["prediction"] for each in predictions]
    results = json.loads((tuned / "after/run.json").read_text())["results"]
    assert results["custom_label_accuracy"] == metrics.accuracy_score(references, answers) < 1
    expected = metrics.f1_score(references, answers, average="macro", labels=sorted({*references}))
    assert results["custom_macro_f1"] == pytest.approx(expected)
    assert "Confusion matrix" in (tuned / "after/report.txt").read_text()


def test_two_evaluations_are_compared_row_by_row(tuned, tmp_path, capsys):
    def compare(*words, status=0):
        capsys.readouterr()
        assert cli.main(["report", "--compare", *map(str, words)]) == status
        return "".join(capsys.readouterr())

    fixed = sum(each["correct"] for each in read_lines(tuned / "after/predictions.jsonl"))
    printed = compare(tuned / "before", tuned / "after", "--output_dir", tmp_path)
    assert f"Fixed: {fixed}. Broken: 0. The gain is more than noise" in printed
    with (tmp_path / "changed_rows.csv").open(encoding="utf-8-sig", newline="") as text:
        assert [row["change"] for row in csv.DictReader(text)] == ["fixed"] * fixed
    assert "Broken: 12. The loss" in compare(tuned / "run", tuned / "run/base_predictions.jsonl")
    assert "Losses at equal tokens" in (printed := compare(tuned / "run", tuned / "run"))
    assert "No row changed" in printed
    assert "no row in common" in compare(tuned / "run", tuned / "after", status=2)


def test_the_page_filters_the_wrong_rows(tuned, tmp_path):
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    assert cli.main(["report", str(tuned), f"--output_dir={tmp_path}"]) == 0
    assert f"'{NASTY}" in (tmp_path / "wrong_rows.csv").read_text()
    with api.sync_playwright() as driver:
        page, errors = driver.chromium.launch(executable_path=chromium).new_page(), []
        for event in ("pageerror", "console"):
            page.on(event, lambda detail: errors.append(detail))
        page.goto((tmp_path / "report.html").as_uri())
        assert "Before and after" in page.locator("article", has_text="run: dev").inner_text()
        section = page.locator("article", has_text="before:")
        rows = section.locator(".rows tbody tr:visible")
        assert rows.count() == 14
        section.get_by_label("Reference").select_option("billing")
        assert rows.count() == 5 and section.locator("output").inner_text() == "5"
        section.get_by_label("Search").fill("t-113")
        assert rows.count() == 1
        section.get_by_label("Reference").select_option(index=0)
        section.get_by_label("Search").fill("<script>")
        assert NASTY in rows.inner_text() and page.title() == "Sculler report" and not errors


@pytest.mark.parametrize("method", [{}, {"lora": True}, {"prefix_tuning": True}], ids=str)
@pytest.mark.parametrize("fast_path", [True, False])
def test_the_base_scores_are_those_of_the_untouched_model(method, fast_path, job, tuned, tmp_path):
    job.keys |= classifier_keys(tuned / "tickets.csv") | {"fast_path": fast_path}
    job.run(do_train=False, output_dir=tmp_path / "alone")
    job.run(**method, max_steps=1, eval_on_start=True)
    alone = job.record(tmp_path / "alone")["results"]["eval_loss"]
    assert job.record()["results"]["base_loss"] == pytest.approx(alone, rel=1e-5)
    assert read_lines(job.out / "base_predictions.jsonl") == read_lines(
        tmp_path / "alone/dev_predictions.jsonl"
    )


def test_the_base_is_scored_once_on_a_fixed_sample_and_changes_no_weight(
    job, tuned, tmp_path, monkeypatch
):
    monkeypatch.setattr(base_comparison, "_MAX_ROWS", 5)
    job.keys |= classifier_keys(tuned / "tickets.csv") | {"lora": True, "lora_dropout": 0.1}
    job.keys |= {"evaluation_strategy": "no", "labels": LABELS, "max_new_tokens": None}
    assert "Before" not in job.run(eval_base_model=False, output_dir=tmp_path / "off")
    assert "Before tuning, on 5 dev rows" in job.run(seed=1, output_dir=tmp_path / "other")
    stop_at(job, 2)
    printed = job.run()
    assert "Before tuning" not in printed and "Before and after tuning, on 5 dev rows" in printed
    assert job.weights() == job.weights(tmp_path / "off")
    ours, other = (
        read_lines(out / "base_predictions.jsonl") for out in (job.out, tmp_path / "other")
    )
    assert (
        ours == other
        and len(ours) == 5
        and len(read_lines(job.out / "dev_predictions.jsonl")) == 12
    )


def test_two_ranks_stop_and_score_as_one_does(job, tuned, tmp_path):
    job.keys |= classifier_keys(tuned / "tickets.csv") | {"labels": LABELS, "max_new_tokens": None}
    job.keys |= {"max_steps": 9, "early_stopping_patience": 1, "early_stopping_threshold": 9}
    job.run(output_dir=tmp_path / "one")
    run_on_ranks(2, job.words(per_device_train_batch_size=6))
    one, two = job.record(tmp_path / "one"), job.record()
    assert one["progress"]["step"] == two["progress"]["step"] == 2
    assert one["task_scores"] == two["task_scores"]
    for model in ("base", "tuned"):
        assert one["base_comparison"][model] == pytest.approx(
            two["base_comparison"][model], rel=1e-3
        )


def test_mistakes_show_before_any_training(job, tuned, tmp_path):
    job.keys |= classifier_keys(tuned / "tickets.csv")
    assert "macro_f1 is a score of the metric classification" in job.run(2, metrics="macro_f1")
    assert "needs its metric in metrics" in job.run(2, metric_for_best_model="field_f1")
    assert "is not valid JSON" in job.run(2, metrics="json")
    assert "'returns' is not one of the labels" in job.run(2, labels="billing,repairs")
    assert "early_stopping_patience needs scores" in job.run(
        2, do_eval=None, early_stopping_patience=1
    )
    assert not job.out.exists()
    flags = [f"--model_name_or_path={tuned}/run", f"--output_dir={job.out}", "--metrics=numeric"]
    unlabelled = write_sheet(tmp_path / "new.csv", [{"Text": "Hello"}])
    assert (
        cli.main(["eval", *flags, f"--data_path={unlabelled}"]) == cli.main(["eval", *flags]) == 2
    )
    printed = job.capsys.readouterr().err
    assert "line 2: it has no answer" in printed and "data_path is required" in printed


def test_a_python_function_picks_the_best_and_predict_returns_answers(tuned, tmp_path, tokenizer):
    def is_odd(prediction, reference, row):
        return row["Ticket ID"][-1] in "13579"

    columns = {"prompt": "Text", "response": "Team"}
    data = DataArgument(dataset_name_or_path=tuned / "tickets.csv", columns=columns, val_size=6)
    splits = load_splits(data, tokenizer)
    keys = {"max_steps": 2, "eval_steps": 1, "do_eval": True, "metric_for_best_model": "is_odd"}
    trainer = SFTTrainer(
        tiny.model(),
        TrainingArguments(output_dir=tmp_path, device="cpu", metrics=[is_odd], **keys),
        train_dataset=splits["train"],
        eval_dataset=splits["dev"],
        processing_class=tokenizer,
        gen_args=GenerateArgument(labels=LABELS),
    )
    trainer.train()
    trainer.save_results()
    predictions = read_lines(tmp_path / "dev_predictions.jsonl")
    assert trainer.state.best_metric == sum(each["line"] % 2 for each in predictions) / 6
    assert trainer.predict(splits["dev"]).predictions == [
        each["prediction"] for each in predictions
    ]


def test_rows_in_memory_are_scored_whole_and_without_reasoning(tokenizer, monkeypatch):
    """The model is made to write one reply, whatever it is asked."""
    reply = "<think>7?</think>\n<|im_start|> is\n18.0<|im_end|>"
    tokens, features = iter(tokenizer.encode(reply) * 2), Engine.features

    def forced(*args, **keys):
        hidden = features(*args, **keys)
        return torch.eye(tiny.VOCABULARY)[[next(tokens)] * len(hidden)]

    monkeypatch.setattr(Engine, "features", forced)
    (model := tiny.model()).set_output_embeddings(torch.nn.Identity())
    rows = [{"q": "a", "a": "<think>no</think>It is 18"}, {"q": "b", "a": "7"}]
    args = TaskArgument(metrics="numeric", columns={"prompt": "q", "response": "a"})
    report = evaluate(model, tokenizer, args, data=rows)
    first, _ = report.predictions
    assert (first["prediction"], first["reference"]) == ("<|im_start|> is\n18.0", "It is 18")
    assert first["output"].startswith("<think>") and report.results == {"custom_numeric_match": 0.5}


@pytest.mark.parametrize("lazy", [False, True])
def test_eval_and_training_agree_on_chats_with_reasoning_and_tool_calls(lazy, job, tmp_path):
    def chat(number, reply):
        turns = [("user", "Hi"), ("assistant", "Hello"), ("user", f"Order {number}?")]
        messages = [{"role": role, "content": text} for role, text in turns]
        return {"id": number, "messages": [*messages, {"role": "assistant", **reply}]}

    call = {"type": "function", "function": {"name": "find", "arguments": {"order": 1}}}
    replies = [{"content": "<think>\nHm\n</think>\n\nLate"}, {"content": "", "tool_calls": [call]}]
    data = tiny.write_rows(tmp_path / "rows.jsonl", (chat(n, replies[n % 2]) for n in range(20)))
    (tmp_path / "t.jinja").write_text(real_tokenizer("qwen3").chat_template)
    job.keys |= {"dataset_name_or_path": data, "chat_template": tmp_path / "t.jinja", "lazy": lazy}
    job.run(val_size=6, do_eval=True, metrics="token_f1", max_steps=1, max_new_tokens=3)
    flags = [f"--model_name_or_path={job.out}", f"--data_path={data}", "--max_new_tokens=3"]
    assert cli.main(["eval", *flags, "--metrics=token_f1", f"--output_dir={tmp_path}/e"]) == 0
    by_id = {each["id"]: each for each in read_lines(tmp_path / "e/predictions.jsonl")}
    assert by_id[0]["reference"] == "Late" and by_id[1]["reference"].startswith("<tool_call>")
    predictions = read_lines(job.out / "dev_predictions.jsonl")
    assert len(predictions) == 6
    for each in predictions:
        assert each == by_id[each["id"]] | {"number": each["number"]}


def test_eval_and_training_accept_any_of_a_rows_answers(tmp_path):
    model, tokenizer = tiny.model(), tiny.tokenizer()
    task = TaskArgument(metrics=["exact_match"], max_new_tokens=4)
    row = {"question": "my lamp", "answers": ["no"]}
    (alone,) = evaluate(model, tokenizer, task, data=[row]).predictions
    rows = [row | {"answers": {"text": ["no", alone["prediction"]]}}]
    (among,) = evaluate(model, tokenizer, task, data=rows).predictions
    assert (alone["correct"], among["correct"], among["reference"]) == (False, True, "no")

    data_args = DataArgument(eval_with_do_generation=True)
    dev = load_splits(data_args, tokenizer, ["dev"], data={"dev": rows})["dev"]
    args = TrainingArguments(output_dir=tmp_path, metrics="exact_match", do_eval=True, device="cpu")
    trainer = SFTTrainer(model, args, eval_dataset=dev, gen_args=GenerateArgument(max_new_tokens=4))
    scores = trainer.evaluate()
    assert (scores["eval_exact_match"], scores["eval_rougel"]) == (1, 1)
