"""Loads folders in stock transformers, and saves each one's logits beside it.

It runs in a peer's environment, where Sculler is not installed:

    python transformers_loader.py RESULTS.json FOLDER...
"""

import json
import sys
from pathlib import Path

import torch
import transformers

TEXT = "<|im_start|>user\nMy card was charged twice in 2024.<|im_end|>"


@torch.no_grad()
def outcome(folder: Path) -> str:
    try:
        config = json.loads((folder / "config.json").read_text())
        options = {"dtype": torch.float32, "device_map": "cpu", "output_loading_info": True}
        quantization = config.get("quantization_config", {})
        if quantization.get("quant_method") == "mxfp4":  # or it would download kernels
            options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
        kind = getattr(transformers, config["architectures"][0])
        model, report = kind.from_pretrained(folder, **options)
        if missing := report["missing_keys"]:
            return f"{min(missing)} is left random"
        # It unpacks 4-bit floats to bf16 on the first call, whatever the model's dtype.
        if "fp4" in str(quantization):
            model.register_forward_pre_hook(lambda model, _: torch.nn.Module.float(model) and None)
        tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)
        torch.save(model(torch.tensor([tokens])).logits.float(), folder / "logits.pt")
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
    return "ok"


if __name__ == "__main__":
    results, *folders = sys.argv[1:]
    Path(results).write_text(json.dumps({folder: outcome(Path(folder)) for folder in folders}))
