"""Between the layouts of Hugging Face, Megatron and Qwen-1."""

import argparse
import base64
import json
import pathlib
import shutil
import signal

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from llm import cli
from llm.data.tokenizer_files import from_tiktoken
from llm.weight_formats.conversion_cache import convert_if_needed
from tests.support import megatron_core, tiny
from tests.support.processes import on_ranks

TOKENS = torch.arange(3, 500, 29)[None]
SIZES = {"num_hidden_layers": 4, "vocab_size": 510}
SHAPES = {
    "llama": SIZES,
    "qwen2": SIZES | {"use_sliding_window": False, "layer_types": None, "sliding_window": None},
}
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A tied model, and an untied one with biases on its queries, keys and values."""
    folders = {family: tmp_path_factory.mktemp(family) for family in SHAPES}
    for family, folder in folders.items():
        tiny.model(family, **SHAPES[family]).save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
    return folders


def convert(source, out, flags="", status=0):
    words = ["convert", f"--model_name_or_path={source}", f"--output_dir={out}", *flags.split()]
    assert cli.main(words) == status
    return out


def logits(folder):
    return AutoModelForCausalLM.from_pretrained(folder)(TOKENS).logits.detach()


def assert_same_weights(one, other):
    ours, theirs = (
        {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
        for folder in (one, other)
    )
    assert ours
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(("tensor", "pipeline"), [(2, 1), (1, 2), (2, 2)])
def test_megatron_gives_the_same_logits(models, tensor, pipeline, tmp_path):
    pytest.importorskip("megatron")
    split = f"--tensor_parallel_degree {tensor} --pipeline_parallel_degree {pipeline}"
    split += " --transformer_impl local" if tensor == 1 else ""
    folders = [convert(source, tmp_path / name, split) for name, source in models.items()]
    found, _ = on_ranks(tensor * pipeline, megatron_core.logits_of, folders, TOKENS)
    for source, theirs in zip(models.values(), found[-1], strict=True):
        torch.testing.assert_close(theirs[..., :510], logits(source), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", SHAPES)
@pytest.mark.parametrize("legacy", [False, True])
def test_a_round_trip_through_three_splits_is_exact(models, family, legacy, tmp_path):
    splits = [
        f"--tensor_parallel_degree 2 --legacy_names {legacy}",
        "--pipeline_parallel_degree 2 --virtual_pp_degree 2",
        f"--tensor_parallel_degree 2 --pipeline_parallel_degree 4 --legacy_names {not legacy}",
        "--max_shard_size 0.0001",
    ]
    folder = models[family]
    for number, flags in enumerate(splits):
        folder = convert(folder, tmp_path / str(number), flags)
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert_same_weights(folder, models[family])
    assert torch.equal(logits(folder), logits(models[family]))
    assert AutoTokenizer.from_pretrained(folder).chat_template == tiny.CHATML


def test_it_names_the_flags_that_megatron_does_not_restore(tmp_path, capsys):
    rope = {"rope_type": "linear", "rope_theta": 10_000.0, "factor": 2.0}
    tiny.model(rope_parameters=rope).save_pretrained(tmp_path / "source")
    folder = convert(tmp_path / "source", tmp_path / "out")
    flags = "transformer_engine --norm-epsilon 1e-06 --rotary-seq-len-interpolation-factor 2"
    assert flags in capsys.readouterr().err
    with torch.serialization.safe_globals([argparse.Namespace]):
        saved = torch.load(next(folder.glob("release/*/*.pt")), weights_only=True)
    assert "decoder.layers.1.mlp.linear_fc1.layer_norm_weight" in saved["model"]
    assert saved["args"].tokenizer_type == "HuggingFaceTokenizer"


def test_another_tools_checkpoint_needs_only_its_arguments(models, tmp_path, capsys):
    theirs = convert(models["qwen2"], tmp_path / "theirs", "--tensor_parallel_degree 2")
    shutil.rmtree(theirs / "huggingface")
    (theirs / "release").rename(theirs / "iter_0000020")
    (theirs / "latest_checkpointed_iteration.txt").write_text("20\n")
    back = convert(theirs, tmp_path / "back")
    assert "no tokenizer" in capsys.readouterr().err
    torch.testing.assert_close(logits(back)[..., :510], logits(models["qwen2"]))
    convert(theirs, tmp_path / "wrong", f"--template_model {models['llama']}", status=2)
    stretched = {"rope_type": "linear", "rope_theta": 10_000.0, "factor": 2.0}
    for key, value in {"vocab_size": 500, "rope_parameters": stretched}.items():
        tiny.model("qwen2", **SHAPES["qwen2"] | {key: value}).save_pretrained(tmp_path / key)
        convert(theirs, tmp_path / "wrong", f"--template_model {tmp_path / key}", status=2)
        assert f"its {key[:4]}" in capsys.readouterr().err

    for stages in (1, 2):  # with less padding, and over a result of another split
        flags = f"--make_vocab_size_divisible_by 2 --pipeline_parallel_degree {stages}"
        split = convert(theirs, tmp_path / "split", f"{flags} --overwrite_output_dir")
    assert len(list((split / "release").iterdir())) == 2
    assert_same_weights(convert(split, tmp_path / "again"), models["qwen2"])


def test_modellinks_flags(models, tmp_path):
    original = shutil.copytree(models["qwen2"], tmp_path / "hf")
    there = "--model-type GPT --loader qwen_hf --saver megatron --target-tensor-parallel-size 2"
    there += f" --load-dir {original} --save-dir {tmp_path / 'mg'} --add-qkv-bias"
    assert cli.main(["convert", *there.split()]) == 0
    back = "--loader megatron --saver megatron --save-model-type save_huggingface_llama"
    back += " --target-tensor-parallel-size 1 --target-pipeline-parallel-size 1"
    back += f" --load-dir {tmp_path / 'mg'} --save-dir {original}"
    assert cli.main(["convert", *back.split()]) == 0
    assert_same_weights(original / "mg2hg", models["qwen2"])
    assert_same_weights(original, models["qwen2"])


def test_other_commands_take_a_megatron_folder(models, tmp_path, capsys):
    folder = convert(models["llama"], tmp_path / "mg", "--pipeline_parallel_degree 2")
    (text := tmp_path / "text.txt").write_text("Hello there. " * 40)
    outcomes = []
    for source in (models["llama"], folder):
        model, out = f"--model_name_or_path={source}", tmp_path / f"eval{len(outcomes)}"
        capsys.readouterr()
        assert cli.main(["generate", model, "--prompt=Hi", "--top_k=1", "--max_new_tokens=5"]) == 0
        reply = capsys.readouterr().out
        scoring = ["--task=ppl", f"--data_path={text}", "--ppl_length=32", f"--output_dir={out}"]
        assert cli.main(["eval", model, *scoring]) == 0
        results = json.loads((out / "run.json").read_text())["results"]
        training = [f"--input_dir={text}", "--split=1", "--max_seq_length=16", "--max_steps=1"]
        training += ["--continue_training", "--do_train", f"--output_dir={out}-on"]
        assert cli.main(["pretrain", model, *training]) == 0
        loss = json.loads(pathlib.Path(f"{out}-on/all_results.json").read_text())["train_loss"]
        outcomes.append((reply, results["ppl_perplexity"], loss))
    assert outcomes[0] == outcomes[1]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return shutil.copy, (__file__, self.path)


def test_nothing_in_a_checkpoint_is_run(models, tmp_path):
    folder = convert(models["llama"], tmp_path / "mg")
    (file,) = folder.glob("release/*/*.pt")
    with torch.serialization.safe_globals([argparse.Namespace]):
        content = torch.load(file)
    # Megatron's own files hold enums and numpy's random state.
    content["args"].extra, content["args"].kind = Trap(tmp_path / "sprung"), signal.SIGINT
    content["rng_state"] = [{"np_rng_state": np.random.get_state()}]
    torch.save(content, file)
    assert_same_weights(convert(folder, tmp_path / "back"), models["llama"])
    assert not (tmp_path / "sprung").exists()


def test_faults_are_short_and_write_nothing(models, tmp_path, capsys):
    def fault(source, flags="", out=tmp_path / "out"):
        convert(source, out, flags, status=2)
        return capsys.readouterr().err

    assert "2 key heads" in fault(models["llama"], "--tensor_parallel_degree 4")
    assert "4 layers" in fault(models["llama"], "--pipeline_parallel_degree 3")
    tiny.model("gpt2").save_pretrained(tmp_path / "gpt2")
    assert "it is a gpt2" in fault(tmp_path / "gpt2")
    folder = convert(models["llama"], tmp_path / "mg", "--tensor_parallel_degree 2")
    assert "Choose another output_dir" in fault(folder, "--overwrite_output_dir", out=folder)
    file = folder / "release/mp_rank_01/model_optim_rng.pt"
    file.write_bytes(file.read_bytes()[:999])
    assert "Copy it again" in fault(folder)
    file.unlink()
    assert "is missing" in fault(folder)
    assert not (tmp_path / "out").exists()


def write_tiktoken(file):
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    vocabulary = tiny.tokenizer().get_vocab()
    tokens = sorted(vocabulary, key=vocabulary.get)[3:]
    ranks = {bytes(map(byte_of.get, token)): rank for rank, token in enumerate(tokens)}
    file.write_text("".join(f"{base64.b64encode(t).decode()} {n}\n" for t, n in ranks.items()))
    return ranks


def test_a_tiktoken_file_gives_tiktokens_ids(tmp_path):
    tiktoken = pytest.importorskip("tiktoken")
    ranks = write_tiktoken(tmp_path / "qwen.tiktoken")
    special = {"<|endoftext|>": len(ranks), "<|im_end|>": len(ranks) + 2}
    theirs = tiktoken.Encoding(
        "qwen", pat_str=QWEN_PATTERN, mergeable_ranks=ranks, special_tokens=special
    )
    text = (tiny.PACKAGE_DIR / "samples/chat/dev.json").read_text() + " 你好 2024\n\n<|im_end|>"
    ours = from_tiktoken(tmp_path / "qwen.tiktoken")
    assert ours.encode(text) == theirs.encode(text, allowed_special="all")
    assert ours.eos_token_id == len(ranks)


def test_the_first_qwen_becomes_qwen2(tmp_path, capsys):
    sizes = SHAPES["qwen2"] | {"num_key_value_heads": 4, "vocab_size": 720, "pad_token_id": None}
    model = tiny.model("qwen2", **sizes)
    new = model.state_dict()
    old = {"transformer.wte.weight": new["model.embed_tokens.weight"]}
    old |= {
        "transformer.ln_f.weight": new["model.norm.weight"],
        "lm_head.weight": model.lm_head.weight,
    }
    renamed = {"ln_1": "input_layernorm", "ln_2": "post_attention_layernorm"}
    renamed |= {"attn.c_proj": "self_attn.o_proj", "mlp.c_proj": "mlp.down_proj"}
    renamed |= {"mlp.w1": "mlp.up_proj", "mlp.w2": "mlp.gate_proj"}
    for number in range(4):
        theirs, ours = f"transformer.h.{number}", f"model.layers.{number}"
        old |= {f"{theirs}.{a}.weight": new[f"{ours}.{b}.weight"] for a, b in renamed.items()}
        for field in ("weight", "bias"):
            thirds = [new[f"{ours}.self_attn.{kind}_proj.{field}"] for kind in "qkv"]
            old[f"{theirs}.attn.c_attn.{field}"] = torch.cat(thirds)
    (source := tmp_path / "qwen").mkdir()
    save_file(old, source / "model.safetensors")
    config = {"model_type": "qwen", "vocab_size": 720, "hidden_size": 32, "num_hidden_layers": 4}
    config |= {"num_attention_heads": 4, "intermediate_size": 96, "torch_dtype": "float32"}
    config |= {"use_dynamic_ntk": True, "auto_map": {"AutoConfig": "configuration_qwen.QWenConfig"}}
    (source / "config.json").write_text(json.dumps(config))
    (source / "generation_config.json").write_text('{"chat_format": "chatml"}')
    write_tiktoken(source / "qwen.tiktoken")

    out = convert(source, tmp_path / "qwen2")
    assert "Beyond 8,192 tokens" in capsys.readouterr().err
    assert torch.equal(logits(out), model(TOKENS).logits)
    chat = [{"role": "user", "content": "Hi"}]
    assert "helpful" in AutoTokenizer.from_pretrained(out).apply_chat_template(chat, tokenize=False)
    replies = []
    for folder in (source, out):
        flags = [f"--model_name_or_path={folder}", "--prompt=Hi", "--top_k=1", "--max_new_tokens=5"]
        assert cli.main(["generate", *flags]) == 0
        replies.append(capsys.readouterr().out)
    assert replies[0] == replies[1]


def test_a_converted_model_is_cached_for_its_owner_alone(models, tmp_path, token_cache):
    (root := token_cache.parent / "models").mkdir(parents=True)
    root.chmod(0o755)  # as an earlier release left it
    folder = pathlib.Path(
        convert_if_needed(str(convert(models["llama"], tmp_path / "mg")), weights=True)
    )
    assert folder.parent == root and (folder / "model.safetensors").exists()
    assert not [path for path in (root, *folder.iterdir()) if path.stat().st_mode & 0o077]


@pytest.mark.parametrize("is_local", [False, True])
def test_transformer_impl_chooses_the_norms_names(is_local, models, tmp_path):
    flags = "--tensor_parallel_degree 2" + (" --transformer_impl local" if is_local else "")
    file = next(convert(models["llama"], tmp_path / "out", flags).glob("*/mp_rank_00/*.pt"))
    with torch.serialization.safe_globals([argparse.Namespace]):
        names = " ".join(torch.load(file, weights_only=True)["model"])
    assert ("pre_mlp_layernorm.weight" in names) == is_local
    assert ("linear_fc1.layer_norm_weight" in names) != is_local
