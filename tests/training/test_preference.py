"""The stages dpo, kto and rm, as commands."""

import json
import math

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback

from llm import cli, run_dpo
from llm.errors import InputError
from llm.parallel.workers import AllRanks
from tests.conftest import ROOT
from tests.parallel.test_layouts import PIPELINE, SEQUENCE, STAGE3, TENSOR, on, weights
from tests.support import tiny
from tests.support.preference import pairs, preference_trainer
from tests.support.processes import run_on_ranks
from tests.support.stock import with_lora

STAGES = ("dpo", "kto", "rm")


@pytest.fixture
def job(job, tmp_path):
    (folder := tmp_path / "data").mkdir()
    for split, count in {"train": 13, "dev": 5, "test": 3}.items():
        lines = (ROOT / f"llm/samples/preferences/{split}.json").read_text().splitlines()
        tiny.write_rows(folder / f"{split}.json", map(json.loads, lines[:count]))
    job.keys |= {"dataset_name_or_path": folder, "stage": "dpo", "max_steps": 3}
    return job


def history(job, key="loss", folder=None):
    return [log[key] for log in job.record(folder)["history"] if key in log]


def test_the_reference_is_the_given_adapter_also_after_a_resume(
    job, tmp_path, monkeypatch, data_dir
):
    job.run(
        stage="sft",
        lora=True,
        lora_dropout=0.3,
        dataset_name_or_path=data_dir,
        output_dir=(sft := tmp_path / "sft"),
    )
    job.keys |= {
        "lora_path": sft,
        "max_steps": 6,
        "save_steps": 2,
        "do_eval": True,
        "eval_steps": 3,
    }
    job.run(output_dir=(whole := tmp_path / "whole"), do_predict=True)
    losses, results = history(job, folder=whole), job.record(whole)["results"]
    assert losses[0] == pytest.approx(math.log(2), abs=1e-5) and losses[-1] < losses[0]
    assert results["test_rewards/margins"] != 0
    assert results["train_computed_tokens"] < 0.65 * results["train_tokens"]

    job.run(resume_from_checkpoint=whole / "checkpoint-2", overwrite_cache=True)
    assert history(job) == losses and job.weights() == job.weights(whole)
    assert cli.main(["report", str(whole), str(sft), f"--output_dir={tmp_path / 'report'}"]) == 0
    assert "Pairs right %" in (tmp_path / "report" / "report.md").read_text()
    assert "beta was 0.1" in job.run(
        2, resume_from_checkpoint=whole / "checkpoint-2", beta=0.2, output_dir=tmp_path / "b"
    )
    # Another beta has the same reference, whose scores are now cached.
    monkeypatch.setattr(AllRanks, "score", None)
    job.run(beta=0.2, output_dir=tmp_path / "c")


@pytest.mark.parametrize(
    ("stage", "keys"),
    [
        ("kto", {"lazy": True, "weight_quantize_algo": "weight_only_int8", "lora": True}),
        ("rm", {"zero_padding": True, "max_length": 200, "recompute": True}),
    ],
)
def test_a_run_resumes_exactly(job, stage, keys, tmp_path):
    job.keys |= keys | {"stage": stage, "save_steps": 1, "logging_steps": 3}
    job.run(output_dir=(whole := tmp_path / "whole"))
    job.run(resume_from_checkpoint=whole / "checkpoint-2")
    assert job.weights() == job.weights(whole)
    metric = "margin" if stage == "rm" else "rewards/margins"
    assert history(job, metric) == history(job, metric, whole) != []


def test_new_rows_can_be_scored_after_training_an_adapter(tmp_path):
    def trained(model):
        trainer = preference_trainer(model, pairs(2), tmp_path, "dpo")
        return trainer, preference_trainer(model, pairs(6)[2:], tmp_path, "dpo").train_dataset

    (early, rows), (late, _) = trained(with_lora(tiny.model())), trained(with_lora(tiny.model()))
    assert early.evaluate(rows)["eval_loss"] == pytest.approx(math.log(2), abs=1e-5)
    early.train(), late.train()
    assert (
        late.evaluate(rows)["eval_loss"]
        == early.evaluate(rows)["eval_loss"]
        != pytest.approx(math.log(2))
    )
    full, rows = trained(tiny.model())
    full.train()
    with pytest.raises(InputError, match="have no reference scores"):
        full.evaluate(rows)


class FailsOnce(TrainerCallback):
    has_failed = False

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 2 and not self.has_failed:
            self.has_failed = True
            raise ZeroDivisionError


@pytest.mark.parametrize("save_strategy", ["steps", "no"])
def test_a_second_train_keeps_the_first_ones_reference(save_strategy, tmp_path):
    keys = {"max_steps": 3, "learning_rate": 0.01, "save_strategy": save_strategy, "save_steps": 1}
    unbroken, broken = (
        preference_trainer(
            tiny.model(), pairs(2), tmp_path / name, "dpo", {"overwrite_cache": True}, False, **keys
        )
        for name in "ab"
    )
    unbroken.train()
    broken.add_callback(FailsOnce())
    with pytest.raises(ZeroDivisionError):
        broken.train()
    broken.train()
    assert broken.criterion.objective.reference == unbroken.criterion.objective.reference
    if save_strategy == "steps":
        assert all(map(torch.equal, broken.model.parameters(), unbroken.model.parameters()))


@torch.no_grad()
def stock_rewards(folder, base, rows):
    """As the docs tell it: in one padded batch."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if (folder / "adapter_config.json").exists():
        model = AutoModelForSequenceClassification.from_pretrained(
            base, num_labels=1, pad_token_id=tokenizer.pad_token_id
        )
        model = PeftModel.from_pretrained(model, folder)
    else:
        model, report = AutoModelForSequenceClassification.from_pretrained(
            folder, output_loading_info=True
        )
        assert not any(report.values())
    chats = [
        [{"role": "user", "content": row["src"]}, {"role": "assistant", "content": row["tgt"]}]
        for row in rows
    ]
    return (
        model.eval()(**tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt"))
        .logits[:, 0]
        .tolist()
    )


@pytest.mark.parametrize(
    ("family", "lora", "pad_is_eos"), [("qwen3", True, False), ("llama", False, True)]
)
def test_a_reward_model_scores_a_file_as_transformers_does(
    job, family, lora, pad_is_eos, data_dir, tmp_path
):
    tokenizer = tiny.tokenizer(
        tiny.CHATML.replace("<|im_end|>\n", "<|im_end|>") if pad_is_eos else tiny.CHATML
    )
    if pad_is_eos:  # then every conversation ends with what counts as padding
        tokenizer.eos_token, tokenizer.pad_token = "<|im_end|>", None
    tiny.model(family, pad_token_id=None).save_pretrained(base := tmp_path / "base")
    tokenizer.save_pretrained(base)
    job.keys |= {"stage": "rm", "model_name_or_path": base}
    job.run(lora=lora, do_eval=True, eval_steps=3, metric_for_best_model="accuracy")
    folders = [job.out]
    if lora:
        assert (
            cli.main(["merge", f"--lora_path={job.out}", f"--output_dir={tmp_path / 'merged'}"])
            == 0
        )
        folders.append(tmp_path / "merged")
    for number, folder in enumerate(folders):
        given = {"lora_path" if lora and not number else "model_name_or_path": folder}
        scoring = {
            "do_train": None,
            "do_predict": True,
            "seed": 7,
            "dataset_name_or_path": data_dir / "test.json",
        }
        job.run(**given, **scoring, output_dir=(scored := tmp_path / f"scored{number}"))
        rows = [json.loads(line) for line in (scored / "rewards.jsonl").read_text().splitlines()]
        assert len(rows) == 3 and len({row["reward"] for row in rows}) == 3
        for stock in folders:
            assert [row["reward"] for row in rows] == pytest.approx(
                stock_rewards(stock, base, rows), abs=1e-5
            )
        assert "is a reward model" in job.run(2, stage="dpo", **given, output_dir=tmp_path / "no")


def test_a_reward_model_can_continue_a_language_model_s_adapter(job, data_dir, tmp_path):
    job.run(stage="sft", lora=True, dataset_name_or_path=data_dir, output_dir=tmp_path / "sft")
    job.run(stage="rm", lora_path=tmp_path / "sft", learning_rate=0)
    before, after = weights(tmp_path / "sft"), weights(job.out)
    assert after.pop("base_model.model.score.weight").shape[0] == 1
    torch.testing.assert_close(after, before)
    assert "num_labels=1" in (job.out / "README.md").read_text()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"lora": True, "weight_quantize_algo": "nf4"}),
        ("llama", {"freeze_trainable_layers": 1, "bf16": True}),
        ("llama", {"lora": True, "new_special_tokens": "<new>"}),
        ("llama", {"use_galore": True, "galore_rank": 4}),
        ("gpt2", {"lora": True}),
        ("mpt", {}),
        ("qwen3_next", {"lora": True}),
        ("qwen3_moe", {}),
    ],
)
def test_every_stage_works_with_other_models_and_tuners(job, family, keys, tmp_path):
    tiny.model(family).save_pretrained(base := tmp_path / "base")
    tiny.tokenizer().save_pretrained(base)
    for stage in STAGES:
        out = tmp_path / stage
        job.run(stage=stage, model_name_or_path=base, output_dir=out, max_steps=2, **keys)
        assert all(map(math.isfinite, history(job, folder=out)))
        assert not any(check["status"] == "failed" for check in job.record(out)["checks"])
    assert any(name.endswith("score.weight") for name in weights(out))


def test_the_dry_run_shows_a_pair_and_the_difference_in_length(job, tmp_path):
    rows = [{"prompt": "Sky?", "chosen": "It is a b", "rejected": "It is"}]
    printed = job.run(
        dry_run=True, dataset_name_or_path=tiny.write_rows(tmp_path / "a.jsonl", rows)
    )
    assert "CHOSEN | It is a b<|im_end|>" in printed and "REJECTED | It is<|im_end|>" in printed
    assert (
        printed.count("Sky?") == 1
        and "a difference of +2.0" in printed
        and "longer in 100%" in printed
    )


def test_run_dpo_sets_the_stage_unless_it_is_given(job):
    assert run_dpo.main(job.argv(stage=None, max_steps=1)) == 0
    record = job.record()
    assert (record["arguments"]["stage"], record["model"]["method"]) == ("dpo", "full")
    assert run_dpo.main(job.argv(stage="kto", dry_run=True, overwrite_output_dir=True)) == 0
    assert "rated good" in job.capsys.readouterr().out


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"train_on_prompt": True}, "train_on_prompt cannot be used with stage dpo"),
        ({"stage": "rm", "prefix_tuning": True}, "prefix_tuning cannot be used with stage rm"),
        ({"stage": "kto", "loss_type": "ipo"}, "stage kto has only kto"),
        ({"loss_weights": "1,2"}, "give one for each of the 1 losses"),
        ({"stage": "sft"}, "Set stage to dpo"),
    ],
)
def test_what_a_stage_cannot_do_is_refused(job, keys, message):
    assert message in job.run(2, **keys)


def compare_layouts(job, cases, ranks=2):
    """Each case is a run's keys, and a layout that must give the same as one process."""
    job.keys |= {
        "adam_epsilon": 1e-4,
        "do_eval": True,
        "evaluation_strategy": "no",
        "learning_rate": 0.003,
    }
    folders = [(job.out / f"one{n}", job.out / f"many{n}") for n in range(len(cases))]
    for (keys, _), (one, _) in zip(cases, folders, strict=True):
        job.run(**keys, **on(1, {}), output_dir=one)
    run_on_ranks(
        ranks,
        *(
            job.words(**k, **on(ranks, layout), output_dir=many)
            for (k, layout), (_, many) in zip(cases, folders, strict=True)
        ),
    )
    for case, (one, many) in zip(cases, folders, strict=True):
        for ours, theirs in zip(
            job.record(many)["history"], job.record(one)["history"], strict=True
        ):
            names = [
                n
                for n in theirs
                if any(part in n for part in ("loss", "reward", "kl", "grad_norm"))
                and "accur" not in n
            ]
            assert {n: ours[n] for n in names} == pytest.approx(
                {n: theirs[n] for n in names}, rel=1e-3, abs=2e-5
            ), case
        torch.testing.assert_close(weights(many), weights(one), atol=1e-4, rtol=0)


def test_two_ranks_give_one_process_s_result(job):
    compare_layouts(job, [({"stage": "kto"}, {}), ({"stage": "rm", "lora": True}, TENSOR)])


@pytest.mark.thorough
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("lora", [False, True])
def test_every_layout_gives_one_process_s_result(job, stage, lora):
    keys = {"stage": stage, "lora": lora} | (
        {"loss_type": "kto_pair,orpo"} if stage == "dpo" else {}
    )
    compare_layouts(job, [(keys, layout) for layout in ({}, STAGE3, SEQUENCE, PIPELINE)])
