"""Tiny random models, a tokenizer and data, all built without a network."""

import functools
import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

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
    # Not on the fast path: it mixes tokens by convolution.
    "lfm2": _DENSE | {"layer_types": ["conv", "full_attention"]},
}


def model(family="llama", **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **CONFIGS[family] | changes)
    attention = "eager" if family in ("gemma2", "bloom") else "sdpa"
    built = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    with torch.no_grad():  # norms and biases start too regular to show a mistake
        for weight in built.parameters():
            if weight.ndim == 1:
                weight += 0.1 * torch.randn_like(weight)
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
