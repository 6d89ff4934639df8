"""What a GGUF export carries besides its weights, and opening one again."""

import json
from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from llm.arguments import InferenceArgument
from llm.data.chat.base_templates import saved_prompt_settings
from llm.data.chat.paddle_template import from_paddle
from llm.errors import InputError
from llm.inference import load_pretrained
from llm.weight_formats import ollama
from llm.weight_formats.detection import layout_of
from quantization.formats import gguf_templates
from tests.support import tiny
from tests.support.quant_job import INT4, WIDE, distance, load

gguf = pytest.importorskip("gguf")

F16 = {"export_format": "gguf", "quant_type": "float16", "max_perplexity_ratio": 0}
F16 |= {"dataset_name_or_path": None, "max_samples": None}
TEXT = "<|im_start|>user\nIt's 2024,  naïve 😀 parcel<|im_end|>a b"
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 4.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 2.0, "original_max_position_embeddings": 16}
ROUNDS = {"conversation": ["[Round {{index}}] {{user}}\n", "{{bot}}<|im_end|>"]}


def opened(path):
    return load_pretrained(InferenceArgument(model_name_or_path=str(path), device="cpu"))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}),
        ("qwen3", {"use_sliding_window": False, "layer_types": None, "head_dim": 32}),
    ],
)
def test_a_float_file_needs_no_method_and_opens_as_its_source(family, changes, quant):
    model = quant.use(tiny.model(family, **changes))
    ours, tokenizer = opened(quant.export(**F16) / "model-F16.gguf")
    assert distance(ours, model) < 3e-3
    assert tokenizer.encode(TEXT) == tiny.tokenizer().encode(TEXT)
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT


def test_a_quantized_file_gives_the_loss_that_was_reported(quant):
    quant.use(tiny.model(**WIDE))
    (text := quant.folder / "text.txt").write_text("Where is my parcel? It was due on Monday.")
    folder = quant.export(**INT4, readers="ollama", do_eval=True, eval_dataset=text)
    tokens = torch.tensor([tiny.tokenizer().encode(text.read_text())])
    loss = load(folder)(tokens, labels=tokens).loss.item()
    assert loss == pytest.approx(quant.record()["results"]["eval_loss"], abs=2e-3)
    (file,) = folder.glob("*.gguf")
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(InputError, match="is not a whole GGUF model"):
        load(file)


def test_it_has_every_template_and_stop_token_and_a_modelfile(quant):
    quant.use(tiny.model(eos_token_id=[0, 7, 8]))
    templates = {"default": tiny.CHATML, "tool_use": f"{tiny.CHATML}{{{{ tools }}}}"}
    tiny.tokenizer(templates).save_pretrained(quant.keys["model_name_or_path"])
    folder = quant.export(**F16)
    fields = gguf.GGUFReader(folder / "model-F16.gguf").fields
    keys = (f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom", "fim_sep"))
    assert [fields[key].contents() for key in keys] == [2, 0, 7, 8]
    model, tokenizer = opened(folder)
    assert tokenizer.chat_template == templates
    assert model.generation_config.eos_token_id == [2, 0, 7, 8]
    modelfile = (folder / "Modelfile").read_text()
    assert modelfile.startswith("FROM ./model-F16.gguf\nTEMPLATE")
    assert r'{{ "<|im_end|>\n<|im_start|>assistant\n" }}' in modelfile
    assert 'PARAMETER stop "<|im_end|>"' in modelfile


def test_it_keeps_the_system_prompt_that_it_was_exported_with(quant):
    _, tokenizer = opened(quant.export(**F16, default_system="Be brief."))
    assert saved_prompt_settings(tokenizer)["default_system"] == "Be brief."


def test_a_sentencepiece_vocabulary_gets_no_space_after_special_tokens(quant):
    pieces = ["<unk>", "<|im_start|>", "<|im_end|>", *(f"<0x{n:02X}>" for n in range(256))]
    pieces += [*"▁abs", "▁a", "ab", "▁b", "▁ab"]
    merges = [("▁", "a"), ("a", "b"), ("▁", "b"), ("▁a", "b")]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.add_special_tokens(pieces[:3])
    special = {"unk_token": "<unk>", "eos_token": "<|im_end|>", "chat_template": tiny.CHATML}
    source = PreTrainedTokenizerFast(tokenizer_object=backend, **special)
    quant.use(tiny.model())
    source.save_pretrained(quant.keys["model_name_or_path"])
    file = quant.export(**F16) / "model-F16.gguf"
    assert not gguf.GGUFReader(file).fields["tokenizer.ggml.add_space_prefix"].contents()
    assert opened(file)[1].encode(TEXT + " ab") == source.encode(TEXT + " ab")


def test_a_gguf_file_beside_an_adapter_is_not_taken_for_the_model(tmp_path):
    for name in ("adapter.gguf", "adapter_config.json"):
        (tmp_path / name).write_text("{}")
    assert layout_of(str(tmp_path)) == "huggingface"


def test_a_paddlenlp_template_is_rewritten_for_llama_cpp():
    template = from_paddle(ROUNDS | {"system": "{{length}} rounds. "})
    rewritten = gguf_templates.for_llama_cpp(template)["default"]
    assert "//" not in rewritten and "batch" not in rewritten
    assert gguf_templates.unsupported("{{ 3 // 2 }}") == "operator //"
    chat = [{"role": role, "content": "x"} for role in ("user", "assistant") * 2]
    chats = [chat[:length] for length in range(1, 5)]
    before, after = (render_jinja_template(chats, chat_template=t) for t in (template, rewritten))
    assert before == after


def test_a_template_without_a_go_form_rules_ollama_out(quant):
    quant.use(tiny.model())
    tiny.tokenizer(from_paddle(ROUNDS)).save_pretrained(quant.keys["model_name_or_path"])
    assert "treats some turns differently" in quant.run(2, **F16, readers="ollama")
    assert not (quant.export(**F16) / "Modelfile").exists()
    assert quant.record()["quantization"]["readers"] == ["llama.cpp"]


def test_a_system_prompt_stays_text_in_the_modelfile(tmp_path):
    prompt = 'Say """{{ .Prompt }}""" \\ \nFROM other\u00a0\u200d'
    tokenizer = tiny.tokenizer(f"{{{{ {json.dumps(prompt)} }}}}{tiny.CHATML}")
    settings = SimpleNamespace(repetition_penalty="1\nFROM other", do_sample=False)
    ollama.write_modelfile(".", tokenizer, [2], settings, tmp_path, False)
    text = (tmp_path / "Modelfile").read_text()
    assert text.count('"""') == 2 and "\nFROM" not in text and text.isascii()
    assert json.loads(text.partition("else }}{{ ")[2].partition('" }}')[0] + '"').startswith(prompt)
