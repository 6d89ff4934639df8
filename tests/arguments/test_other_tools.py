"""ms-swift's flags, LLaMA-Factory's v1 format, Paddle's newer configs, and `sculler translate`."""

import json
import shlex
from pathlib import Path

import pytest
import yaml

from llm import cli
from llm.arguments.commands.table import COMMANDS
from llm.data import load_splits
from llm.errors import InputError
from tests.conftest import ROOT
from tests.support import tiny
from tests.support.templates import template_tokenizer

DATA = "sculler:samples/tickets"
SWIFT = f"--model a/b --dataset {DATA} "
V1 = {"model": "a/b", "train_dataset": DATA, "output_dir": "out"}
PADDLENLP = {"model_name_or_path": "a/b", "dataset_name_or_path": DATA, "output_dir": "out"}
PADDLENLP |= {"do_train": True}
PADDLEFORMERS = {"model_name_or_path": "a/b", "train_dataset_path": DATA, "output_dir": "out"}
PADDLEFORMERS |= {"do_train": True, "stage": "SFT", "fine_tuning": "full"}
MEGATRON = (
    "--num-layers 4 --hidden-size 32 --num-attention-heads 4 --seq-length 8 --train-iters 9 "
    f"--micro-batch-size 1 --data-path {__file__} --save out "
)


@pytest.fixture
def words(tmp_path):
    def words(config):
        if isinstance(config, str):
            return shlex.split(config)
        (tmp_path / "theirs.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        return [str(tmp_path / "theirs.yaml")]

    return words


def values(command, words):
    parsed = COMMANDS[command].parse(words)
    groups = parsed if isinstance(parsed, tuple) else [parsed]
    return {key: value for group in groups for key, value in group.to_dict().items()}


MEANINGS = [
    (
        PADDLENLP | {"do_train": False, "do_ptq": True, "quant_type": "W8A8", "use_fp8": "WA"},
        "quant",
        {"quant_type": "fp8"},
    ),
    (SWIFT + "--init_weights olora", "finetune", {"olora": True, "lora_alpha": 32}),
    (
        SWIFT + "--init_weights lora-ga --lora_ga_iters 3 --lora_ga_direction ArB2r",
        "finetune",
        {"lora_ga": True, "lora_ga_samples": 6},
    ),
    (
        SWIFT + "--tuner_type lora --quant_method hqq --quant_bits 4",
        "finetune",
        {"weight_quantize_algo": "hqq"},
    ),
    ("--model a/b --quant_method fp8", "quant", {"quant_type": "fp8_block", "output_dir": "b-fp8"}),
    ("--model a/b --to_ollama true", "quant", {"export_format": "gguf", "output_dir": "b-ollama"}),
    (
        f"--model_name_or_path a/b --dataset_name {DATA} --output_dir out --dtype float16",
        "finetune",
        {"fp16": True, "bf16": False},
    ),
    (
        SWIFT,
        "finetune",
        {"do_train": True, "lora": True, "lora_alpha": 32, "lora_dropout": 0.05, "bf16": True}
        | {"learning_rate": 1e-4, "gradient_accumulation_steps": 16, "weight_decay": 0.1}
        | {"output_dir": "output/b", "do_eval": False, "long_rows": None, "skip_bad_rows": False},
    ),
    (
        SWIFT + "--tuner_type full --torch_dtype float16 --per_device_train_batch_size 3",
        "finetune",
        {"lora": False, "learning_rate": 1e-5, "fp16": True, "bf16": False}
        | {"gradient_accumulation_steps": 6},
    ),
    (
        SWIFT + "--split_dataset_ratio 0.1 --save_steps 7 --save_total_limit -1",
        "finetune",
        {"val_size": 0.1, "do_eval": True, "eval_steps": 7, "save_total_limit": None},
    ),
    (
        SWIFT + r"""--columns '{"q": "query"}' --system 'a\nb' --loss_scale last_round""",
        "finetune",
        {"columns": {"prompt": "q", "response": "response"}, "default_system": "a\nb"}
        | {"mask_history": True},
    ),
    (
        SWIFT + "--deepspeed zero3_offload --nproc_per_node 4 --target_modules all-linear",
        "finetune",
        {"sharding": "stage3 offload", "gradient_accumulation_steps": 4, "lora_target": ["all"]},
    ),
    (
        SWIFT + "--tuner_type boft --boft_block_size 8 --boft_dropout 0.1",
        "finetune",
        {"peft_method": "boft", "peft_kwargs": {"boft_block_size": 8, "boft_dropout": 0.1}},
    ),
    (
        SWIFT + "--quant_method gptq --quant_bits 8 --quant_n_samples 5 --quant_batch_size -1",
        "quant",
        {"do_gptq": True, "quant_type": "weight_only_int8", "gptq_step": 5, "do_train": False}
        | {"per_device_train_batch_size": 1, "output_dir": "b-gptq-int8"},
    ),
    ("--model a/b --dataset c/d:zh#9", "finetune", {"dataset": ["c/d#9"], "task_name": "zh"}),
    ("--adapters a/c --merge_lora true", "merge", {"lora_path": "a/c", "output_dir": "a/c-merged"}),
    (
        V1 | {"global_batch_size": 8, "micro_batch_size": 2},
        "finetune",
        {"lora": False, "do_train": True, "lr_scheduler_type": "constant", "weight_decay": 0.01}
        | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4},
    ),
    (
        V1
        | {"peft_config": {"name": "lora", "r": 4}, "dist_config": {"name": "fsdp2"}}
        | {"nproc_per_node": 2, "optim_config": None},
        "finetune",
        {"lora": True, "lora_rank": 4, "lora_alpha": 16, "sharding": "stage3"},
    ),
    (
        V1 | {"optim_config": {"name": "muon", "ns_steps": 3, "adamw_betas": [0.8, 0.9]}},
        "finetune",
        {"optim": "muon", "optim_args": "ns_steps=3", "adam_beta1": 0.8},
    ),
    (
        {"model": "a/b"}
        | {"peft_config": {"name": "lora", "adapter_name_or_path": "a/c", "export_dir": "out"}},
        "merge",
        {"lora_path": "a/c", "output_dir": "out"},
    ),
    (
        PADDLENLP | {"rslora_plus": True, "flash_mask": True, "use_mora": False},
        "finetune",
        {"rslora": True, "lora_plus_scale": 4, "zero_padding": True, "recompute": False},
    ),
    (
        PADDLEFORMERS | {"max_seq_len": 64, "packing": True, "recompute_granularity": "full"},
        "finetune",
        {"dataset": [DATA], "lora": False, "max_length": 64, "zero_padding": True}
        | {"recompute": True, "num_train_epochs": 1},
    ),
    (
        {"fine_tuning": "LoRA", "model_name_or_path": "a/b", "output_dir": "a/c"},
        "merge",
        {"lora_path": "a/c", "output_dir": "a/c/export"},
    ),
    (
        MEGATRON + "--swiglu --normalization RMSNorm --position-embedding-type rope "
        "--disable-bias-linear --hidden-dropout 0 --num-experts 4 --moe-aux-loss-coeff 0.5",
        "pretrain",
        {"num_experts": 4, "router_aux_loss_coef": 1.0, "seed": 1234},
    ),
]


@pytest.mark.parametrize(("config", "command", "wanted"), MEANINGS)
def test_a_config_and_its_translation_mean_the_same(
    config, command, wanted, words, capsys, tmp_path
):
    if command == "merge" and "fine_tuning" in config:  # its adapter is a folder
        (tmp_path / "adapter").mkdir()
        config = config | {"output_dir": f"{tmp_path}/adapter"}
        wanted = {key: path.replace("a/c", config["output_dir"]) for key, path in wanted.items()}
    found = values(command, words(config))
    assert {key: found[key] for key in wanted} == wanted

    assert cli.main(["translate", *words(config)]) == 0
    printed = capsys.readouterr()
    assert f"Run this config with `sculler {command}`" in printed.err
    (tmp_path / "ours.json").write_text(printed.out)
    assert values(command, [str(tmp_path / "ours.json")]) == found


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (SWIFT + "--tuner_type reft", "has no ReFT"),
        (SWIFT + "--task_type embedding", "no classification, embedding or reranking"),
        (SWIFT + "--loss_scale react", "no per-token loss weights"),
        (SWIFT + "--sequence_parallel_size 2 --nproc_per_node 2", "no context parallelism"),
        (SWIFT + "--quant_method awq --quant_bits 4", "Run `sculler quant`"),
        ("--model a/b --dataset swift/self-cognition --model_name Bo", "substitution of names"),
        (V1 | {"peft_config": "lora"}, "peft_config must hold keys and values"),
        (V1 | {"peft_config": {"name": "lora", "rank": 4}}, "Unknown key 'peft_config.rank'"),
        (V1 | {"global_batch_size": 3, "micro_batch_size": 2}, "must be a multiple of"),
        (PADDLENLP | {"use_mora": True}, "has no MoRA"),
        (PADDLENLP | {"quant_type": "W8A8C8"}, "no quantization of the KV cache"),
        (PADDLEFORMERS | {"stage": "VL-SFT"}, "has no image training"),
        (PADDLEFORMERS | {"continue_training": False}, "random weights"),
    ],
)
def test_a_missing_feature_is_refused_by_its_name(config, message, words):
    with pytest.raises(InputError, match=message):
        values("finetune", words(config))


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("learing_rate", "Did you mean learning_rate?"),
        ("loraRank", "Did you mean lora_rank?"),
        ("num_epochs", "Did you mean num_train_epochs?"),
        ("min_length", "--help lists"),
        ("lora_beta", "--help lists"),
        ("precision_mode", "--help lists"),
        ("num_layers", "It is a key of `sculler pretrain`"),
    ],
)
def test_a_key_is_suggested_only_for_a_typo(key, advice, words):
    with pytest.raises(InputError) as error:
        values("finetune", words(PADDLENLP | {key: 1}))
    assert advice in str(error.value)


def test_a_borrowed_key_brings_no_defaults(words):
    found = values("finetune", [*words(PADDLENLP), "--model", "c/d", "--tuner_type", "lora"])
    assert (found["model_name_or_path"], found["lora"], found["lora_alpha"]) == ("c/d", True, None)


def test_swift_reads_its_processes_from_the_environment(words, monkeypatch):
    monkeypatch.setenv("NPROC_PER_NODE", "2")
    assert values("finetune", words(SWIFT))["nproc_per_node"] == 2
    assert values("finetune", words(PADDLENLP))["nproc_per_node"] is None
    assert values("merge", words("--adapters a/c --merge_lora true"))["lora_path"] == "a/c"


def test_a_modelscope_token_is_never_sent_to_hugging_face(words, capsys):
    assert cli.main(["finetune", *words(SWIFT + "--hub_token SECRET")]) == 2
    assert cli.main(["translate", *words(SWIFT + "--hub_token SECRET --use_hf true")]) == 0
    printed = "".join(capsys.readouterr())
    assert "no ModelScope client" in printed and "left out" in printed and "SECRET" not in printed


def test_a_v1_list_of_datasets_draws_its_sizes(job, data_dir, tmp_path, words):
    entries = {"some": {"path": str(data_dir / "train.json"), "source": "local", "size": 5}}
    (tmp_path / "data.yaml").write_text(yaml.safe_dump(entries))
    config = {"model": str(job.keys["model_name_or_path"]), "output_dir": str(job.out)}
    config |= {"train_dataset": str(tmp_path / "data.yaml"), "num_train_epochs": 1, "bf16": False}
    assert cli.main(["finetune", *words(config), "device=cpu"]) == 0
    assert json.loads((job.out / "run.json").read_text())["progress"]["step"] == 5


def test_a_swift_pipeline_runs_from_text_to_a_merged_model(
    model_dir, corpus, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    flags = (
        f"--stage pt --model {model_dir} --dataset {corpus}#8 --torch_dtype float32 --max_steps 1"
    )
    assert cli.main(["finetune", *flags.split(), "--report_to", "none", "--use_cpu", "true"]) == 0
    adapter = f"output/{model_dir.name}"
    assert cli.main(["merge", "--adapters", adapter, "--merge_lora", "true"]) == 0
    assert json.loads(Path(f"{adapter}-merged/run.json").read_text())["results"]["update_norm"] > 0


def test_swift_learns_reasoning_but_no_empty_think_block(tmp_path):
    replies = ["<think>\nAdd them.\n</think>\n\nTwo.", "Four."]
    rows = [{"query": f"Sum {n}?", "response": reply} for n, reply in enumerate(replies)]
    file = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    data = COMMANDS["finetune"].parse(["--model=a/b", f"--dataset={file}"]).data
    tokenizer = template_tokenizer("qwen3", eos="<|im_end|>")
    learned = [
        tokenizer.decode([label for label in example["labels"] if label != -100])
        for example in load_splits(data, tokenizer, ["train"])["train"]
    ]
    assert learned == [f"{reply}<|im_end|>" for reply in replies]


def test_a_runs_record_translates_to_the_config_that_repeats_it(capsys):
    assert cli.main(["translate", str(ROOT / "tests/release/d7723f5/stored/merged/run.json")]) == 0
    config, notes = capsys.readouterr()
    assert "lora_path" in json.loads(config) and "`sculler merge`" in notes
