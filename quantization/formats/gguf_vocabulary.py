"""A tokenizer as GGUF holds it. llama.cpp has its own code for each way to split a text."""

import json
import re
from collections.abc import Sequence
from typing import Any

from quantization.errors import QuantizationError

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# A byte-level tokenizer's steps, and llama.cpp's name for them.
_SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS + r"\p{N}" + _REST,): "qwen2",
    (_WORDS + r"\p{N}{1,3}" + _REST,): "llama-bpe",
}
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)


class Vocabulary:
    def __init__(self, tokenizer: Any, size: int) -> None:
        self.tokenizer, self.size = tokenizer, size
        backend = getattr(tokenizer, "backend_tokenizer", None)
        spec = json.loads(backend.to_str()) if backend else {}
        self.model = spec.get("model", {})
        self.is_sentencepiece = bool(self.model.get("byte_fallback"))
        self.splitter = _SPLITTERS.get(tuple(_steps(spec.get("pre_tokenizer"))))
        if self.model.get("type") != "BPE" or not (self.is_sentencepiece or self.splitter):
            raise QuantizationError(
                "GGUF cannot hold this tokenizer: it splits text unlike those of Llama, Qwen, "
                "SmolLM and GPT-2"
            )

    def write(self, writer: Any, stops: Sequence[int]) -> None:
        tokenizer = self.tokenizer
        known = {number: token for token, number in tokenizer.get_vocab().items()}
        tokens = [known.get(number, f"[PAD{number}]") for number in range(self.size)]
        merges = [m.split(" ") if isinstance(m, str) else m for m in self.model["merges"]]
        writer.add_token_list(tokens)
        writer.add_token_types(self._types(known))
        if self.is_sentencepiece:
            # It merges the pair with the highest score, so a token scores by its first merge.
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
            writer.add_tokenizer_model("llama")
            writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
            writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("\u2581"))
        else:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self.splitter)
            writer.add_token_merges([" ".join(pair) for pair in merges])
        special = {name: getattr(tokenizer, f"{name}_token_id") for name in ("bos", "pad", "unk")}
        for name, number in (
            special | dict(zip(("eos", "eot", "eom"), stops, strict=False))
        ).items():
            if number is not None:
                getattr(writer, f"add_{name}_token_id")(number)
        writer.add_add_bos_token(tokenizer.encode("a")[0] == tokenizer.bos_token_id)
        if tokenizer.chat_template:
            writer.add_chat_template(tokenizer.get_chat_template())

    def _types(self, known: dict[int, str]) -> list[int]:
        types = [_NORMAL if number in known else _UNUSED for number in range(self.size)]
        for number, token in known.items():
            if self.is_sentencepiece and re.fullmatch(r"<0x[0-9A-F]{2}>", token):
                types[number] = _BYTE
        for number, token in self.tokenizer.added_tokens_decoder.items():
            if number < self.size:
                types[number] = _CONTROL if token.special else _USER_DEFINED
        if self.is_sentencepiece and self.tokenizer.unk_token_id is not None:
            types[self.tokenizer.unk_token_id] = _UNKNOWN
        return types


def _steps(step: dict[str, Any] | None) -> list[str]:
    """What splits the text: patterns, and the types of the steps that have one built in."""
    if not step:
        return []
    if step["type"] == "Sequence":
        return [name for each in step["pretokenizers"] for name in _steps(each)]
    if step["type"] == "Split":
        return [step["pattern"].get("Regex", "")]
    if step.get("add_prefix_space") or step.get("individual_digits") is False:
        return ["unknown"]
    return [step["type"]] if step.get("use_regex", True) else []
