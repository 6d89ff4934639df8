"""A tokenizer as GGUF holds it. llama.cpp has its own code for each way to split a text."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from transformers import PreTrainedTokenizerFast

from quantization.errors import QuantizationError
from quantization.formats.gguf_templates import for_llama_cpp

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
# llama.cpp has no list of stop tokens, but it ends a reply at the token under each of these keys.
STOP_KEYS = tuple(
    f"tokenizer.ggml.{name}_token_id"
    for name in ("eos", "eot", "eom", "fim_sep", "fim_rep", "fim_pad")
)
# What Sculler keeps in a tokenizer's config, such as the system prompt that it was tuned with.
_RECORDS, _RECORD_PREFIX = "tokenizer.sculler.records", "sculler_"
# Ollama's list.
_ALL_STOPS, _TEMPLATE, _SPACE = "tokenizer.ggml.eos_token_ids", "tokenizer.chat_template", "\u2581"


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

    @property
    def adds_bos(self) -> bool:
        return self.tokenizer.encode("a")[0] == self.tokenizer.bos_token_id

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
            writer.add_add_space_prefix(self._adds_space())
        else:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self.splitter)
            writer.add_token_merges([" ".join(pair) for pair in merges])
        for name in ("bos", "pad", "unk"):
            if (number := getattr(tokenizer, f"{name}_token_id")) is not None:
                getattr(writer, f"add_{name}_token_id")(number)
        for key, number in zip(STOP_KEYS, stops, strict=False):
            writer.add_uint32(key, number)
        writer.add_array(_ALL_STOPS, list(stops))
        writer.add_add_bos_token(self.adds_bos)
        records = {k: v for k, v in tokenizer.init_kwargs.items() if k.startswith(_RECORD_PREFIX)}
        writer.add_string(_RECORDS, json.dumps(records))
        if templates := for_llama_cpp(tokenizer.chat_template):
            writer.add_chat_template([{"name": k, "template": v} for k, v in templates.items()])

    def _adds_space(self) -> bool:
        """llama.cpp adds a space both at the start and after each special token, or at neither.

        Many tokenizers add one only at the start. A chat starts with a special token, so has none.
        """
        start = self.tokenizer.eos_token if self.tokenizer.chat_template else ""
        return self.tokenizer.tokenize(f"{start or ''}a")[bool(start)].startswith(_SPACE)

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


def read(fields: Mapping[str, Any]) -> tuple[Any, list[int]]:
    """The tokenizer that a file's `tokenizer.*` fields describe, and its stop tokens."""
    tokens, types = fields["tokenizer.ggml.tokens"], fields["tokenizer.ggml.token_type"]
    count = max(number for number, kind in enumerate(types) if kind != _UNUSED) + 1
    vocabulary = {token: number for number, token in enumerate(tokens[:count])}
    numbers = {
        name: fields.get(f"tokenizer.ggml.{key}_token_id")
        for name, key in {"bos": "bos", "eos": "eos", "pad": "padding", "unk": "unknown"}.items()
    }
    special = {f"{name}_token": tokens[at] for name, at in numbers.items() if at is not None}
    if fields["tokenizer.ggml.model"] == "llama":
        backend = _sentencepiece(fields, vocabulary, special.get("unk_token"))
    else:
        backend = _byte_level(fields, vocabulary)
    backend.add_tokens(
        [
            AddedToken(token, special=kind != _USER_DEFINED, normalized=False)
            for token, kind in zip(tokens, types, strict=True)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    if fields.get("tokenizer.ggml.add_bos_token", fields["tokenizer.ggml.model"] == "llama"):
        bos = special["bos_token"]
        backend.post_processor = processors.TemplateProcessing(
            [bos, "$A"], [bos, "$A", "$B"], [(bos, numbers["bos"])]
        )
    named = {
        key.removeprefix(f"{_TEMPLATE}."): fields[key]
        for key in fields
        if key.startswith(f"{_TEMPLATE}.")
    }
    default = {"default": fields[_TEMPLATE]} if _TEMPLATE in fields else {}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=default | named if named else default.get("default"),
        **special,
    )
    records = json.loads(fields.get(_RECORDS, "{}"))
    tokenizer.init_kwargs |= {k: v for k, v in records.items() if k.startswith(_RECORD_PREFIX)}
    stops = [*fields.get(_ALL_STOPS, ()), *(fields[key] for key in STOP_KEYS if key in fields)]
    return tokenizer, list(dict.fromkeys(stops))


def _byte_level(fields: Mapping[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    name = fields.get("tokenizer.ggml.pre")
    steps = next((steps for steps, known in _SPLITTERS.items() if known == name), None)
    if fields["tokenizer.ggml.model"] != "gpt2" or not steps:
        raise QuantizationError("its tokenizer is unlike those of Llama, Qwen, SmolLM and GPT-2")
    merges = [tuple(merge.split(" ")) for merge in fields.get("tokenizer.ggml.merges", ())]
    backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=name == "llama-bpe"))
    splits: list[Any] = [
        pre_tokenizers.Digits(True)
        if step == "Digits"
        else pre_tokenizers.Split(Regex(step), "isolated")
        for step in steps
        if step != "ByteLevel"
    ]
    splits.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex="ByteLevel" in steps))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(splits), decoders.ByteLevel()
    if name == "qwen2":
        backend.normalizer = normalizers.NFC()
    return backend


def _sentencepiece(
    fields: Mapping[str, Any], vocabulary: dict[str, int], unknown: str | None
) -> Tokenizer:
    scores, types = fields["tokenizer.ggml.scores"], fields["tokenizer.ggml.token_type"]
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
        if types[vocabulary[token]] == _NORMAL
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    backend = Tokenizer(
        models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    adds_space = fields.get("tokenizer.ggml.add_space_prefix", True)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(
        _SPACE, "always" if adds_space else "never", split=False
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", int(adds_space), 0)])
    return backend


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
