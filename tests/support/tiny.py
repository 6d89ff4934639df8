"""Tiny random models, a tokenizer and data, all built without a network."""

import functools
import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from llm.arguments.paths import PACKAGE_DIR

VOCABULARY = 512
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
_DENSE = _SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "initializer_range": 0.1}
# Windows are shorter than the examples, and caps low enough to bite.
_MIXED = {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]}
_MOE = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
_GEMMA3 = _DENSE | _MIXED | {"head_dim": 8, "query_pre_attn_scalar": 5}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
CONFIGS = {
    "bloom": _SIZES,
    "cohere": _DENSE | {"logit_scale": 0.5},
    "gemma": _DENSE | {"head_dim": 8},
    "gemma2": _GEMMA3 | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 1.5},
    "gemma3": {
        "text_config": _GEMMA3,
        "vision_config": _VISION | {"num_attention_heads": 2, "image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
    },
    "gemma3_text": _GEMMA3,
    "gpt2": _SIZES | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gpt_neox": _SIZES | {"intermediate_size": 48},
    "granite": _DENSE | {"logits_scaling": 2.0, "attention_multiplier": 0.7},
    "llama": _DENSE | {"tie_word_embeddings": True},
    "mistral": _DENSE | {"sliding_window": 11},
    "mixtral": _DENSE | _MOE | {"num_local_experts": 4, "sliding_window": 11},
    "olmo2": _DENSE,
    "opt": _SIZES | {"ffn_dim": 48, "word_embed_proj_dim": 16, "dropout": 0.0, "init_std": 0.1},
    "phi3": _DENSE | {"sliding_window": 11},
    "qwen2": _DENSE | _MIXED | {"use_sliding_window": True},
    "qwen3": _DENSE | _MIXED | {"use_sliding_window": True, "head_dim": 16},
    "qwen3_moe": _DENSE | _MOE | {"num_experts": 4, "moe_intermediate_size": 16, "head_dim": 8},
    "smollm3": _DENSE | _MIXED | {"use_sliding_window": True, "no_rope_layers": [1, 0]},
    "lfm2": _DENSE | {"layer_types": ["conv", "full_attention"]},
}

_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_DELTANET = (
    _DENSE | _HYBRID | {"head_dim": 16, "linear_key_head_dim": 8, "linear_value_head_dim": 4}
)
_DELTANET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_SHARED_EXPERT = {
    "num_experts": 4,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_ROUTED |= {"n_group": 1, "topk_group": 1}
_MLA = _DENSE | _ROUTED | {"num_key_value_heads": 4, "kv_lora_rank": 16, "v_head_dim": 8}
_MLA |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "first_k_dense_replace": 1}
_GEMMA4 = _DENSE | {"head_dim": 8, "global_head_dim": 16, "final_logit_softcapping": 30.0}
_GEMMA4 |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 11}
_GEMMA4 |= {"layer_types": _MIXED["layer_types"] * 2, "hidden_size_per_layer_input": 8}
_GEMMA4 |= {"vocab_size_per_layer_input": VOCABULARY}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
# Only the tests of the fast path itself go through these, which keeps the other sweeps short.
MORE_CONFIGS = {
    "deepseek_v3": _MLA | {"q_lora_rank": None},
    "ernie4_5": _DENSE | {"head_dim": 8},
    "falcon_h1": _DENSE
    | _MAMBA
    | {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5, "mlp_multipliers": [0.5, 2.0]},
    "gemma4": {"text_config": _GEMMA4},
    "gemma4_text": _GEMMA4,
    "glm4_moe": _DENSE | _ROUTED | {"head_dim": 16, "use_qk_norm": True},
    "glm4_moe_lite": _MLA | {"q_lora_rank": 16, "v_head_dim": 24},
    "gpt_oss": _DENSE | _MIXED | _MOE | {"num_local_experts": 4, "head_dim": 8},
    "granitemoehybrid": _DENSE
    | _HYBRID
    | _MAMBA
    | _MOE
    | {"num_local_experts": 4, "shared_intermediate_size": 16, "logits_scaling": 2.0},
    "lfm2_moe": CONFIGS["lfm2"]
    | {
        "num_dense_layers": 1,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
    },
    "ministral3": _DENSE | {"head_dim": 8},
    "nemotron_h": {key: value for key, value in _DENSE.items() if key != "num_hidden_layers"}
    | _ROUTED
    | {"hybrid_override_pattern": "M*-E", "head_dim": 8, "moe_shared_expert_intermediate_size": 16}
    | {
        "mamba_num_heads": 4,
        "mamba_head_dim": 8,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 16,
    },
    "olmo3": _DENSE | _MIXED,
    "qwen3_5": {"text_config": _DELTANET, "vision_config": _QWEN_VISION},
    "qwen3_5_moe": {
        "text_config": _DELTANET | _MOE | _SHARED_EXPERT,
        "vision_config": _QWEN_VISION,
    },
    "qwen3_5_moe_text": _DELTANET | _MOE | _SHARED_EXPERT,
    "qwen3_5_text": _DELTANET,
    "qwen3_next": _DELTANET | _MOE | _SHARED_EXPERT,
    # These have no row. The first passes the start-up check, the second fails it, and the third is
    # never tried.
    "starcoder2": _DENSE | {"sliding_window": 11},
    "stablelm": _DENSE,
    "mpt": _SIZES,
}


def model(family="llama", **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **(CONFIGS | MORE_CONFIGS)[family] | changes)
    attention = "eager" if family in ("gemma2", "bloom", "gpt_oss", "mpt") else "sdpa"
    is_wrapper = family in ("qwen3_5", "qwen3_5_moe")  # as causal LMs, they lose their vision side
    auto = AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM
    built = auto.from_config(config, attn_implementation=attention)
    with torch.no_grad():  # norms and biases start too regular to show a mistake
        for weight in built.parameters():
            if weight.ndim == 1:
                weight += 0.1 * torch.randn_like(weight)
        for name, weight in built.named_parameters():
            if name.endswith("A_log"):  # or a recurrent state would fade within a token or two
                weight.uniform_(-4, -2)
        # A padding row starts at zero, which in a tied head would make EOS an untrained token.
        if not (eos := built.get_output_embeddings().weight[0]).any():
            eos += 1e-3 * torch.randn_like(eos)
    return built


@functools.cache
def _trained():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 12,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = (PACKAGE_DIR / "samples/chat/train.json").read_text()
    backend.train_from_iterator([text, *["user assistant x\n\n"] * 200], trainer)
    return backend.to_str()


def tokenizer(template=CHATML):
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained()),
        eos_token="<|endoftext|>",
        pad_token="<|endoftext|>",
        chat_template=template,
    )


def token_rows(count=8, common=40, seed=0):
    """Rows with one prefix for all, a longer one for half, a repeated row, and uneven replies."""
    rng = random.Random(seed)

    def draw(length):
        return [rng.randrange(3, VOCABULARY) for _ in range(length)]

    for_all, for_half = draw(common), draw(35)
    rows = []
    for index in range(count - 1):
        prompt = for_all + for_half * (index % 2) + draw(rng.randint(1, 12))
        reply = draw((1, 60, 7, 23)[index % 4])
        rows.append({"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply})
    return [*rows, rows[1]]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    return path
