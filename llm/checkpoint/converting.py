"""The `convert` command: opens a model in any layout, and writes it in another."""

import functools
import logging
from pathlib import Path

from tqdm import tqdm

from llm.arguments import ModelArgument
from llm.arguments.base import warn_unused
from llm.arguments.commands.convert import ConvertArgument
from llm.arguments.commands.preprocess import NO_TOKENIZER, TokenizerArgument
from llm.arguments.paths import absolute_or_hub_name
from llm.errors import InputError
from llm.modeling.hub.download import locate
from llm.modeling.loading.builder import megatron_tokenizer
from llm.modeling.loading.pretrained import explaining_load_errors
from llm.weight_formats.detection import layout_of, open_model
from llm.weight_formats.megatron.layout import MegatronSplit
from llm.weight_formats.megatron.writer import HF_TOKENIZER, MegatronWriter

logger = logging.getLogger(__name__)


class Converter:
    """Building one checks that the model can be written as asked."""

    def __init__(self, args: ConvertArgument, files: TokenizerArgument) -> None:
        self.args, source = args, absolute_or_hub_name(args.model_name_or_path or "")
        loader = ModelArgument(
            model_name_or_path=source,
            model_revision=args.model_revision,
            tokenizer_name_or_path=args.tokenizer_name_or_path,
            hub_token=args.hub_token,
        )
        folder = locate(source, loader)
        if Path(folder, "adapter_config.json").is_file():
            raise InputError(f"{source} is an adapter. Convert what `sculler merge` makes of it.")
        tokenizer = megatron_tokenizer(loader, files)
        with explaining_load_errors("model_name_or_path", source):
            self.layout = layout_of(folder)
            template = args.template_model and locate(args.template_model, loader, weights=False)
            self.model = open_model(folder, tokenizer, template)
            self.model.names()

        self.saver = args.saver_for(self.layout)
        if self.saver == self.layout == "huggingface":
            raise InputError(
                f"{source} is a plain Hugging Face model already. Set saver to megatron."
            )
        self.writer = self._writer(files) if self.saver == "megatron" else None
        unused = list(args.unused(self.layout))
        if files.eod_token and tokenizer is None:
            unused.append(("eod_token", "no tokenizer is given"))
        warn_unused(unused)
        self.fallbacks = list(self.model.remarks)
        if self.model.tokenizer is None:
            self.fallbacks.append(f"The result has no tokenizer. {NO_TOKENIZER}")
        if self.model.megatron_args.get("consumed_train_samples"):
            self.fallbacks.append("Only the weights are converted, not the optimizer or the step.")
        for fallback in self.fallbacks:
            logger.warning(fallback)

    def write(self, folder: Path) -> int:
        """Returns the number of files with weights."""
        progress = functools.partial(
            tqdm, desc="Converting", leave=False, disable=self.args.disable_tqdm
        )
        if self.writer:
            return self.writer.write(folder, progress)
        self.model.save_settings(folder)
        return self.model.save_weights(folder, round(self.args.max_shard_size * 1e9), progress)

    def _writer(self, files: TokenizerArgument) -> MegatronWriter:
        args, saved = self.args, self.model.megatron_args
        stages, chunks = args.pipeline_parallel_degree, args.virtual_pp_degree
        if size := args.num_layers_per_virtual_pipeline_stage:
            chunks, rest = divmod(layers := self.model.config.num_hidden_layers, stages * size)
            if rest:
                raise InputError(
                    f"Chunks of {size} layers on {stages} stages do not make {layers} layers. "
                    "Choose others."
                )
        unit = args.make_vocab_size_divisible_by or saved.get("make_vocab_size_divisible_by") or 128
        legacy = (
            saved.get("use_legacy_models", False)
            if args.legacy_names is None
            else args.legacy_names
        )
        if legacy and args.transformer_impl == "transformer_engine":
            raise InputError(
                "Legacy names are not Transformer Engine's. Set legacy_names to false."
            )
        split = MegatronSplit(args.tensor_parallel_degree, stages, chunks)
        build = args.transformer_impl or "transformer_engine"
        tokenizer = "GPT2BPETokenizer" if files.vocab_file else saved.get("tokenizer_type")
        return MegatronWriter(self.model, split, unit, legacy, build, tokenizer or HF_TOKENIZER)
