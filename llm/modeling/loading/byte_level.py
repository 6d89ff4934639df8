"""Makes a byte-level tokenizer decode added tokens such as `café` as they are written.

Its vocabulary spells each byte as one of 256 letters, `é` among them, and its decoder reads added
tokens the same way. So each such token gets a step in the decoder that first spells it in bytes.
"""

import tempfile
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode


def is_garbled(tokenizer: Any, token: str) -> bool:
    """Whether the tokenizer, as it is, would decode this added token as other text."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if token.isascii() or backend is None or backend.decoder is None:
        return False
    is_byte_level = b'"ByteLevel"' in backend.decoder.__getstate__()
    return is_byte_level and backend.decoder.decode([token]) != token


def fix_decoder(tokenizer: Any) -> None:
    added = (token.content for token in tokenizer.added_tokens_decoder.values())
    garbled = [
        token
        for token in added
        # A token that is also in the base vocabulary really stands for those bytes.
        if is_garbled(tokenizer, token)
        and tokenizer.backend_tokenizer.model.token_to_id(token) is None
    ]
    if not garbled:
        return
    letters, backend = bytes_to_unicode(), tokenizer.backend_tokenizer
    steps = [
        decoders.Replace(
            Regex(r"\A" + "".join(rf"\x{{{ord(letter):x}}}" for letter in token) + r"\z"),
            "".join(letters[byte] for byte in token.encode()),
        )
        # Longest first, so that no step meets a spelling that an earlier one wrote.
        for token in sorted(garbled, key=len, reverse=True)
    ]
    backend.decoder = decoders.Sequence([*steps, backend.decoder])
    # A family's class builds its own decoder as it loads. The general one reads the saved decoder.
    if type(tokenizer).__module__.startswith("transformers."):
        tokenizer.__class__ = PreTrainedTokenizerFast


def keeps_saved_decoder(config: Any) -> bool:
    """False for models such as Qwen2, where transformers always uses the family's tokenizer."""
    backend = Tokenizer(models.BPE({"a": 0}, []))
    backend.decoder = decoders.Fuse()
    with tempfile.TemporaryDirectory() as folder:
        PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
        loaded = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    return isinstance(loaded.backend_tokenizer.decoder, decoders.Fuse)
