"""The preference configs of PaddleNLP, LLaMA-Factory and TRL, each with its own tool's meaning."""

import json

import pytest

from llm import cli, run_dpo
from llm.arguments.commands.finetune import parse_finetune
from llm.errors import InputError
from tests.conftest import shared_file
from tests.support import tiny
from tests.support.preference import pairs

LLAMAFACTORY = {"finetuning_type": "lora", "dataset": __file__, "do_train": True}
PADDLENLP = {
    "train_dataset_path": __file__,
    "dev_dataset_path": __file__,
    "do_train": True,
    "max_seq_len": 512,
}
TRL = {"dataset_name": __file__}


@pytest.fixture
def parse(tmp_path):
    def parse(keys, **more):
        (file := tmp_path / "config.json").write_text(
            json.dumps({"model_name_or_path": "a/b", "output_dir": "out"} | keys | more)
        )
        run = parse_finetune([str(file)])
        return run.model.to_dict() | run.data.to_dict() | run.training.to_dict(), dict(
            run.training.unused()
        )

    return parse


@pytest.mark.parametrize(
    ("tool", "keys", "expected"),
    [
        (
            LLAMAFACTORY,
            {"stage": "dpo", "pref_beta": 0.3, "pref_loss": "orpo"},
            {"beta": 0.3, "loss_type": ["orpo"], "sft_loss_average": "replies"},
        ),
        (
            LLAMAFACTORY,
            {"stage": "dpo", "pref_ftx": 0.5, "dpo_label_smoothing": 0.1, "ld_alpha": 0.2},
            {"sft_loss_ratio": 0.5, "label_smoothing": 0.1, "ld_reference": False},
        ),
        (
            LLAMAFACTORY,
            {"stage": "kto", "kto_chosen_weight": 2, "kto_rejected_weight": 3},
            {"desirable_weight": 2, "undesirable_weight": 3},
        ),
        (
            PADDLENLP,
            {"stage": "dpo", "loss_type": "orpo", "pref_loss_ratio": 0.5},
            {"loss_type": ["or"], "loss_weights": [0.5], "sft_loss_ratio": 1, "zero_padding": True},
        ),
        (
            {"fine_tuning": "full", "train_dataset_path": __file__, "do_train": True},
            {"stage": "DPO", "loss_type": "orpo", "pref_loss_ratio": 0.5},
            {"loss_type": ["or"], "loss_weights": [0.5], "sft_loss_ratio": 1},
        ),
        (
            PADDLENLP,
            {
                "stage": "rm",
                "loss_type": "sequence-wise",
                "regularization": 0.01,
                "max_prompt_len": 100,
            },
            {"reward_regularization": 0.01, "src_length": 100, "long_rows": "truncate"},
        ),
        (
            TRL,
            {
                "stage": "dpo",
                "use_peft": True,
                "loss_type": ["sigmoid", "sft"],
                "loss_weights": [1, 0.2],
            },
            {"lora_rank": 16, "learning_rate": 1e-6, "plain_text_prompts": True, "do_train": True},
        ),
        (
            TRL,
            {"stage": "rm"},
            {"learning_rate": 1e-4, "long_rows": "drop", "max_length": 1024, "lora": False},
        ),
    ],
)
def test_each_tools_keys(parse, tool, keys, expected):
    values, unused = parse(tool, **keys)
    assert {name: values[name] for name in expected} == expected and not unused


def test_ms_swift_names_the_stage_in_rlhf_type(parse):
    keys = {"dataset": __file__, "tuner_type": "lora"}
    assert parse(keys, rlhf_type="kto")[0]["stage"] == "kto"
    with pytest.raises(InputError, match="no PPO"):
        parse(keys, rlhf_type="ppo")


def test_the_reference_may_name_what_the_run_starts_from(parse):
    keys = {"dataset": __file__, "rlhf_type": "dpo", "ref_model": "a/b"}
    values, unused = parse(keys, adapters="e/f", ref_adapters=["e/f"])
    assert values["lora_path"] == "e/f" and not unused


@pytest.mark.parametrize(
    "keys",
    [
        {"deepspeed": {"zero_optimization": 3}, "nproc_per_node": 2},
        {"eval_use_evalscope": True, "eval_dataset_args": {"mmlu": 5}},
    ],
)
def test_a_section_that_holds_no_keys_is_named(parse, keys):
    with pytest.raises(InputError, match=r"must hold keys|only one few_shot_num"):
        parse({"dataset": __file__, "tuner_type": "lora"}, **keys)


def test_keys_without_effect_are_named(parse):
    values, unused = parse(TRL, stage="dpo", label_smoothing=0.1, simpo_gamma=1, desirable_weight=2)
    assert values["label_smoothing"] == 0
    assert unused.keys() == {"label_smoothing", "simpo_gamma", "desirable_weight"}
    assert parse(LLAMAFACTORY, stage="sft", pref_beta=0.2, ref_model="c/d")[1].keys() == {
        "pref_beta",
        "ref_model",
    }


@pytest.mark.parametrize(
    "keys",
    [
        {"ref_model": "c/d"},
        {"ref_model": "a/b", "adapter_name_or_path": "e/f"},
        {"sync_ref_model": True},
        {"ref_model_update_steps": 5},
        {"use_weighting": True},
    ],
)
def test_what_would_change_the_result_is_refused(parse, keys):
    with pytest.raises(InputError, match="this version has no"):
        parse(LLAMAFACTORY, stage="dpo", **keys)


@pytest.mark.parametrize(
    "name",
    [
        "llama__dpo",
        "llama__simpo",
        "llama__kto_lora",
        "llama__rm",
        "llama__rm_flashmask",
        "qwen__dpo_lora",
        "qwen__kto",
    ],
)
@pytest.mark.thorough
def test_paddlenlps_configs_run(name, model_dir, tmp_path, monkeypatch):
    keys = json.loads(shared_file(f"configs/paddlenlp_alignment/{name}_argument.json").read_text())
    rows = [
        {
            "src": [p["prompt"]],
            "tgt": [],
            "response": [p["chosen"], p["rejected"]],
            "sort": [n % 2, 1 - n % 2],
        }
        for n, p in enumerate(pairs(6))
    ]
    data = (
        ("train_datasets", "eval_datasets")
        if "train_datasets" in keys
        else ("train_dataset_path", "dev_dataset_path")
    )
    files = [
        str(tiny.write_rows(tmp_path / f"{key}.jsonl", some))
        for key, some in zip(data, (rows[:4], rows[4:]), strict=True)
    ]
    keys |= {"model_name_or_path": str(model_dir), **dict(zip(data, files, strict=True))}
    (config := tmp_path / "config.json").write_text(json.dumps(keys))
    monkeypatch.chdir(tmp_path)
    stage = next((stage for stage in ("kto", "rm") if stage in name), None)
    assert (
        cli.main(["finetune", str(config), f"--stage={stage}"])
        if stage
        else run_dpo.main([str(config)])
    ) == 0
    assert (
        json.loads(next(tmp_path.glob("checkpoints/*/run.json")).read_text())["status"]
        == "finished"
    )


@pytest.mark.parametrize(
    ("kind", "wanted"),
    [
        ("orpo", {"loss_type": ["orpo"], "beta": 0.1, "sft_loss_average": "reply_tokens"}),
        ("simpo", {"loss_type": ["simpo"], "beta": 2, "simpo_gamma": 1, "sft_loss_ratio": 1}),
        ("cpo", {"reference_free": True, "beta": 0.1, "sft_loss_ratio": 1}),
    ],
)
def test_ms_swifts_reference_free_types_are_losses_of_dpo(kind, wanted, parse):
    found = parse({"dataset": __file__}, rlhf_type=kind)[0]
    assert {key: found[key] for key in wanted} == wanted and found["stage"] == "dpo"
