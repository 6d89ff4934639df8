"""Well-known families that transformers has no code for, and what to use instead."""

import re

# By `model_type`: the family's name, a pattern for its names on a hub, and the alternative.
_UNAVAILABLE = {
    "baichuan": ("Baichuan", r"baichuan-inc/baichuan2?-\d", "a copy converted to Llama's layout"),
    "chatglm": ("ChatGLM", r"(thudm|zai-org)/chatglm", "a GLM-4 model whose name ends in -hf"),
    # Qwen-1 is converted automatically, unless its name on a hub does not say what it is.
    "qwen": ("Qwen-1", "(?!)", "`sculler convert` to make it a Qwen2 model"),
}


def why_unavailable(hub_name: str = "", model_type: str = "") -> str | None:
    """Why a model cannot be loaded without remote code, if it is of one of these families."""
    for kind, (family, pattern, instead) in _UNAVAILABLE.items():
        if kind == model_type or re.match(pattern, hub_name, re.IGNORECASE):
            return (
                f"transformers has no {family} model. Use {instead}. trust_remote_code would run "
                "the model's own code, which was written for transformers 4"
            )
    return None
