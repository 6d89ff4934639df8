"""Loads a result as its user would, without Sculler: `reload.py FOLDER LOGITS`.

LOGITS holds a model's inputs and its logits for them. It prints the largest difference from those.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig


def load(folder: Path) -> Any:
    options: dict[str, Any] = {"dtype": torch.float32}
    if not (folder / "adapter_config.json").exists():
        return AutoModelForCausalLM.from_pretrained(folder, **options)
    file = folder / "base_changes.json"
    changes = json.loads(file.read_text()) if file.exists() else {"config": {}, "packing": None}
    algo = changes["packing"]["weight_quantize_algo"] if changes["packing"] else ""
    if algo in ("nf4", "fp4"):
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=algo,
            bnb_4bit_use_double_quant=changes["packing"]["weight_double_quant"],
        )
    base = PeftConfig.from_pretrained(folder).base_model_name_or_path
    model = AutoModelForCausalLM.from_pretrained(base, **changes["config"], **options)
    for layer in model.get_decoder().modules() if algo.startswith("weight_only") else ():
        if isinstance(layer, torch.nn.Linear):
            step = layer.weight.abs().amax(1, keepdim=True) / (2 ** (int(algo[-1]) - 1) - 1)
            layer.weight.data = (layer.weight / step).round() * step
    if (rows := len(AutoTokenizer.from_pretrained(folder))) > model.config.vocab_size:
        model.resize_token_embeddings(rows)
    return PeftModel.from_pretrained(model, folder)


if __name__ == "__main__":
    inputs, expected = torch.load(sys.argv[2], weights_only=True)
    with torch.no_grad():
        print((load(Path(sys.argv[1])).eval()(**inputs).logits - expected).abs().max().item())
