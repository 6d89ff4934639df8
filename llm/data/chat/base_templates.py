"""Sets a tokenizer up for chats, with a family's template where a base model has none."""

import copy
import json
import logging
from typing import Any, NamedTuple

from llm.arguments import DataArgument
from llm.arguments.paths import SHIPPED_PREFIX, resolve_path
from llm.data.chat.template_defaults import with_defaults, without_defaults
from llm.data.chat.template_files import set_chat_template
from llm.data.chat.tokenizer_records import saved_record
from llm.errors import InputError

logger = logging.getLogger(__name__)

_PROMPT_SETTINGS = ("default_system", "enable_thinking", "already_templated")
PROMPT_SETTINGS_KEY, _VERSION = "sculler_prompting", 1


class _Family(NamedTuple):
    file: str
    # Text that only templates of this family contain.
    marker: str
    # The special tokens that it writes, besides BOS and EOS.
    tokens: tuple[str, ...] = ()
    system: str | None = None


_CHATML = _Family("chatml", "<|im_start|>", ("<|im_start|>", "<|im_end|>"))
_LLAMA3_TOKENS = ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>")
_GEMMA = _Family("gemma", "<start_of_turn>", ("<start_of_turn>", "<end_of_turn>"))
TEMPLATE_FAMILIES = {
    "default": _Family("default", "Human: "),
    "alpaca": _Family("alpaca", "### Instruction"),
    **dict.fromkeys(("chatml", "qwen3_nothink", "smollm", "yi"), _CHATML),
    "qwen": _CHATML._replace(
        system="You are Qwen, created by Alibaba Cloud. You are a helpful assistant."
    ),
    "smollm2": _CHATML._replace(
        system="You are a helpful AI assistant named SmolLM, trained by Hugging Face"
    ),
    "llama2": _Family("llama2", "[INST]"),
    "llama3": _Family("llama3", "<|start_header_id|>", _LLAMA3_TOKENS),
    "mistral": _Family("mistral", "[INST]"),
    **dict.fromkeys(("gemma", "gemma2", "gemma3"), _GEMMA),
}


def choose_template(args: DataArgument, tokenizer: Any) -> None:
    """Puts the template and the prompt's settings on the tokenizer, which saves them."""
    if args.default_system == "" and "default_system" not in saved_prompt_settings(tokenizer):
        logger.warning("An empty default_system cannot remove the chat template's own.")
    tokenizer.chat_template = without_defaults(tokenizer.chat_template)
    if args.chat_template is not None:
        set_chat_template(tokenizer, args.chat_template)
    elif args.base_template:
        set_family_template(tokenizer, args.base_template)
    if args.default_system and not tokenizer.chat_template:
        raise InputError(
            "default_system needs a chat template. Set chat_template or base_template."
        )
    tokenizer.init_kwargs.pop(PROMPT_SETTINGS_KEY, None)
    settings = {name: getattr(args, name) for name in _PROMPT_SETTINGS}
    if given := {name: value for name, value in settings.items() if value not in (None, "")}:
        tokenizer.init_kwargs[PROMPT_SETTINGS_KEY] = {"version": _VERSION, **given}
    tokenizer.chat_template = with_defaults(tokenizer.chat_template, given)


def with_saved_prompt_settings(args: DataArgument, tokenizer: Any) -> DataArgument:
    """Fills in the prompt settings that the model was tuned with, where the user gave none."""
    args, is_plain = copy.copy(args), (args.chat_template or "").lower() == "none"
    has_template = tokenizer.chat_template or args.chat_template or args.base_template
    saved = {} if is_plain else saved_prompt_settings(tokenizer)
    for name, value in saved.items():
        # Only a model without a template needs its prompts templated by hand.
        if name == "already_templated" and has_template:
            continue
        if getattr(args, name) is None:
            logger.info(f"As in the model's tuning, {name} = {json.dumps(value):.200}.")
            setattr(args, name, value)
    return args


def saved_prompt_settings(tokenizer: Any) -> dict[str, Any]:
    """The arguments that shape a prompt besides the template. They are saved in its config."""
    saved = saved_record(tokenizer, PROMPT_SETTINGS_KEY, _VERSION)
    return {name: saved[name] for name in _PROMPT_SETTINGS if name in saved}


def set_family_template(tokenizer: Any, name: str) -> None:
    """Gives the family's template to a tokenizer that has none, so it is saved with the result."""
    family = TEMPLATE_FAMILIES.get(name)
    if tokenizer.chat_template:
        if family and family.marker not in str(tokenizer.chat_template):
            logger.warning(
                f"The tokenizer's own chat template is used, and it is not of the family {name}. "
                f"To replace it, set chat_template to {_path(family)}."
            )
        return
    if family is None:
        raise InputError(
            f"The tokenizer has no chat template, and {name!r:.40} is not a known family. "
            f"Use {', '.join(TEMPLATE_FAMILIES)}; or set chat_template to an instruct model's name."
        )
    text = resolve_path(_path(family)).read_text("utf-8")
    _check_tokens(tokenizer, name, family, text)
    if family.system:
        text = f"{{%- set default_system = {json.dumps(family.system)} %}}\n{text}"
    tokenizer.chat_template = text
    logger.info(f"The tokenizer has no chat template, so it gets that of the family {name}.")


def _path(family: _Family) -> str:
    return f"{SHIPPED_PREFIX}templates/{family.file}.jinja"


def _check_tokens(tokenizer: Any, name: str, family: _Family, text: str) -> None:
    if missing := [token for token in family.tokens if token not in tokenizer.get_added_vocab()]:
        raise InputError(
            f"The {name} template writes special tokens that the tokenizer lacks. Add them with "
            f"--new_special_tokens '{','.join(missing)}', or use the family `default`."
        )
    for token in ("bos_token", "eos_token"):
        if token in text and getattr(tokenizer, token) is None:
            raise InputError(
                f"The {name} template writes a {token}, and the tokenizer has none. Use the "
                "model's own family, or set chat_template."
            )
