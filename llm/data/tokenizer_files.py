"""Tokenizers from the files that Megatron's users have: GPT-2's pair, or `qwen.tiktoken`."""

import base64
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen2Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from llm.errors import InputError, first_line
from llm.hub.huggingface import HuggingFaceRepo
from llm.hub.snapshots import find_file, snapshot_at

END = "<|endoftext|>"
_QWEN_SPECIAL = (END, "<|im_start|>", "<|im_end|>", *(f"<|extra_{n}|>" for n in range(205)))


def from_bpe_files(vocabulary: Path, merges: Path, special: Path | None) -> Any:
    """`special` has a token on each line. Those that the vocabulary lacks come after it."""
    try:
        backend = Tokenizer(models.BPE.from_file(str(vocabulary), str(merges)))
        lines = special.read_text("utf-8-sig").splitlines() if special else []
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(
            f"Cannot read the tokenizer's files: {first_line(error)}. Check vocab_file, merge_file "
            "and special_tokens_file."
        ) from None
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([token for line in lines if (token := line.strip())])
    has_end = backend.token_to_id(END) is not None
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END if has_end else None)


def set_eod_token(tokenizer: Any, token: str | None) -> None:
    if token and token not in tokenizer.get_vocab():
        raise InputError(
            f"eod_token = {token!r:.40}: the tokenizer has no such token. Name its own."
        )
    if token:
        tokenizer.eos_token = token


def from_tiktoken(file: Path) -> Any:
    """The file has a token in base 64 and its rank on each line. Qwen's special ones follow."""
    try:
        rows = [line.split() for line in file.read_text("utf-8-sig").splitlines() if line.strip()]
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in rows}
        if not ranks or sorted(ranks.values()) != list(range(len(ranks))):
            raise ValueError("its ranks have gaps")
    except (OSError, ValueError) as error:
        raise InputError(
            f"{file} is not a tiktoken file: {first_line(error)}. Give qwen.tiktoken."
        ) from None
    letters = bytes_to_unicode()
    vocabulary = {"".join(letters[byte] for byte in token): rank for token, rank in ranks.items()}
    # tiktoken joins any two neighbours that make a token, the lowest rank first.
    cuts = ((token[:at], token[at:]) for token in vocabulary for at in range(1, len(token)))
    merges = [(a, b) for a, b in cuts if a in vocabulary and b in vocabulary]
    merges.sort(key=lambda pair: [vocabulary[each] for each in ("".join(pair), *pair)])
    vocabulary |= {token: len(ranks) + number for number, token in enumerate(_QWEN_SPECIAL)}
    tokenizer = Qwen2Tokenizer(vocab=vocabulary, merges=merges, unk_token=None)
    tokenizer.add_tokens(list(_QWEN_SPECIAL), special_tokens=True)
    return tokenizer


def open_tokenizer(folder: str, trust_remote_code: bool = False) -> Any:
    """A folder's tokenizer. A hub's snapshot gives the one that its name on the hub would."""
    from transformers import AutoConfig, AutoTokenizer

    options: dict[str, Any] = {"trust_remote_code": trust_remote_code}
    if not (snapshot := snapshot_at(folder)) or not isinstance(snapshot.repo, HuggingFaceRepo):
        return AutoTokenizer.from_pretrained(folder, **options)
    for name in ("tokenizer_config.json", "chat_template.jinja"):
        find_file(folder, name)  # transformers would take an incomplete cache for a whole one
    with suppress(OSError, ValueError):  # a tokenizer needs no config
        config = AutoConfig.from_pretrained(folder, **options)
        config.name_or_path = snapshot.repo.name  # transformers corrects some tokenizers by name
        options["config"] = config
    tokenizer = AutoTokenizer.from_pretrained(folder, **options)
    tokenizer.name_or_path = snapshot.repo.name
    return tokenizer
