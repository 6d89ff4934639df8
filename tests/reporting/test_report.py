"""Tables, the page and comparisons, from real runs' records and from ms-swift's."""

import csv
import json
import shutil
import subprocess
import sys

import pytest

from llm import cli
from tests.conftest import ROOT, Job
from tests.support.processes import run_on_ranks

NASTY = "=a|b <script>document.title='sprung'</script> *x*\n_y_"
SWIFT = {
    "name": "theirs",
    "group": "g",
    "cmd": "sft",
    "args": {"model_type": "qwen-7b-chat", "dataset": ["ms-agent"], "tuner_type": "lora"}
    | {"lora_rank": 8, "lora_alpha": 32, "use_dora": True, "train_dataset_mix_ratio": 0}
    | {"use_flash_attn": True, "gradient_checkpointing": False, "learning_rate": 5e-5},
    "record": {
        "memory": {"cuda:0": "16.5GiB", "cuda:1": "512MiB"},
        "train_time": {"train_runtime": 50, "n_train_samples": 100, "train_samples_per_second": 2},
        "best_metric": 0.0,
        "log_history": [{"loss": 2.0, "step": 1}, {"loss": 1.5, "step": 2}, {"train_loss": 1.75}],
        "model_info": "SwiftModel: 6758.4041M Params (19.9885M Trainable [0.2958%]), 16M Buffers.",
        "eval_result": {
            "generation_info": {"tokens": 900, "time": 30},
            "report": [{"name": "gsm8k", "score": 0}, {"name": "arc", "score": "0.99"}],
        },
    },
}


def score(model, out, quiz, *more):
    flags = [f"--model_name_or_path={model}", f"--output_dir={out}", f"--data_path={quiz}"]
    assert cli.main(["eval", *flags, "--task=arc", "--run_group=g", "--device=cpu", *more]) == 0


@pytest.fixture(scope="module")
def runs(model_dir, data_dir, tmp_path_factory):
    """Three runs, a merge and an export, with their scores. The folder has moved since."""
    root = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(root / "cache"))
        (root / "first").mkdir()
        patch.chdir(root / "first")
        (quiz := root / "quiz.csv").write_text("".join(f"Why {n}?,a,b,c,d,A\n" for n in range(6)))
        job = Job(model_dir, data_dir, None, None)
        job.keys |= {"run_group": "g", "do_eval": True, "evaluation_strategy": "no"}
        variants = {
            "full": {},
            "lora": {"rslora": True, "neftune": True},
            "odd": {"run_name": NASTY},
        }
        variants["odd"] |= {"learning_rate": 0.001, "logging_steps": 2}
        for name, keys in variants.items():
            assert cli.main(job.words(output_dir=name, **keys)) == 0
        assert cli.main(["merge", "--lora_path=lora", "--output_dir=merged"]) == 0
        rounding = ["--do_ptq", "--quant_type=weight_only_int8", "--run_group=g"]
        assert cli.main(["quant", "--model_name_or_path=full", "--output_dir=int8", *rounding]) == 0
        for name in ("full", "merged", "int8"):
            score(name, f"scores/{name}", quiz)
        score("odd", "scores/odd", quiz, "--limit=2")
    folder = (root / "first").rename(root / "second")
    (folder / "theirs.json").write_text(json.dumps(SWIFT), "utf-16")
    export = {"name": "awq", "group": "g", "cmd": "export", "record": {}}
    export["args"] = {"quant_method": "awq", "quant_bits": 4, "dataset": ["pileval"]}
    (folder / "awq.json").write_text(json.dumps(export))
    return folder


def report(capsys, *words, status=0):
    capsys.readouterr()
    assert cli.main(["report", *map(str, words)]) == status
    return capsys.readouterr()


def rows_of(file):
    with file.open(encoding="utf-8-sig", newline="") as text:
        return {row["Name"]: row for row in csv.DictReader(text)}


def test_each_evaluation_joins_its_run(runs, tmp_path, capsys):
    printed = report(capsys, runs, "--output_dir", tmp_path)
    assert (
        "skipped" not in printed.err
        and printed.out.strip() == (tmp_path / "report.md").read_text().strip()
    )
    tuning, exports = rows_of(tmp_path / "tuning.csv"), rows_of(tmp_path / "export.csv")
    assert tuning.keys() == {"full", "lora", f"'{NASTY}", "theirs"} and exports.keys() == {
        "int8",
        "awq",
    }
    for row, name in (
        (tuning["full"], "full"),
        (tuning["lora"], "merged"),
        (exports["int8"], "int8"),
    ):
        results = json.loads((runs / "scores" / name / "run.json").read_text())["results"]
        assert float(row["ARC %"]) == 100 * results["arc_acc"]
        assert float(row["Inference tokens/s"]) == results["inference_tokens_per_second"]
    assert tuning["lora"]["Settings"] == "rank 8, alpha 4, targets all, rsLoRA, NEFTune 5"
    assert (exports["int8"]["Method"], exports["awq"]["Calibration data"]) == (
        "rounding",
        "pileval",
    )
    checked = json.loads((runs / "int8/run.json").read_text())["results"]
    assert float(exports["int8"]["KL from source"]) == checked["check_kl"]
    assert "GSM8K" in printed.out and "C-Eval" not in printed.out
    wanted = {"Eval loss": "0.0", "GSM8K %": "0.0", "C-Eval %": "", "Mix ratio": "0", "Epochs": ""}
    wanted |= {"Trained, M": "19.9885", "Memory, GiB": "16.5", "Inference tokens/s": "30.0"}
    assert {key: tuning["theirs"][key] for key in wanted} == wanted


def test_only_like_is_ranked_against_like(runs, capsys):
    lines = report(capsys, runs).out.splitlines()
    header, _, *rows = ([cell.strip() for cell in line[2:-2].split(" | ")] for line in lines[2:8])
    assert {len(row) for row in rows} == {len(header)}
    cells = {row[0]: dict(zip(header, row, strict=True)) for row in rows}
    odd = next(name for name in cells if name.startswith("="))
    assert odd == r"=a\|b \<script\>document.title='sprung'\</script\> \*x\* \_y\_"
    assert [name for name, row in cells.items() if "**" in row["Eval loss"]] == ["full"]
    assert {name for name, row in cells.items() if "**" in row["ARC %"]} <= {"full", "lora"}
    assert any("ARC % is ranked only within" in line and "2 questions" in line for line in lines)


def test_bad_files_are_named_and_skipped(runs, tmp_path, capsys):
    good = json.loads((runs / "full/run.json").read_text())
    files = {"cut/run.json": json.dumps(good)[:99], "list.json": "[1]", "empty.json": ""}
    files |= {
        "new/run.json": json.dumps(good | {"version": 9}),
        "no.json": json.dumps(good | {"model": 3}),
    }
    files["swift.json"] = json.dumps(SWIFT | {"record": {"best_metric": "high"}})
    for name, text in (files | {"good/run.json": json.dumps(good)}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    printed = report(capsys, tmp_path)
    assert all(f"{name} is skipped" in printed.err for name in files) and "| full" in printed.out
    assert "There is no record" in report(capsys, tmp_path / "cut", status=2).err


def test_a_report_imports_no_torch(runs, tmp_path):
    command = [sys.executable, "-X", "importtime", ROOT / "llm/run_report.py", runs]
    run = subprocess.run([*command, "--output_dir", tmp_path], capture_output=True, text=True)
    assert run.returncode == 0 and not {"torch", "numpy"} & set(run.stderr.split())


def test_the_page_in_a_browser(runs, tmp_path, capsys):
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    report(capsys, runs, "--output_dir", tmp_path)
    with api.sync_playwright() as driver:
        page, events = driver.chromium.launch(executable_path=chromium).new_page(), []
        for event in ("request", "pageerror", "console"):
            page.on(event, lambda detail: events.append(detail))
        page.goto((tmp_path / "report.html").as_uri())
        tuning = page.locator("section").first

        def names():
            return tuning.locator("tbody th").all_text_contents()

        heading = tuning.get_by_role("button", name="Eval loss")
        heading.click()
        assert names() == ["theirs", "full", "lora", NASTY]
        heading.click()
        assert names() == ["theirs", NASTY, "lora", "full"]  # its protocol is another
        tuning.get_by_role("button", name="GSM8K").click()
        assert names()[0] == "theirs"

        assert tuning.locator("polyline:visible").count() == 4
        tuning.get_by_role("button", name="lora").click()
        assert tuning.locator("polyline:visible").count() == 3
        assert tuning.locator("polyline:not(.dim)").count() == 1
        tuning.locator("select").select_option("ARC %")
        assert tuning.get_by_role("img", name="ARC % against").count() == 3
        assert not tuning.get_by_role("img", name="Eval loss against").count()
        assert page.title() == "Sculler report" and len(events) == 1


def test_twice_the_ranks_is_twice_the_batch(job, tmp_path):
    one, two, halved = (tmp_path / name for name in ("one", "two", "halved"))
    job.run(output_dir=one)
    same = job.words(output_dir=halved, gradient_accumulation_steps=1, logging_steps=2)
    run_on_ranks(2, job.words(output_dir=two), same)
    printed = report(job.capsys, "--compare", one, two).out
    assert "global batch is 2 times as large, 8 against 4, as it has 2 devices against 1" in printed
    assert "hardware: devices" in printed and "learning_rate" not in printed
    assert (
        "not comparable" in report(job.capsys, "--compare", one, two, "--tolerance=9", status=1).err
    )
    assert (
        "not comparable" not in report(job.capsys, "--compare", one, halved, "--tolerance=1e-4").out
    )


def test_a_tolerance_is_an_accuracy_check(runs, tmp_path, capsys):
    content = json.loads((runs / "full/run.json").read_text())
    content["code"]["commit"], content["hardware"]["device_name"] = "abc", "another"
    for change, status in ((0.005, 0), (0.02, 1), (None, 1)):
        moved = json.loads(json.dumps(content))
        moved["history"][3]["loss"] = change and moved["history"][3]["loss"] + change
        (tmp_path / "run.json").write_text(json.dumps(moved))
        printed = report(
            capsys, "--compare", runs / "full", tmp_path, "--tolerance=0.01", status=status
        )
        assert "code: commit" in printed.out and f"at most {change or 'inf'}," in printed.out
    assert "learned: learning_rate" in report(capsys, "--compare", runs / "full", runs / "odd").out
    assert (
        "trained nothing"
        in report(capsys, "--compare", runs / "full", runs / "merged", status=2).err
    )
