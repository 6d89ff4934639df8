"""The models that a server offers by name: a model or an adapter, its base, and any others."""

import logging
from collections import Counter
from contextlib import suppress
from datetime import date
from typing import Any

from llm.arguments import InferenceArgument
from llm.arguments.base import warn_unused
from llm.arguments.commands.serve import ServeArgument, name_and_path, served_name
from llm.data.chat.prompts import PromptBuilder
from llm.data.chat.templates import stop_tokens
from llm.errors import InputError
from llm.inference.engine import Engine
from llm.inference.loading import InferenceLoader
from llm.inference.requests import BASE_MODEL
from llm.modeling.loading.pretrained import model_name
from llm.serving.replies.reply_format import reply_format
from llm.serving.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_SOURCES = ("model_name_or_path", "lora_path", "prefix_path")
# These describe only the first model.
_OWN_KEYS = ("model_revision", "tokenizer_name_or_path")


class ServedModel:
    """Each has its own tokenizer, which holds the template and settings that it was tuned with."""

    def __init__(
        self,
        name: str,
        engine: Engine,
        tokenizer: Any,
        adapter: str | None = None,
        parent: str | None = None,
    ) -> None:
        """`adapter` is its name in the engine, and `parent` the name of its base, if served."""
        self.name, self.engine, self.tokenizer = name, engine, tokenizer
        self.adapter, self.parent = adapter, parent
        self.end_tokens = stop_tokens(tokenizer)
        self.reply_format = reply_format(tokenizer)
        self.vocabulary = Vocabulary(tokenizer)
        self._builder_of_day = date.today(), PromptBuilder(tokenizer)
        self.has_thinking_switch = self.prompt_builder.encoder.has_thinking_switch

    @property
    def prompt_builder(self) -> PromptBuilder:
        """A builder fixes the date that a template writes, and a server may run for days."""
        if self._builder_of_day[0] != date.today():
            self._builder_of_day = date.today(), PromptBuilder(self.tokenizer)
        return self._builder_of_day[1]


def load_models(model_args: InferenceArgument, args: ServeArgument) -> list[ServedModel]:
    """The first is the one that `model_args` names. All tokenizers are read before any weights."""
    main = InferenceLoader(model_args)
    base_path, adapter_field = model_name(main.sources), main.sources.adapter_field
    path = getattr(main.sources, adapter_field) if adapter_field else base_path
    name, base_name = args.served_model_name or served_name(path), served_name(base_path)
    adapters = list(map(name_and_path, args.adapters or ()))
    others = [name_and_path(args.compare_with)] if args.compare_with else []
    _check_names([name, *(each for each, _ in adapters + others)])
    warn_unused(main.unused())

    def loader_of(*unset: str, **sources: str) -> InferenceLoader:
        changed = model_args.without(*_SOURCES, *unset)
        vars(changed).update(sources)
        return InferenceLoader(changed)

    tokenizers = [
        loader_of(model_name_or_path=base_path, lora_path=p).tokenizer for _, p in adapters
    ]
    other_loaders = {each: loader_of(*_OWN_KEYS, model_name_or_path=p) for each, p in others}
    # A name that the user chose might be one that PEFT refuses, or "default".
    paths = {f"adapter_{number}": p for number, (_, p) in enumerate(adapters)}
    engine = _engine(main, paths)

    if not adapter_field:
        models = [ServedModel(name, engine, main.tokenizer, BASE_MODEL if adapters else None)]
        parent: str | None = name
    else:
        taken = {name, *dict(adapters), *other_loaders}
        base_name = f"{base_name}-base" if base_name in taken else base_name
        parent = base_name if engine.can_run_base else None
        models = [ServedModel(name, engine, main.tokenizer, parent=parent)]
    for (each, _), key, tokenizer in zip(adapters, paths, tokenizers, strict=True):
        models.append(ServedModel(each, engine, tokenizer, key, parent))
    if adapter_field and parent:
        tokenizer = main.tokenizer  # for a base with no template of its own
        with suppress(InputError):  # default_system is an error for such a base
            own = loader_of(model_name_or_path=base_path).tokenizer
            tokenizer = own if own.chat_template else tokenizer
        models.append(ServedModel(parent, engine, tokenizer, BASE_MODEL))
    elif adapter_field and not others:
        logger.info(f"This adapter cannot be turned off. To serve {base_name}, set compare_with.")
    for each, loader in other_loaders.items():
        models.append(ServedModel(each, _engine(loader, {}), loader.tokenizer))
    return models


def _engine(loader: InferenceLoader, adapters: dict[str, str]) -> Engine:
    args = loader.args
    engine = Engine.of(loader.load(adapters), args.batch_size, args.fast_path, loader.tokenizer)
    for fallback in engine.runner.fallbacks:
        logger.warning(fallback)
    return engine


def _check_names(names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(
                f"{count} models would be served as {name!r}. Give them different names, as "
                "NAME=PATH or with served_model_name."
            )
