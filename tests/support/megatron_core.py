"""megatron-core on a CPU, as the oracle for converted checkpoints."""

import argparse
import contextlib
import os
from types import SimpleNamespace

import torch
import torch.distributed as dist


def logits_of(folders, tokens):
    """Runs on each rank. The checkpoints share one split; the last stage returns their logits."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    torch.cuda.current_device = lambda: "cpu"
    from megatron.core import parallel_state, tensor_parallel

    tensor_parallel.get_cuda_rng_tracker = lambda: SimpleNamespace(fork=contextlib.nullcontext)
    dist.init_process_group("gloo")
    args = _load(min(folders[0].glob("release/*/*.pt")))["args"]
    parallel_state.initialize_model_parallel(
        args.tensor_model_parallel_size, args.pipeline_model_parallel_size
    )
    place = (
        parallel_state.get_tensor_model_parallel_rank(),
        parallel_state.get_pipeline_model_parallel_rank(),
    )
    found = [_logits(folder, tokens, *place) for folder in folders]
    dist.barrier()
    return found


def _load(file):
    with torch.serialization.safe_globals([argparse.Namespace]):
        return torch.load(file, weights_only=True)


@torch.no_grad()
def _logits(folder, tokens, rank, stage):
    (file,) = (
        path
        for name in (f"mp_rank_{rank:02}", f"mp_rank_{rank:02}_{stage:03}")
        for path in folder.glob(f"release/{name}/model_optim_rng.pt")
    )
    content = _load(file)
    args = content["args"]
    is_last = stage == args.pipeline_model_parallel_size - 1
    model = _model(args, stage == 0, is_last).eval()
    report = model.load_state_dict(_local_names(content["model"], args), strict=False)
    assert not [key for key in sum(report, []) if not key.endswith("_extra_state")]  # noqa: RUF017
    if stage:
        hidden = torch.empty(tokens.shape[1], 1, args.hidden_size)
        dist.recv(hidden, dist.get_rank() - args.tensor_model_parallel_size)
        model.set_input_tensor(hidden)
    hides = torch.ones(1, 1, tokens.shape[1], tokens.shape[1], dtype=torch.bool).triu(1)
    output = model(tokens, torch.arange(tokens.shape[1])[None], hides)
    if is_last:
        return output
    dist.send(output.contiguous(), dist.get_rank() + args.tensor_model_parallel_size)
    return None


def _local_names(tensors, args):
    """Transformer Engine needs a GPU. megatron-core's own table gives the local names."""
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    if args.transformer_impl == "local":
        return tensors
    for local, fused in get_gpt_layer_local_spec().submodules.sharded_state_dict_keys_map.items():
        assert not any(local in key for key in tensors)
        tensors = {key.replace(fused, local): tensor for key, tensor in tensors.items()}
    return tensors


def _model(args, is_first, is_last):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    same = "num_layers hidden_size num_attention_heads num_query_groups ffn_hidden_size kv_channels"
    same += " normalization add_bias_linear add_qkv_bias"
    same += " tensor_model_parallel_size pipeline_model_parallel_size"
    config = TransformerConfig(
        **{name: getattr(args, name) for name in same.split()},
        layernorm_epsilon=args.norm_epsilon,
        gated_linear_unit=args.swiglu,
        activation_func=torch.nn.functional.silu,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
    )
    # It ties the two ends of a pipeline on a GPU. Loading gives them the same values anyway.
    is_piped = args.pipeline_model_parallel_size > 1
    return GPTModel(
        config,
        get_gpt_layer_local_spec(normalization=args.normalization),
        args.padded_vocab_size,
        args.max_position_embeddings,
        pre_process=is_first,
        post_process=is_last,
        parallel_output=False,
        share_embeddings_and_output_weights=not (
            args.untie_embeddings_and_output_weights or is_piped
        ),
        position_embedding_type="rope",
        rotary_base=args.rotary_base,
    )
