"""Every layout gives one process's losses, gradient norms and weights, and resumes under any."""

import itertools
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from llm import cli
from llm.families.table import model_types
from tests.data.test_tokenization import REWRITING
from tests.data.test_trees import agent_log
from tests.support import tiny
from tests.support.pairwise import pairwise
from tests.support.processes import run_on_ranks

TENSOR, PIPELINE = {"tensor_parallel_degree": 2}, {"pipeline_parallel_degree": 2}
SEQUENCE = TENSOR | {"sequence_parallel": True}
VIRTUAL = PIPELINE | {"virtual_pp_degree": 2}
STAGE1, STAGE2, STAGE3 = ({"sharding": f"stage{number}"} for number in (1, 2, 3))
RECOMPUTE = {"recompute": True}
LAYOUTS = {
    2: [
        STAGE1,
        STAGE2 | RECOMPUTE | {"recompute_num_layers": 3},
        {"sharding": "stage3 offload"},
        TENSOR | {"fuse_attention_qkv": True, "fuse_attention_ffn": True},
        SEQUENCE | RECOMPUTE | {"recompute_granularity": "full_attn"},
        PIPELINE | RECOMPUTE | {"pp_recompute_interval": 2},
        VIRTUAL,
    ],
    4: [
        STAGE2 | {"sharding_parallel_degree": 2},
        STAGE3 | SEQUENCE | RECOMPUTE,
        STAGE1 | VIRTUAL,
        SEQUENCE | VIRTUAL | {"fuse_sequence_parallel_allreduce": True},
        TENSOR,
        {"pipeline_parallel_degree": 4},
    ],
}
# The vocabulary and the MLP divide by nothing, and a bias must not be summed over ranks.
ODD = {"num_hidden_layers": 5, "vocab_size": 509, "intermediate_size": 45}
MODELS = {
    "tied": ("llama", ODD | {"attention_bias": True, "mlp_bias": True}),
    "untied": ("qwen3", ODD | {"layer_types": ["sliding_attention", *["full_attention"] * 4]}),
}
# Adam's first steps would turn a rounding error in a gradient near zero into a whole update.
STEPS = {"max_steps": 3, "adam_epsilon": 1e-4, "do_eval": True, "evaluation_strategy": "no"}
BATCH = 8


def saved(folder, family, **changes):
    tiny.model(family, **changes).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def on(ranks, layout):
    """The keys for the same global batch under this layout."""
    parallel_dims = (layout.get(f"{kind}_parallel_degree", 1) for kind in ("tensor", "pipeline"))
    data = ranks // next(parallel_dims) // next(parallel_dims)
    if layout.get("virtual_pp_degree"):  # more micro-batches than stages
        return layout | {
            "per_device_train_batch_size": 1,
            "gradient_accumulation_steps": BATCH // data,
        }
    return layout | {
        "per_device_train_batch_size": BATCH // data // 2,
        "gradient_accumulation_steps": 2,
    }


def weights(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def assert_same_run(one, other):
    records = [json.loads((folder / "run.json").read_text()) for folder in (one, other)]
    for key in ("loss", "grad_norm", "eval_loss", "eval_accuracy", "eval_samples"):
        ours, theirs = ([log[key] for log in each["history"] if key in log] for each in records)
        assert ours and theirs == pytest.approx(ours, rel=1e-4), (key, other)
    assert records[0]["model"] == records[1]["model"]
    torch.testing.assert_close(weights(other), weights(one), atol=1e-4, rtol=0)


def compare(job, ranks, cases):
    """Each case is the keys of a run, and the layouts that must give the same."""
    commands, pairs = [], []
    for number, (keys, layouts) in enumerate(cases):
        job.run(**keys, **on(1, {}), output_dir=(one := job.out / str(number)))
        for layout in layouts:
            pairs.append((one, out := job.out / f"{number}-{len(pairs)}"))
            commands.append(job.words(**keys, **on(ranks, layout), output_dir=out))
    printed = run_on_ranks(ranks, *commands)
    assert "do not apply" not in printed and "Warning" not in printed
    for pair in pairs:
        assert_same_run(*pair)


@pytest.mark.parametrize("ranks", LAYOUTS)
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("model", MODELS)
def test_three_steps_are_one_processs(job, ranks, lora, model, tmp_path, thorough):
    family, sizes = MODELS[model]
    job.keys |= STEPS | {"model_name_or_path": saved(tmp_path / "model", family, **sizes)}
    # One launch runs several layouts, since starting the ranks takes longer than a run.
    cases = (itertools.product if thorough else pairwise)(LAYOUTS[ranks], [False, True], MODELS)
    if ranks == 4 and not thorough:  # their parts have met every option on two ranks
        options = itertools.cycle(itertools.product([False, True], MODELS))
        cases = [(layout, *next(options)) for layout in LAYOUTS[ranks]]
    layouts = [layout for layout, *options in cases if options == [lora, model]]
    compare(job, ranks, [({"lora": lora}, layouts)])
    if not lora:
        last = AutoModelForCausalLM.from_pretrained(max(job.out.iterdir()))
        assert (last.lm_head.weight is last.model.embed_tokens.weight) == (model == "tied")


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.thorough
def test_data_tensor_and_pipeline_at_once(job, model, tmp_path):
    family, sizes = MODELS[model]
    job.keys |= STEPS | {"model_name_or_path": saved(tmp_path / "model", family, **sizes)}
    layouts = [TENSOR | PIPELINE, STAGE1 | SEQUENCE | VIRTUAL]
    compare(job, 8, [({"lora": lora}, layouts) for lora in (False, True)])


def test_an_adapter_starts_alike_where_building_the_model_draws_random_numbers(job, tmp_path):
    job.keys |= STEPS | {"max_steps": 2, "save_strategy": "no", "lora": True}
    compare(job, 2, [({"model_name_or_path": saved(tmp_path / "model", "gemma3")}, [STAGE3])])


def test_the_start_up_check_runs_under_sharding(job, tmp_path):
    job.keys |= STEPS | {"max_steps": 2, "save_strategy": "no"}
    families = ("nemotron_h", "gemma4_text", "stablelm")
    cases = [({"model_name_or_path": saved(tmp_path / f, f)}, [STAGE3]) for f in families]
    compare(job, 2, [*cases, ({"fast_path": False}, [STAGE3])])
    records = [json.loads((job.out / f"{n}-{n}" / "run.json").read_text()) for n in range(4)]
    statuses = [each["checks"][0]["status"] for each in records]
    assert statuses == ["passed", "passed", "failed", "skipped"]


@pytest.mark.thorough
def test_every_family_that_is_listed(job, tmp_path):
    job.keys |= STEPS | {"max_steps": 2, "save_strategy": "no"}
    cases = []
    pipelined = model_types(lambda spec: spec.pipeline)
    for family in sorted({*pipelined, "gpt2", "bloom", "lfm2"} - {"llama", "qwen3"}):
        layouts = [PIPELINE if family in pipelined else STAGE3]
        layouts += [SEQUENCE] * (family in model_types(lambda spec: spec.tp_plan))
        cases.append(({"model_name_or_path": saved(tmp_path / family, family)}, layouts))
    compare(job, 2, cases)


@pytest.mark.thorough
def test_packs_streams_and_other_settings(job, tmp_path):
    job.keys |= STEPS
    job.run(lora=True, output_dir=(adapter := tmp_path / "adapter"))
    moe = saved(tmp_path / "moe", "mixtral")
    best = {"evaluation_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    cases = [
        ({"zero_padding": True, "max_length": 200}, [SEQUENCE, PIPELINE, STAGE3]),
        ({"lazy": True, "optim": "sgd", "adam_epsilon": None}, [STAGE2]),
        ({"lora_path": adapter, "lora_plus_scale": 2}, [TENSOR, STAGE3]),
        ({"freeze_trainable_layers": 1}, [SEQUENCE, STAGE3]),
        ({"model_name_or_path": moe, "lora": True}, [STAGE3, PIPELINE]),
        (best | {"greater_is_better": True}, [STAGE2, PIPELINE]),
    ]
    compare(job, 2, cases)


@pytest.mark.thorough
def test_a_log_whose_rows_repeat_their_targets(job, tmp_path):
    family, sizes = MODELS["untied"]
    model = saved(tmp_path / "model", family, **sizes, max_position_embeddings=1024)
    (template := tmp_path / "template.jinja").write_text(REWRITING)
    rows = tiny.write_rows(tmp_path / "log.json", [r for n in range(3) for r in agent_log(n, 8)])
    job.keys |= STEPS | {"model_name_or_path": model, "dataset_name_or_path": rows, "val_size": 8}
    cases = [
        ({}, [TENSOR, PIPELINE]),
        ({"lora": True, "chat_template": template}, [SEQUENCE, VIRTUAL, STAGE3, {}]),
    ]
    compare(job, 2, cases)


def test_pretraining_starts_alike_in_any_layout(pretrain):
    pretrain.keys |= STEPS | {"make_vocab_size_divisible_by": 256, "eval_samples": 7}
    cases = [({"max_seq_length": 23}, [SEQUENCE | PIPELINE, STAGE3 | TENSOR])]
    compare(pretrain, 4, cases)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_a_run_resumes_under_any_other_layout(job, lora, tmp_path):
    family, sizes = MODELS["tied"]
    job.keys |= STEPS | {"model_name_or_path": saved(tmp_path / "model", family, **sizes)}
    job.keys |= {"lora": lora, "save_steps": 2}
    runs = [(1, {}), (4, STAGE3 | SEQUENCE), (2, VIRTUAL), (2, STAGE2)]
    runs = [(1, {}), (2, TENSOR), (4, STAGE1 | PIPELINE)] if lora else runs

    def run_all(**keys):
        words = {ranks: [] for ranks, _ in runs}
        for number, (ranks, layout) in enumerate(runs):
            own = {key: value(number) for key, value in keys.items()}
            words[ranks].append(job.words(**on(ranks, layout), **own))
        assert cli.main(*words.pop(1)) == 0
        return "".join(run_on_ranks(ranks, *commands) for ranks, commands in words.items())

    run_all(output_dir=lambda number: job.out / str(number))
    for number in range(len(runs)):  # as if each had been killed in its last step
        before = job.out / str((number - 1) % len(runs)) / "checkpoint-2"
        shutil.copytree(before, job.out / f"resumed-{number}/checkpoint-2")
    printed = run_all(output_dir=lambda number: job.out / f"resumed-{number}")
    assert printed.count("at step 2.") == len(runs) - 1
    for number in range(len(runs)):
        assert_same_run(job.out / "0", job.out / f"resumed-{number}")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"world_size": 6} | TENSOR | PIPELINE, "2 x 2 does not divide the 6 processes"),
        (STAGE1 | {"sharding_parallel_degree": 3}, "does not divide the 4 data ranks"),
        ({"tensor_parallel_degree": 4}, "does not divide the model's 2 key heads"),
        (VIRTUAL, "2 x 2 is more than the model's 2 layers"),
        (STAGE3 | {"use_dora": True}, "use_dora cannot be combined with sharding"),
        (TENSOR | {"lora": True, "lora_target": "lm_head"}, "more than LoRA on the decoder"),
        (PIPELINE | {"eval_with_do_generation": True}, "needs the whole model"),
        (STAGE2 | {"optim": "adafactor"}, "only AdamW and SGD"),
        ({"sharding": "offload"}, "must be stage1, stage2 or stage3"),
        ({"dry_run": False}, "world_size is for dry_run"),
    ],
)
def test_what_cannot_combine_is_refused(job, keys, message):
    assert message in job.run(2, **{"dry_run": True, "world_size": 4} | keys)


def test_a_dry_run_plans_for_devices_that_are_not_here(capsys):
    config = "sculler:config/aquila/pretrain_34b.json"
    assert cli.main(["pretrain", config, "--dry_run", "--world_size=512", "--device=cuda:99"]) == 0
    printed = capsys.readouterr().out
    assert "512 processes = 32 data x 4 tensor x 4 pipeline" in printed
    assert "stage 3: layers 45-59" in printed and "0.51 GiB  optimizer" in printed


def test_each_stage_recomputes_its_own_block(capsys):
    def activations(*flags):
        config = "sculler:config/aquila/pretrain_34b.json"
        words = ["pretrain", config, "--dry_run", "--world_size=512", "--device=cuda:99", *flags]
        assert cli.main(words) == 0
        return re.search(r"(\S+) GiB  activations", capsys.readouterr().out)[1]

    block = ["--recompute", "--recompute_method=block", "--recompute_num_layers=15"]  # of 60 / 4
    assert activations(*block) == activations("--recompute") != activations()
