"""Each tuning method's arguments, and how a user loads its result without Sculler."""

import json

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from llm.arguments import DataArgument, ModelArgument, TrainingArguments
from llm.arguments.parsing.parser import parsing
from llm.data import Examples
from llm.modeling import load_model, load_tokenizer
from llm.training import SFTTrainer
from tests.support import tiny

GALORE = {"use_galore": True, "galore_rank": 4, "galore_update_interval": 2}
METHODS = {
    "full": {},
    "lora": {"lora": True},
    "rslora": {"rslora": True},
    "lora_plus": {"lora_plus_scale": 4},
    "dora": {"use_dora": True},
    "pissa": {"pissa": True, "lora_rank": 4, "weight_decay": 0.1},
    "adalora": {"adalora": True, "lora_rank": 2, "adalora_init_r": 6, "adalora_interval": 2},
    "longlora": {"longlora": True, "model_max_length": 128},
    "prefix": {"prefix_tuning": True, "num_prefix_tokens": 6},
    "neftune": {"lora": True, "neftune": True},
    "galore": GALORE,
    "llamapro": {"llamapro_num_new_blocks": 1},
    "freeze": {"freeze_trainable_layers": 1},
    "embeddings": {"lora": True, "additional_target": "embed_tokens,lm_head"},
    "tokens": {"lora": True, "new_special_tokens": [f"<t{n}>" for n in range(20)]},
    "adamw_8bit": {"optim": "adamw_8bit"},
}
QLORA_FORMATS = {
    "nf4": {"weight_quantize_algo": "nf4", "weight_double_quant": True},
    "fp4": {"weight_quantize_algo": "fp4", "weight_blocksize": 32},
    "int8": {"weight_quantize_algo": "weight_only_int8"},
    "int4": {"weight_quantize_algo": "weight_only_int4"},
}
TOKENS = torch.tensor([tiny.token_rows()[1]["input_ids"][:50]])


def save_base(folder, family="llama", **changes):
    tiny.model(family, **changes).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def arguments(base, out, **keys):
    defaults = {"device": "cpu", "disable_tqdm": True, "save_strategy": "no", "max_steps": 1}
    keys = defaults | {"model_name_or_path": base, "output_dir": out, "do_train": True} | keys
    if keys.get("weight_quantize_algo") in ("nf4", "fp4") or "8bit" in keys.get("optim", ""):
        pytest.importorskip("bitsandbytes")
    words = [f"--{k}={json.dumps(v) if isinstance(v, list) else v}" for k, v in keys.items()]
    with parsing([ModelArgument, DataArgument, TrainingArguments], words) as (groups, _, _):
        return groups


def trainer_for(base, out, rows=None, **keys):
    model_args, data_args, args = arguments(base, out, **keys)
    return SFTTrainer(
        load_model(model_args, args),
        args,
        train_dataset=Examples.from_rows(rows or tiny.token_rows(), data_args),
        processing_class=load_tokenizer(model_args),
    )


def trained(base, out, **keys):
    trainer = trainer_for(base, out, **{"max_steps": 3, "learning_rate": 0.01} | keys)
    trainer.train()
    trainer.save_model()
    trainer.save_results()
    return trainer


@torch.no_grad()
def logits(model, tokens=TOKENS):
    return model.eval()(input_ids=tokens, attention_mask=torch.ones_like(tokens)).logits


def rounded(weight, bits):
    step = weight.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
    return (weight / step).round() * step


def load_stock(folder, **options):
    """By transformers, PEFT and bitsandbytes alone, as the docs tell it."""
    if not (folder / "adapter_config.json").exists():
        return AutoModelForCausalLM.from_pretrained(folder, **options)
    base = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
    file = folder / "base_changes.json"
    changes = json.loads(file.read_text()) if file.exists() else {"config": {}, "packing": None}
    packing = changes["packing"] or {"weight_quantize_algo": ""}
    if (algo := packing["weight_quantize_algo"]) in ("nf4", "fp4"):
        assert packing["weight_blocksize"] == 64, "transformers has no other"
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=algo,
            bnb_4bit_use_double_quant=packing["weight_double_quant"],
        )
    model = AutoModelForCausalLM.from_pretrained(base, **changes["config"], **options)
    for layer in model.modules():  # there, bitsandbytes would compute in bf16
        vars(layer).update(support_avx512bf16_for_cpu=False)
    for layer in model.model.layers.modules() if algo.startswith("weight_only") else ():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = rounded(layer.weight.data, int(algo[-1]))
    if (rows := len(AutoTokenizer.from_pretrained(folder))) > len(
        model.get_input_embeddings().weight
    ):
        model.resize_token_embeddings(rows)
    return PeftModel.from_pretrained(model, folder)
