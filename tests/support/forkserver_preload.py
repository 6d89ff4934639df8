"""What the process that others are forked from imports."""

import gc
import importlib

import torch
from peft import LoraConfig, get_peft_model

from llm.modeling.hub.hub_kernels import refusing_downloads
from tests.support import tiny

for module in (
    "training.workflow",
    "parallel.model_parallel",
    "pretraining.trainer",
    "evaluation.output",
):
    importlib.import_module(f"llm.{module}")
for module in ("pytest", "hypothesis", "llm.arguments.commands.reference", "llm.run_finetune"):
    importlib.import_module(module)
importlib.import_module("torch.distributed.run")
torch.set_num_threads(1)
with refusing_downloads():  # PEFT imports much on first use, bitsandbytes among it
    get_peft_model(tiny.model(), LoraConfig(target_modules=["q_proj"]))
gc.freeze()
