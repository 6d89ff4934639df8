"""What the process that others are forked from imports."""

import gc

import torch.distributed.checkpoint
import torch.distributed.fsdp
import torch.distributed.pipelining
import transformers.models.llama.modeling_llama  # noqa: F401

import llm.training.stages  # noqa: F401

torch.set_num_threads(1)
gc.freeze()
