"""New tokens get rows that are trained and saved, and decode as they are written."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoTokenizer, GPT2Tokenizer

from llm import cli
from tests.support import tiny
from tests.support.tuning import logits, save_base, trained, trainer_for

KNOWN = 500  # of the model's 512 rows


def ends(model):
    """The embedding's and the head's rows, as the model uses them."""
    tokens = torch.arange(model.config.vocab_size)
    embedded = model.get_input_embeddings()(tokens)
    return embedded.detach(), model.get_output_embeddings()(torch.eye(32)).T.detach()


@pytest.mark.parametrize("count", [5, 40])
@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])
@pytest.mark.parametrize(
    "keys",
    [
        {"lora": True},
        {"lora": True, "additional_target": "lm_head"},
        {"freeze_trainable_layers": 1},
    ],
    ids=["rows", "modules", "freeze"],
)
@pytest.mark.pairwise
def test_new_rows_start_near_the_mean_and_are_trained(keys, family, count, tmp_path):
    base = save_base(tmp_path / "base", family)
    keys = keys | {"new_special_tokens": [f"<t{n}>" for n in range(count)]}
    new = slice(KNOWN, KNOWN + count)
    start = ends(trainer_for(base, tmp_path / "out", **keys).model)
    for rows, stock in zip(start, ends(tiny.model(family)), strict=True):
        assert len(rows) == max(512, KNOWN + count) and torch.equal(rows[:KNOWN], stock[:KNOWN])
        assert 0.08 < (rows[new] - stock[:KNOWN].mean(0)).std() / stock.std() < 0.12

    tokens = [7, *range(KNOWN, KNOWN + count), 9]
    rows = [{"input_ids": tokens, "labels": tokens}]
    model = trained(base, tmp_path / "out", rows=rows, **keys).model
    embedding, head = ends(model)
    assert (embedding != start[0])[new].any(1).all() and (head != start[1])[new].any(1).all()
    assert torch.equal(embedding, head) == (family != "qwen2")
    assert torch.equal(head[:KNOWN], start[1][:KNOWN]) == (len(keys) == 2 and "lora" in keys)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.encode("<t1>") == [KNOWN + 1] and not tokenizer.decode(
        [KNOWN], skip_special_tokens=True
    )
    if "lora" in keys:
        loaded, tokens = (
            AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out"),
            torch.tensor([tokens]),
        )
        torch.testing.assert_close(logits(loaded, tokens), logits(model, tokens))


def test_new_tokens_reach_the_data_and_a_larger_tokenizer_needs_resize_vocab(job, tmp_path):
    job.run(max_steps=1)
    before = job.record()["results"]["train_tokens"]
    job.run(max_steps=1, new_tokens="team:", lora=True, overwrite_output_dir=True)
    assert job.record()["results"]["train_tokens"] < before
    assert (
        AutoTokenizer.from_pretrained(job.out).decode([KNOWN], skip_special_tokens=True) == "team:"
    )
    assert "no row for the new token 'xyzzy'" in job.run(
        2, lora_path=job.out, new_tokens="xyzzy", output_dir=tmp_path / "next"
    )

    (larger := tiny.tokenizer()).add_tokens([*(f"<t{n}>" for n in range(20)), "team:"])
    larger.save_pretrained(tmp_path / "larger")
    keys = {"tokenizer_name_or_path": tmp_path / "larger", "overwrite_output_dir": True}
    assert "or set resize_vocab" in job.run(2, **keys)
    job.run(**keys, resize_vocab=True, max_steps=1)
    assert len(load_file(job.out / "model.safetensors")["model.embed_tokens.weight"]) == KNOWN + 21


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2"])
def test_accented_new_tokens_survive_the_round_trip(family, job, tmp_path):
    base = save_base(tmp_path / "base", family)
    bpe = json.loads(tiny.tokenizer().backend_tokenizer.to_str())["model"]
    merges = list(map(tuple, bpe["merges"]))
    GPT2Tokenizer(bpe["vocab"], merges, chat_template=tiny.CHATML).save_pretrained(base)
    # `é` is the vocabulary's name for one byte, and `cafÃ©` its spelling of `café`.
    tokens = {"new_tokens": "café,Überweisung,é,cafÃ©,中文", "new_special_tokens": "<süß>"}
    job.run(model_name_or_path=base, lora=True, max_steps=1, **tokens)
    merged = tmp_path / "merged"
    assert cli.main(["merge", f"--lora_path={job.out}", f"--output_dir={merged}"]) == 0

    text = "Ein café, eine Überweisung<süß> é cafÃ© 中文 für cafés."
    for folder in (job.out, merged):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert tokenizer.decode(tokenizer.encode(text)) == text
        lengths = [len(tokenizer.encode(token)) for token in ("café", "Überweisung", "<süß>")]
        assert (lengths == [1, 1, 1]) == (family != "qwen2") and len(tokenizer.encode("中文")) == 1
    left = "café, Überweisung, é, cafÃ©, <süß>" if family == "qwen2" else "é"
    assert any(note.startswith(f"{left}: each is") for note in job.record()["fallbacks"])
