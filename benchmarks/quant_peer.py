"""Quantizes a model with a peer, in that peer's environment. `quant.py` runs it."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOWS, LENGTH, GROUP = 32, 512, 64


def llmcompressor(model: str, rows: list[dict[str, Any]], recipe: str, out: Path) -> float:
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform import SmoothQuantModifier

    if recipe == "w8a8":
        rounding = QuantizationModifier(targets="Linear", scheme="W8A8", ignore=["lm_head"])
        steps = [SmoothQuantModifier(smoothing_strength=0.5), rounding]
    else:
        weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}
        group = {"targets": ["Linear"], "weights": weights | {"symmetric": recipe == "sym"}}
        steps = [GPTQModifier(config_groups={"group_0": group}, ignore=["lm_head"])]
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    data, start = Dataset.from_list(rows), time.perf_counter()
    oneshot(
        model=loaded,
        dataset=data,
        recipe=steps,
        max_seq_length=LENGTH,
        num_calibration_samples=WINDOWS,
        shuffle_calibration_samples=False,
    )
    seconds = time.perf_counter() - start
    loaded.save_pretrained(out, save_compressed=True)
    return seconds


def gptqmodel(model: str, rows: list[dict[str, Any]], recipe: str, out: Path) -> float:
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # with fewer, it refuses to start
    from gptqmodel import GPTQModel, QuantizeConfig

    config = QuantizeConfig(bits=4, group_size=GROUP, sym=recipe == "sym", device="cpu")
    loaded, start = GPTQModel.load(model, config, dtype=torch.float32), time.perf_counter()
    loaded.quantize(rows, batch_size=1)
    seconds = time.perf_counter() - start
    loaded.save(str(out))
    return seconds


def main() -> None:
    tool, recipe, model, text, out = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokens = tokenizer.encode(Path(text).read_text("utf-8"), add_special_tokens=False)
    windows = (tokens[start : start + LENGTH] for start in range(0, WINDOWS * LENGTH, LENGTH))
    rows = [{"input_ids": window, "attention_mask": [1] * LENGTH} for window in windows]
    quantize = {"llmcompressor": llmcompressor, "gptqmodel": gptqmodel}[tool]
    seconds = quantize(model, rows, recipe, Path(out))
    tokenizer.save_pretrained(out)
    Path(out, "run.json").write_text(json.dumps({"results": {"runtime": seconds}}))


if __name__ == "__main__":
    main()
