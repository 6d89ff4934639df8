"""`sculler eval`, `evaluate`, and the same scores in a training run."""

import json
import math
import signal
import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from llm import cli
from llm.arguments import DataArgument, TaskArgument
from llm.data.chat.base_templates import choose_template
from llm.evaluation import evaluate
from llm.evaluation.benchmarks.grading import extract_numbers
from llm.evaluation.benchmarks.loading import load_question_set
from llm.evaluation.benchmarks.prompting import FewShotPrompter
from llm.evaluation.benchmarks.tasks import TASKS
from llm.evaluation.rouge_bleu import rouge_and_bleu
from llm.inference.engine import Engine, NotFiniteError
from tests.conftest import SMOLLM, shared_file
from tests.data.test_real_templates import real_tokenizer
from tests.inference.test_engine import stock_reply, stock_score, untied
from tests.support import tiny
from tests.support.processes import run_on_ranks
from tests.support.tuning import load_stock, save_base

SIZES = {"astronomy": 7, "college_physics": 3, "world_religions": 4}
HEADER = "The following are multiple choice questions (with answers) about world religions.\n\n"
ASK = "{}?\nA. {{x}}\nB. None\nC. y\nD. z\nAnswer:"
TEXT = "Where is the parcel with my radio? " * 12


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("benchmarks")
    for split in ("test", "dev"):
        (root / "mmlu" / split).mkdir(parents=True)
        for subject, size in SIZES.items():
            texts = [f"{split} {n}" + " order" * n for n in range(size if split == "test" else 5)]
            rows = [f"{text}?,{{x}},None,y,z,{'ABCD'[n % 4]}\n" for n, text in enumerate(texts)]
            (root / f"mmlu/{split}/{subject}_{split}.csv").write_text("".join(rows))
    for split in ("test", "train"):
        rows = [{"question": f"{split} {n}?", "answer": f"So.\n#### 1,00{n}"} for n in range(5)]
        tiny.write_rows(root / f"gsm8k/{split}.jsonl", rows)
    choices = [
        {"text": text, "label": str(n)} for n, text in enumerate(["a", "my parcel", "team"], 1)
    ]
    rows = [
        {"question": {"stem": f"Why {n}?", "choices": choices}, "answerKey": "2"} for n in range(4)
    ]
    tiny.write_rows(root / "arc/ARC-Easy/ARC-Easy-Test.jsonl", rows)
    (root / "wikitext-2").mkdir()
    (root / "wikitext-2/wiki.test.raw").write_text(TEXT)
    return root


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("untied"), tie_word_embeddings=False)


@pytest.fixture
def run(model_dir, data, tmp_path, capsys):
    def run(*flags, out="out", status=0):
        capsys.readouterr()
        common = [f"--model_name_or_path={model_dir}", f"--data_path={data}", "--disable_tqdm"]
        found = cli.main(["eval", *common, f"--output_dir={tmp_path / out}", *flags])
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return run


def score(data, task, model=None, template=tiny.CHATML, **keys):
    args = TaskArgument(task=task, data_path=[str(data)], **keys)
    return evaluate(model or untied(), tiny.tokenizer(template), args)


def expected_scores(prompt, answers):
    tokenizer = tiny.tokenizer()
    context = tokenizer.encode(prompt)
    ends = [tokenizer.encode(prompt + answer)[len(context) :] for answer in answers]
    return pytest.approx([stock_score(untied(), context, end) for end in ends], abs=1e-4)


def read(folder):
    lines = (folder / "predictions.jsonl").read_text().split("\n")[:-1]
    return json.loads((folder / "run.json").read_text()), list(map(json.loads, lines))


def test_mmlu_is_asked_as_the_protocol_says(data):
    report = score(data, "mmlu", num_fewshot=2, subjects="Humanities", limit=2)
    shots = f"{ASK.format('dev 0')} A\n\n{ASK.format('dev 1 order')} B\n\n"
    prompt = HEADER + shots + ASK.format("test 1 order")
    assert len(report.predictions) == 2
    assert report.predictions[1]["log_probabilities"] == expected_scores(
        prompt, [" A", " B", " C", " D"]
    )


def test_in_the_chat_template_shots_are_turns(data, tokenizer):
    report = score(
        data, "mmlu", num_fewshot=1, subjects="world religions", apply_chat_template=True
    )
    texts = [HEADER + ASK.format("dev 0"), "A", ASK.format("test 0")]
    chat = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert report.predictions[0]["log_probabilities"] == expected_scores(prompt, "ABCD")


@pytest.mark.parametrize(
    ("name", "thinks"),
    [("qwen3", None), ("qwen3", False), ("qwen3", True), ("deepseek_r1_distill", None)],
)
def test_choices_follow_reasoning_that_is_empty_and_closed(name, thinks, data):
    tokenizer = real_tokenizer(name)
    choose_template(DataArgument(enable_thinking=thinks), tokenizer)
    exam = load_question_set(TASKS["arc"], TaskArgument(task="arc", data_path=[str(data)]))
    asked = FewShotPrompter(exam, tokenizer, True, 999, 0).build("ARC-Easy")[0]
    text = tokenizer.decode(asked.prompt + asked.continuations[1])
    assert text.endswith("<think>\n\n</think>\n\nmy parcel") and text.count("think>") == 2


def test_arc_scores_the_choices_texts(data):
    found = score(data, "arc").predictions[0]
    texts, scores = found["choices"], found["log_probabilities"]
    assert scores == expected_scores("Question: Why 0?\nAnswer:", [f" {text}" for text in texts])
    norms = [each / len(text) for each, text in zip(scores, texts, strict=True)]
    assert found["prediction_norm"] == "ABC"[norms.index(max(norms))] != found["prediction"]


def test_gsm8k_generates_greedily_and_compares_numbers(data, tokenizer, monkeypatch):
    model = untied()
    model.generation_config.update(repetition_penalty=9.0)
    found = score(data, "gsm8k", model, num_fewshot=1, max_new_tokens=9).predictions[2]
    prompt = "Question: train 0?\nAnswer: So.\n#### 1,000\n\nQuestion: test 2?\nAnswer:"
    tokens = stock_reply(untied(), tokenizer.encode(prompt), 9)
    assert (found["output"], found["answer"]) == (tokenizer.decode(tokens), "1002")
    monkeypatch.setattr(
        "llm.inference.detokenizer.decode",
        lambda _, tokens, __: "#### 1,002. or $1003 Question: 7" * len(tokens),
    )
    marks = [(each["acc"], each["acc_flexible"]) for each in score(data, "gsm8k").predictions]
    assert marks[1:4] == [(False, False), (True, False), (False, True)]
    assert extract_numbers("no number") == (None, None)
    assert extract_numbers("#### -3.5\n#### 2") == ("-3.5", "2")


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_perplexity_is_over_every_token(family, tokenizer, tmp_path):
    (file := tmp_path / "text.txt").write_text(TEXT)
    model, tokens = tiny.model(family), tokenizer.encode(TEXT)
    tokenizer.bos_token = "<|im_start|>"
    if family == "gemma2":
        windows = [[tokenizer.bos_token_id, *tokens[n : n + 25]] for n in range(0, len(tokens), 25)]
    else:
        windows = [tokens[n : n + 26] for n in range(0, len(tokens) - 1, 25)]
    assert 1 < len(windows[-1]) < 26
    batches = [torch.tensor([window]) for window in windows]
    total = sum(model(x, labels=x).loss.item() * (x.numel() - 1) for x in batches)
    report = evaluate(model, tokenizer, TaskArgument(task="ppl", data_path=[file], ppl_length=26))
    counts = report.tasks["ppl"]["counts"]
    assert counts["tokens_scored"] == len(tokens) - (family == "llama")
    assert counts["tokens_left_over"] == 0
    wanted = math.exp(total / counts["tokens_scored"])
    assert report.results == {"ppl_perplexity": pytest.approx(wanted, rel=1e-4)}


def test_perplexity_may_be_over_whole_windows(data, tokenizer):
    tokens = torch.tensor(tokenizer.encode(TEXT))
    windows = tokens[: len(tokens) // 25 * 25].view(-1, 25)
    for limit in (None, 2):
        report = score(data, "ppl", ppl_length=25, limit=limit, ppl_protocol="whole_windows")
        loss = untied()(windows[:limit], labels=windows[:limit]).loss.item()
        assert report.results == {"ppl_perplexity": pytest.approx(math.exp(loss), rel=1e-5)}
    assert report.tasks["ppl"]["counts"] == {
        "windows": 2,
        "tokens": len(tokens),
        "tokens_scored": 48,
        "tokens_left_over": len(tokens) - 50,
    }


def test_prompts_that_do_not_fit_lose_shots_and_then_their_start(data, tokenizer, caplog):
    header = HEADER.replace("world religions", "astronomy")
    prompt = header + f"{ASK.format('dev 0')} A\n\n" + ASK.format("test 3" + " order" * 3)
    report = score(
        data,
        "mmlu",
        subjects="astronomy",
        max_length=max(len(tokenizer.encode(f"{prompt} {letter}")) for letter in "ABCD"),
    )
    shots = [each["shots"] for each in report.predictions]
    assert shots == [1, 1, 1, 1, 0, 0, 0] and "7 of 7 prompts lose shots" in caplog.text
    for count in set(shots):
        same = score(data, "mmlu", subjects="astronomy", num_fewshot=count).predictions
        ours, whole = (each[shots.index(count)] for each in (report.predictions, same))
        assert ours["log_probabilities"] == pytest.approx(whole["log_probabilities"], abs=1e-4)
    report = score(data, "mmlu", tiny.model("gpt2", n_positions=32))
    assert report.tasks["mmlu"]["counts"] == {
        "questions": 14,
        "with_fewer_shots": 14,
        "truncated": 14,
    }


def test_the_command_reports_every_task(run, tmp_path, model_dir):
    flags = ["--task=mmlu,gsm8k,arc,ppl", "--max_new_tokens=4", "--run_group=g"]
    printed = run(*flags)
    record, predictions = read(tmp_path / "out")
    assert (tmp_path / "out/report.txt").read_text() in printed and "5-shot" in printed
    assert (record["status"], record["group"], record["model"]["name"]) == (
        "finished",
        "g",
        str(model_dir),
    )
    assert len(predictions) == 14 + 5 + 4 + 1 and not list((tmp_path / "out").glob(".*"))

    marks = {s: [p["acc"] for p in predictions if p.get("subject") == s] for s in SIZES}
    every, results = [mark for some in marks.values() for mark in some], record["results"]
    errors = [statistics.stdev(some) / len(some) ** 0.5 for some in marks.values()]
    assert results["mmlu_acc"] == statistics.fmean(every) != results["mmlu_macro_acc"]
    assert results["mmlu_acc_stderr"] == pytest.approx(statistics.stdev(every) / 14**0.5)
    assert results["mmlu_macro_acc"] == statistics.fmean(map(statistics.fmean, marks.values()))
    assert results["mmlu_macro_acc_stderr"] == pytest.approx(math.hypot(*errors) / 3)
    assert record["tasks"]["mmlu"]["categories"]["stem"]["acc"] == statistics.fmean(every[:10])
    assert results["inference_tokens_per_second"] > 0

    assert "finished run of `sculler eval`" in run(*flags, status=2)
    run(*flags, "--batch_size=1", "--overwrite_output_dir", '--max_memory={"cpu": "100KB"}')
    again, others = read(tmp_path / "out")
    assert [p.get("prediction") for p in others] == [p.get("prediction") for p in predictions]
    assert "disk" in again["execution"]["device_map"].values() and again["fallbacks"]


def test_an_interrupted_evaluation_goes_on_where_it_stopped(run, tmp_path, monkeypatch):
    flags = ["--task=gsm8k,mmlu", "--max_new_tokens=2", "--batch_size=2"]
    run(*flags, out="whole")
    features, passes = Engine.features, iter(range(11))

    def interrupted(*args, **keys):
        if next(passes, None) is None:
            raise KeyboardInterrupt
        return features(*args, **keys)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "features", interrupted)
        assert "answers so far are kept" in run(*flags, status=130)
    assert json.loads((tmp_path / "out/run.json").read_text())["status"] == "interrupted"
    assert "other weights" in run(*flags, "--dtype=bfloat16", status=2)
    with (tmp_path / "out" / ".sculler-answers.jsonl").open("a") as journal:
        journal.write('\n["cut sho')
    assert "Resuming, with the 12 answers" in run(*flags)
    (whole, expected), (resumed, found) = read(tmp_path / "whole"), read(tmp_path / "out")
    assert [p["prediction"] for p in found] == [p["prediction"] for p in expected]
    assert resumed["execution"]["resumed_answers"] == 12
    assert resumed["execution"]["computed_tokens"] < 0.8 * whole["execution"]["computed_tokens"]


def test_faults_come_before_any_output(run, tmp_path, model_dir):
    assert "Try astronomy" in run("--task=mmlu", "--subjects=astronmy", status=2)
    assert "exactly one folder named ceval" in run("--task=mmlu,ceval", status=2)
    assert "num_fewshot is 6" in run("--task=mmlu", "--num_fewshot=6", status=2)
    assert "no chat template" in run(
        "--task=arc", "--apply_chat_template", "--chat_template=none", status=2
    )
    assert "did not write" in run("--task=arc", out=model_dir, status=2)
    assert not (tmp_path / "out").exists()
    printed = run("--task=arc", "--ppl_length=9", "--default_system=x")
    assert "default_system (apply_chat_template is off); ppl_length (ppl is not" in printed


def test_text_metrics_by_hand():
    found = rouge_and_bleu([("abcde", "abcdxx"), ("", "你好"), ("a", "")])
    assert (found["rouge1"], found["rouge2"]) == (4 / 7, 3 / 6)
    assert found["rougel"] == pytest.approx(2.44 * 0.8 * (2 / 3) / (2 / 3 + 1.44 * 0.8) / 3)
    precisions = 4 / 6 * 3 / 4 * 2 / 3 * 1 / 2
    assert found["bleu4"] == pytest.approx(precisions**0.25 * math.exp(1 - 8 / 6))
    assert set(rouge_and_bleu([("", "")]).values()) == {0}


@given(st.text("abc", min_size=1, max_size=70), st.text("abc", min_size=1, max_size=70))
def test_rouge_l_has_the_longest_common_subsequence(output, reference):
    row = [0] * (len(reference) + 1)
    for ours in output:
        last, row = row, [0]
        for n, theirs in enumerate(reference):
            row.append(last[n] + 1 if ours == theirs else max(row[-1], last[n + 1]))
    expected = 2.44 * row[-1] / (len(output) + 1.44 * len(reference))
    assert rouge_and_bleu([(output, reference)])["rougel"] == pytest.approx(expected)


GENERATING = {"do_eval": True, "eval_with_do_generation": True, "save_generation_output": True}


def generated(folder):
    return list(map(json.loads, (folder / "generated_output.json").read_text().split("\n")[:-1]))


@pytest.mark.parametrize("template", [None, "none"])
def test_a_run_generates_from_its_best_weights(template, job, data_dir):
    keys = {"load_best_model_at_end": True, "eval_steps": 2, "chat_template": template}
    keys["greater_is_better"] = True  # so that the highest loss, an early one, is best
    printed = job.run(**GENERATING, **keys, lora=True, recompute=True, max_new_tokens=12)
    record, found = job.record(), generated(job.out)
    assert record["progress"]["best_step"] < 6 and "rougel 0." in printed
    flags = [f"--model_name_or_path={job.out}", f"--dataset_name_or_path={data_dir}/dev.json"]
    assert cli.main(["generate", *flags, "--max_new_tokens=12", f"--output_file={job.out}/g"]) == 0
    expected = map(json.loads, (job.out / "g").read_text().split("\n")[:-1])
    assert [(line["output"], line["tgt"], line["prompt"]) for line in found] == [
        (line["output"], line["tgt"], line["input"]["src"]) for line in expected
    ]
    for name, value in rouge_and_bleu([(line["output"], line["tgt"]) for line in found]).items():
        assert record["results"][f"eval_{name}"] == value


def test_scoring_leaves_training_as_it_was_and_ends_with_the_benchmarks(job, data, tmp_path):
    job.keys |= {"lora": True, "lora_dropout": 0.1, "do_eval": True, "eval_steps": 3}
    assert "top_p (nothing is generated)" in job.run(output_dir=tmp_path / "plain", top_p=0.5)
    tasks = json.dumps({"task": "mmlu,ppl", "data_path": str(data), "num_fewshot": 1})
    keys = {
        "eval_tasks": tasks,
        "eval_tasks_strategy": "evaluation",
        "top_p": 0.5,
        "max_length": 99,
    }
    printed = job.run(**GENERATING, **keys, metric_for_best_model="ppl_perplexity")
    assert job.weights() == job.weights(tmp_path / "plain") and "world_religions" in printed
    record, predictions = read(job.out)
    logged = [log["eval_ppl_perplexity"] for log in record["history"] if "eval_loss" in log]
    assert len(set(logged)) == 2 and record["progress"]["best_metric"] == min(logged)
    expected = score(data, "mmlu,ppl", load_stock(job.out), num_fewshot=1)
    assert logged[-1] == pytest.approx(expected.results["ppl_perplexity"], rel=1e-5)
    assert record["results"]["eval_mmlu_acc"] == expected.results["mmlu_acc"]
    assert len(predictions) == 15 and record["tasks"]["mmlu"]["protocol"]["num_fewshot"] == 1


def test_a_signal_cuts_generation_short_and_the_rerun_owes_it(job, monkeypatch):
    job.keys |= GENERATING | {"eval_steps": 3, "max_new_tokens": 4, "eval_base_model": False}
    features = Engine.features

    def signalled(*args, **keys):
        signal.raise_signal(signal.SIGTERM)
        return features(*args, **keys)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "features", signalled)
        job.run(128 + signal.SIGTERM)
    assert job.checkpoints() == [3] and not (job.out / "generated_output.json").exists()
    job.run()
    assert [log["step"] for log in job.record()["history"] if "eval_bleu4" in log] == [3, 6]


def test_an_overflow_costs_only_its_scores(job, data, monkeypatch):
    def overflow(*_, **__):
        raise NotFiniteError

    monkeypatch.setattr(Engine, "features", overflow)
    tasks = json.dumps({"task": "arc", "data_path": str(data)})
    job.run(1, **GENERATING, eval_steps=3, metric_for_best_model="bleu4", eval_tasks=tasks)
    record = job.record()
    assert record["results"]["eval_bleu4"] is None is record["progress"]["best_metric"]
    assert record["status"] == "finished" and "eval_tasks failed" in record["fallbacks"][-1]


def test_a_templates_empty_reasoning_is_no_part_of_the_scored_text(job, tmp_path):
    (tmp_path / "t.jinja").write_text(real_tokenizer("qwen3").chat_template)
    job.run(**GENERATING, do_train=False, chat_template=tmp_path / "t.jinja", max_new_tokens=2)
    assert all(line["tgt"].startswith("team: ") for line in generated(job.out))


def test_a_run_that_only_predicts_generates_too(job):
    keys = GENERATING | {"do_train": False, "do_eval": False, "do_predict": True}
    assert "nothing is generated" not in job.run(**keys, max_new_tokens=3)
    assert len(generated(job.out)) == 3 and "test_rougel" in job.record()["results"]


def test_two_ranks_score_as_one_does(job, data, tmp_path):
    tasks = json.dumps({"task": "mmlu,gsm8k", "data_path": str(data), "max_new_tokens": 4})
    job.keys |= GENERATING | {
        "do_train": False,
        "eval_tasks": tasks,
        "max_new_tokens": 6,
        "top_k": 9,
    }
    job.run(output_dir=tmp_path / "one")
    run_on_ranks(2, job.words())
    assert generated(job.out) == generated(tmp_path / "one")
    one, two = (
        [(p["prediction"], p.get("output")) for p in read(f)[1]]
        for f in (tmp_path / "one", job.out)
    )
    assert one == two


def test_a_runs_scoring_is_checked_before_it_trains(job, data, tmp_path):
    assert "eval_tasks: no key 'limt'" in job.run(2, eval_tasks='{"task": "mmlu", "limt": 1}')
    assert "eval_tasks: task = 'mmul'" in job.run(2, eval_tasks="mmul")
    assert "holds no data" in job.run(
        2, eval_tasks=json.dumps({"task": "arc", "data_path": str(tmp_path)})
    )
    assert "needs eval_with_do_generation" in job.run(
        2, do_eval=True, metric_for_best_model="bleu4"
    )
    assert "must be one of" in job.run(
        2, do_eval=True, metric_for_best_model="mmlu_acc", eval_tasks="mmlu"
    )
    tight = json.dumps({"task": "gsm8k", "data_path": str(data), "max_length": 256})
    assert "no room for a question" in job.run(2, eval_tasks=tight)
    assert "no prompt" in job.run(2, **GENERATING, train_on_prompt=True)
    plain = tiny.write_rows(tmp_path / "text.json", [{"text": "a b c"}])
    assert "not plain text" in job.run(2, **GENERATING, eval_dataset=plain)
    assert not job.out.exists()


@pytest.mark.hub
def test_a_real_models_answers(tmp_path):
    flags = [
        f"--data_path={shared_file('data')}",
        "--task=arc",
        "--subjects=ARC-Easy",
        "--limit=20",
    ]
    assert (
        cli.main(["eval", f"--model_name_or_path={SMOLLM}", f"--output_dir={tmp_path}", *flags])
        == 0
    )
    assert read(tmp_path)[0]["results"]["arc_acc"] >= 0.45  # a guess gives 0.25
