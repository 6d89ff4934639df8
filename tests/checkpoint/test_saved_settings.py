"""What inference needs stays with a result, and the documented ways to load one apply it."""

import json
import re

import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig

from llm import cli
from llm.arguments import DataArgument
from llm.data.chat.base_templates import choose_template
from llm.data.chat.templates import ChatTemplate
from tests.conftest import ROOT
from tests.support import tiny
from tests.support.quant_job import INT8
from tests.support.tuning import METHODS, QLORA_FORMATS, logits, save_base, trained

SYSTEM = 'Route "tickets" {{ 7 * 7 }} %} \\n\nto tools, für 😀.'
CHAT = [{"role": "user", "content": "Hi"}]
END_OF_TURN = 2


def sculler(verb, **keys):
    assert cli.main([verb, *(f"--{key}={value}" for key, value in keys.items())]) == 0
    return keys["output_dir"]


def stock_prompt(folder, chat=CHAT):
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, tokenize=False)


def written(*messages):
    return "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in messages)


def test_the_prompt_and_the_stop_tokens_last_through_every_command(job, model_dir, tmp_path):
    (template := tmp_path / "template.jinja").write_text(tiny.CHATML)
    tiny.model(max_position_embeddings=256).save_pretrained(base := tmp_path / "base")
    tiny.tokenizer(None).save_pretrained(base)
    job.keys |= {"model_name_or_path": base, "max_steps": 1}
    stretched = {"rope_scaling": "linear", "model_max_length": 512}
    job.run(lora=True, default_system=SYSTEM, chat_template=template, **stretched)
    GenerationConfig(eos_token_id=[END_OF_TURN, 0, 77]).save_pretrained(job.out)

    job.run(lora_path=job.out, output_dir=(further := tmp_path / "further"))
    assert job.record(further)["data"]["train"] == job.record()["data"]["train"]
    merged = sculler("merge", lora_path=further, output_dir=tmp_path / "merged")
    job.run(model_name_or_path=merged, output_dir=(again := tmp_path / "again"))
    int8 = INT8 | {"device": "cpu"}
    exports = [
        sculler("quant", lora_path=further, output_dir=tmp_path / "direct", **int8),
        sculler("quant", model_name_or_path=merged, output_dir=tmp_path / "export", **int8),
    ]
    for folder in (further, further / "checkpoint-1", merged, again, *exports):
        assert stock_prompt(folder) == written(("system", SYSTEM), ("user", "Hi"))
        assert GenerationConfig.from_pretrained(folder).eos_token_id == [END_OF_TURN, 0, 77]
    for folder in (merged, again, *exports):
        assert json.loads((folder / "config.json").read_text())["rope_parameters"]["factor"] == 2
    own = [{"role": "system", "content": "Mine."}, *CHAT]
    assert stock_prompt(merged, own) == written(("system", "Mine."), ("user", "Hi"))

    job.run(lora_path=job.out, default_system="", output_dir=(plain := tmp_path / "plain"))
    assert stock_prompt(plain) == written(("user", "Hi"))


def test_merging_an_earlier_or_foreign_adapter_completes_its_settings(job, tmp_path):
    job.run(lora=True, default_system="Be brief.", max_steps=1)
    (job.out / "chat_template.jinja").write_text(tiny.CHATML)
    (job.out / "generation_config.json").unlink()
    merged = sculler("merge", lora_path=job.out, output_dir=tmp_path / "merged")
    assert stock_prompt(merged) == written(("system", "Be brief."), ("user", "Hi"))
    assert GenerationConfig.from_pretrained(merged).eos_token_id == [END_OF_TURN, 0]


def test_the_thinking_switch_is_a_default_and_the_prompt_names_no_variable():
    tokenizer = tiny.tokenizer("\n" + tiny.CHATML + "{{ enable_thinking }}")
    names = ChatTemplate(tokenizer).names
    choose_template(DataArgument(default_system=SYSTEM, enable_thinking=False), tokenizer)
    text = "\n" + written(("system", SYSTEM), ("user", "Hi"))
    assert tokenizer.apply_chat_template(CHAT, tokenize=False) == f"{text}False"
    assert (
        tokenizer.apply_chat_template(CHAT, tokenize=False, enable_thinking=True) == f"{text}True"
    )
    assert ChatTemplate(tokenizer).names == names


def run_snippet(page, sign, folder):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (code,) = (block for block in blocks if sign in block)
    exec(code.replace("checkpoints/tickets", str(folder)), scope := {})
    return scope["model"], scope["tokenizer"]


@pytest.fixture(scope="module")
def short_base(tmp_path_factory):
    """LongLoRA has to stretch it, and its rows are whole blocks, as bitsandbytes needs on a CPU."""
    sizes = {"max_position_embeddings": 96, "hidden_size": 64, "intermediate_size": 64}
    return save_base(tmp_path_factory.mktemp("base"), **sizes)


@pytest.mark.parametrize("method", [*METHODS, *QLORA_FORMATS])
def test_the_documented_loading_code_gives_the_trained_model(method, short_base, tmp_path):
    keys = METHODS[method] if method in METHODS else QLORA_FORMATS[method] | {"lora": True}
    tokens = list(range(3, 60))
    rows = [{"input_ids": tokens, "labels": tokens}]
    expected = logits(trained(short_base, tmp_path, rows=rows, **keys).model)
    models = [run_snippet("README.md", "load_pretrained", tmp_path)[0]]
    if method in ("fp4", "int8", "int4"):
        with pytest.raises(ValueError, match="sculler merge"):
            run_snippet("docs/methods.md", "base_changes", tmp_path)
    elif (tmp_path / "adapter_config.json").exists():
        models.append(run_snippet("docs/methods.md", "base_changes", tmp_path)[0])
    assert method != "longlora" or models[1].config.rope_parameters["factor"] == 2

    def only_end_of_turn(_, scores):
        return scores.index_fill(1, torch.tensor([END_OF_TURN]), 1e9)

    for model in models:
        for layer in model.modules():  # there, bitsandbytes would compute in bf16
            vars(layer).update(support_avx512bf16_for_cpu=False)
        torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=0)
        prompt = torch.tensor([[5, 6]])
        reply = model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=3,
            logits_processor=[only_end_of_turn],
        )
        assert reply.tolist() == [[5, 6, END_OF_TURN]]
