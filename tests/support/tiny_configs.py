"""A tiny config for any model type in transformers, made by shrinking its default config."""

import inspect

import torch
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

VOCABULARY = 512

# The size of each config key, under all the names that families have for it.
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size shape_vocab_size",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions",
    64: """hidden_size d_model n_embd embed_dim emb_dim embedding_size embedding_dim lru_width
        word_embed_proj_dim attention_hidden_size input_embedding_size output_embedding_size
        out_hidden_size mamba_d_ssm hidden_size_global adapter_in_dim adapter_out_dim
        adapter_input_size ext_pw_out_channel depthwise_separable_out_channel""",
    32: """intermediate_size ffn_dim n_inner d_ff dff dim_ff d_inner ffn_hidden_size
        decoder_ffn_dim encoder_ffn_dim moe_intermediate_size intermediate_size_mlp
        shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size dense_intermediate_size feed_forward_size
        kv_lora_rank q_lora_rank o_lora_rank hidden_size_per_layer_input
        prefix_dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size
        shared_experts_intermediate_size mlp_dim output_channels shape_embed_dim
        pronunciation_embed_dim nemo_conv_channels downsample_hidden_size""",
    16: """head_dim d_head dim_head kv_channels global_head_dim swa_head_dim v_head_dim
        linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim
        index_head_dim chunk_size mamba_chunk_size sliding_window attention_chunk_size
        attention_window_size""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim state_size ssm_state_size mamba_d_state
        laurel_rank""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads swa_num_attention_heads linear_num_value_heads linear_num_heads
        mamba_n_heads mamba_num_heads num_experts num_local_experts n_routed_experts
        moe_num_experts index_n_heads""",
    2: """num_key_value_heads num_kv_heads kv_n_heads swa_num_key_value_heads linear_num_key_heads
        num_experts_per_tok num_experts_per_token moe_topk moe_k moe_top_k top_k_experts
        zero_expert_num o_groups""",
    1: """n_group num_expert_group topk_group n_groups mamba_n_groups first_k_dense_replace
        num_dense_layers n_shared_experts num_shared_experts depth""",
}
_DEPTHS = (
    *("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_blocks"),
    *("decoder_layers", "encoder_layers"),
)
_SIZE_OF = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_SIZE_OF |= dict.fromkeys(_DEPTHS, 2)
# Some default configs leave these empty, and cannot be built so.
_REQUIRED = (
    *("head_dim", "num_key_value_heads"),
    *("num_experts_per_tok", "n_routed_experts", "n_shared_experts"),
)

# What a family needs beyond those, because its sizes depend on each other.
_ALTERNATING = ["sliding_attention", "full_attention"]
_HYBRID = ["linear_attention", "full_attention"]
_SHARED_KEYS = {"num_hidden_layers": 4, "layer_types": _ALTERNATING * 2, "num_kv_shared_layers": 2}
_GEMMA4_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_GEMMA4_VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
_GEMMA4_VISION |= {"position_embedding_size": 16, "patch_size": 4, "use_clipped_linears": True}
_OWN = {
    "bamba": {"mamba_expand": 1, "attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1}
    | {"num_hidden_layers": 3, "layer_types": None},
    "dots3_note_text": {"per_layer_config": {}},
    "emu3": {"vocabulary_map": {}},
    "emu3_vqgan": {"base_channels": 32, "num_res_blocks": 1, "codebook_size": 64},
    "gemma4": {"vision_config": _GEMMA4_VISION},
    "gemma3n_text": _SHARED_KEYS
    | {"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0], "intermediate_size": 32},
    "gemma4_text": _SHARED_KEYS | {"global_head_dim": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 16},
    "granitemoehybrid": {"mamba_expand": 1, "layer_types": _HYBRID},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 1, "index_layers": None, "kv_source_layers": None},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8, "num_key_value_heads": 4},
    "mamba2": {"expand": 1},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 256, "indexer_compress_ratio": 2},
    "qwen2_5_vl_text": {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 3, 3]}},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
    | {"attention_hidden_size": 128, "attention_head_dim": 32},
    "youtu": {"pad_token_id": None},  # or transformers zeroes that row as it loads
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(model_type, **changes):
    return AutoConfig.for_model(
        model_type, **_tiny_keys(AutoConfig.for_model(model_type)) | changes
    )


def _tiny_keys(default):
    accepted = inspect.signature(type(default).__init__).parameters
    values = {key: value for key, value in vars(default).items() if key in accepted}
    for alias, key in default.attribute_map.items():  # such a field is stored under its other name
        if alias in accepted and key in vars(default):
            values[alias] = vars(default)[key]
    depth = getattr(default, "num_hidden_layers", None)
    keys = {}
    for key, value in values.items():
        if key in default.sub_configs and value is not None:
            keys[key] = _tiny_keys(value) | {"model_type": value.model_type}
        elif key in _SIZE_OF and ((type(value) is int and value > 0) or key in _REQUIRED):
            keys[key] = _SIZE_OF[key]
        elif key.endswith(("_token_id", "_token_index")) and key[:3] in ("pad", "bos", "eos"):
            keys[key] = 0
        elif ("drop" in key or "jitter" in key) and isinstance(value, float):
            keys[key] = 0.0
        elif key == "is_decoder":
            keys[key] = True
    per_layer = {k: v for k, v in values.items() if isinstance(v, list | tuple) and len(v) == depth}
    if per_layer:  # one layer of each kind, in the family's order
        kinds = list(zip(*(map(str, each) for each in per_layer.values()), strict=True))
        kept = sorted({kinds.index(kind) for kind in kinds})[:4]
        kept = kept if len(kept) > 1 else [0, 1]
        keys |= {key: [each[number] for number in kept] for key, each in per_layer.items()}
        keys |= {key: len(kept) for key in _DEPTHS if key in keys}
    if values.get("num_key_value_heads") == values.get("num_attention_heads", 0) != 0:
        keys["num_key_value_heads"] = keys["num_attention_heads"]
    return keys | _OWN.get(default.model_type, {})


def tiny_model(model_type, **changes):
    """A random model, of the class that real checkpoints of this type name."""
    config = tiny_config(model_type, **changes)
    is_wrapper = (
        "text_config" in config.sub_configs and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )
    torch.manual_seed(0)
    model = (AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM).from_config(
        config
    )
    with torch.no_grad():  # as they start, the weights are too small and regular to show a mistake
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)
    return model.eval()
