"""Quantizes a model with AutoRound, and saves its rounded weights as floats.

`quant_quality.py` runs it. It uses AutoRound's defaults without `torch.compile`, but for the group
size and the batch, which is one window of 512 tokens where the default is eight of 2,048.
"""

import sys
from pathlib import Path

import torch
from auto_round import AutoRound
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOWS, LENGTH, GROUP = 32, 512, 64


def main() -> None:
    name, text, out = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = tokenizer.encode(Path(text).read_text("utf-8"), add_special_tokens=False)
    windows = torch.tensor(tokens[: WINDOWS * LENGTH]).view(WINDOWS, 1, LENGTH)
    model, _ = AutoRound(
        AutoModelForCausalLM.from_pretrained(name),
        tokenizer,
        scheme="W4A16",
        group_size=GROUP,
        dataset=list(windows),
        nsamples=WINDOWS,
        seqlen=LENGTH,
        batch_size=1,
        device_map="cpu",
        enable_torch_compile=False,
        low_cpu_mem_usage=False,
    ).quantize()
    floats = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    floats.load_state_dict({key: model.state_dict()[key] for key in floats.state_dict()})
    floats.save_pretrained(out)
    tokenizer.save_pretrained(out)


if __name__ == "__main__":
    main()
