"""Real models' chat templates, read from the installed TRL, on a tokenizer of bytes."""

import importlib.metadata
import re

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

_FOLDER = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")
TRL_TEMPLATES = sorted(file.stem for file in _FOLDER.glob("*.jinja"))
_SPECIAL = r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</s>"
_ADDED = r"</?(?:think|tool_call|arg_key|arg_value|assistant)>"


def template_tokenizer(name, eos="<eos>"):
    """The template's markers are tokens, as they are for the model that it belongs to."""
    template = (_FOLDER / f"{name}.jinja").read_text("utf-8")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({c: n for n, c in enumerate([eos, "<bos>", *alphabet])}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=eos, bos_token="<bos>", chat_template=template
    )
    tokenizer.add_tokens(sorted(set(re.findall(_SPECIAL, template))), special_tokens=True)
    tokenizer.add_tokens(sorted(set(re.findall(_ADDED, template))))
    return tokenizer
