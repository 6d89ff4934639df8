"""Opens a saved PEFT adapter, and puts it on a model only if all of it fits."""

import copy
import functools
import warnings
from collections.abc import Iterator
from typing import Any

from peft import (
    PeftConfig,
    PeftModel,
    get_peft_model_state_dict,
    load_peft_weights,
    set_peft_model_state_dict,
)
from peft.tuners.tuners_utils import check_target_module_exists
from torch import nn

from llm.arguments import ModelArgument
from llm.arguments.commands.merge import MergeArgument
from llm.arguments.methods import PEFT_METHODS
from llm.errors import InputError, first_line
from llm.hub.snapshots import find_file
from llm.modeling.hub.download import fetch
from llm.modeling.hub.hub_kernels import refusing_downloads
from llm.modeling.loading import base_changes, base_weights, named_base
from llm.modeling.loading.base_changes import BaseChanges
from llm.modeling.loading.base_weights import BaseWeights
from llm.modeling.multimodal import name_in, tower_tensors
from llm.modeling.reward_model import SCORE
from llm.modeling.structure import LINEAR, embedding_and_head_names
from llm.modeling.tuners.peft_methods import with_adapter
from llm.modeling.tuners.prefix_tuning import check_prefix, prefix_shape

# The PEFT types that each field takes, and what to call them.
_KINDS = {
    "lora_path": (("LORA", "IA3", *map(str.upper, PEFT_METHODS)), "LoRA"),
    "prefix_path": (("PREFIX_TUNING",), "prefix tuning"),
}
# Initializations that leave the base model's weights unchanged.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_PREFIX = "base_model.model."
# The settings that may hold a module's full name.
_NAMING_KEYS = (
    *("target_parameters", "exclude_modules", "modules_to_save", "trainable_token_indices"),
    *("rank_pattern", "alpha_pattern", "target_modules"),
)
_REWRITING = ("layer_replication", "alora_invocation_tokens")


class SavedAdapter:
    def __init__(
        self, field: str, args: ModelArgument | MergeArgument, also: tuple[str, ...] = ()
    ) -> None:
        """Opens the adapter that this field names. `also` are other PEFT types to accept."""
        self.subject = f"{field} = {getattr(args, field)!r}"
        self.source = fetch(getattr(args, field), args)
        try:
            self.config = PeftConfig.from_pretrained(self.source)
            self.weights = load_peft_weights(self.source, device="cpu")
        except Exception as error:  # safetensors, pickle and PEFT share no base class
            raise InputError(
                f"Cannot load {self.subject}: {first_line(error)}. Give a PEFT adapter's folder."
            ) from None
        kinds, label = _KINDS[field]
        if self.config.peft_type not in (*kinds, *also):
            found = self.config.peft_type.value
            raise InputError(f"{self.subject} is a {found} adapter, not {label}.")
        self.changes = BaseChanges.read(find_file(self.source, base_changes.NAME))
        self._samples = base_weights.read_samples(find_file(self.source, base_weights.NAME))
        self._allows_other = args.allow_other_base
        if getattr(self.config, "prefix_projection", False):  # PEFT saves the network's output
            self.config.prefix_projection = False

    @property
    def is_reward_model(self) -> bool:
        return self.config.task_type == "SEQ_CLS"

    def add_score_head(self, model: Any) -> None:
        """Turns a language model's adapter into a reward model's, which has that model's head."""
        self.config.task_type = "SEQ_CLS"
        self.weights[f"{_PREFIX}{SCORE}.weight"] = model.score.weight.detach().clone()

    def base_check(self, base: str) -> BaseWeights:
        """An observer that refuses the weights of `base` if the adapter was trained on others."""
        weights, named = BaseWeights(), self.config.base_model_name_or_path
        samples = self._samples
        if not samples and named and not named_base.is_same_place(named, base):
            samples = named_base.sample(named)
            if not (samples or named_base.is_same_name(named, base)):
                mismatch = f"{self.subject} was tuned on {named}, and not on {base}"
                weights.refuse(mismatch, self._allows_other)
        weights.expect(samples, self.subject, base, self._allows_other)
        return weights

    def other_base_warnings(self, base: str, weights: BaseWeights) -> Iterator[str]:
        """A warning, if the base has another name, and only its embedding could be compared."""
        named = self.config.base_model_name_or_path
        if weights.is_partial and named and not named_base.is_same_name(named, base):
            yield (
                f"{self.subject} was tuned on {named}, and is loaded onto {base}. Their embeddings "
                "agree, and the rest cannot be compared, since one of them is quantized."
            )

    def check_is_additive(self, purpose: str) -> None:
        """Some of PEFT's adapters rewrite the base as they load, or act on some tokens only."""
        start = getattr(self.config, "init_lora_weights", True)
        keys = [key for key in _REWRITING if getattr(self.config, key, None)]
        keys += [f"init_lora_weights = {start}"] if start not in PLAIN_STARTS else []
        if keys:
            raise InputError(
                f"{self.subject} has {keys[0]}, so it does not simply add to the base's weights, "
                f"as {purpose} needs. Load it in PEFT, and merge or convert it there."
            )

    def adopt_names(self, model: Any) -> None:
        """Renames an adapter of a wrapper for its text-only model, or the other way round."""
        config = self.config
        if config.is_prompt_learning:
            return
        rename = functools.partial(name_in, model)
        weights = {
            _PREFIX + rename(key.removeprefix(_PREFIX)): tensor
            for key, tensor in self.weights.items()
        }
        if is_renamed := weights.keys() != self.weights.keys():
            self.weights = weights
            for key in _NAMING_KEYS:
                if isinstance(names := getattr(config, key, None), dict):
                    setattr(config, key, {rename(name): value for name, value in names.items()})
                elif names and not isinstance(names, int | str):
                    setattr(config, key, [rename(n) if isinstance(n, str) else n for n in names])
        towers = {name.rpartition(".")[0] for name in tower_tensors(model)}
        text_side = tuple(
            f"{_PREFIX}{name_in(model, part)}" for part in ("model.layers", "lm_head")
        )
        is_text_only = all(key.startswith(text_side) for key in weights if ".lora_" in key)
        if is_renamed or (
            is_text_only and any(check_target_module_exists(config, n) for n in towers)
        ):
            # Its targets were written for other names, or would match layers of a tower too.
            adapted = {base_name(key).partition(".lora_")[0] for key in weights if ".lora_" in key}
            layers = (n for n, m in model.named_modules() if isinstance(m, (*LINEAR, nn.Embedding)))
            config.target_modules = adapted.intersection(layers) or config.target_modules

    def rows(self, model: Any) -> int:
        """The size of vocabulary that the adapter needs, or 0 if it has no rows of its own."""
        indices = getattr(self.config, "trainable_token_indices", None) or []
        lists = indices.values() if isinstance(indices, dict) else [indices]
        ends = [f"{name}.weight" for name in embedding_and_head_names(model)]
        whole = [len(tensor) for key, tensor in self.weights.items() if base_name(key) in ends]
        return max([0, *whole, *(max(tokens) + 1 for tokens in lists if tokens)])

    @refusing_downloads()
    def attach(self, model: Any, trainable: bool = True, name: str = "default") -> Any:
        """Returns the PEFT model. On the `meta` device, only the shapes are applied and checked.

        Under another `name`, it is added to a model that has an adapter already.
        """
        config = copy.deepcopy(self.config)
        config.base_model_name_or_path = model.name_or_path
        if config.is_prompt_learning:
            check_prefix(model, config.num_virtual_tokens)
            if (config.num_layers, config.token_dim) != prefix_shape(model):
                raise self._unfit("its shapes are not the model's")
        if is_meta := model.device.type == "meta":
            config.init_lora_weights = False
        try:
            if config.is_prompt_learning and not is_meta:  # PEFT loads one only for inference
                adapted = PeftModel.from_pretrained(model, self.source, config=config)
                config.inference_mode = not trainable
                adapted.prompt_encoder.requires_grad_(trainable)
            elif name != "default":
                (adapted := model).add_adapter(name, config)
            else:
                config.inference_mode = not trainable
                adapted = with_adapter(model, config)
            if config.is_prompt_learning:
                adapted.saves_embeddings = False
                return adapted
            with warnings.catch_warnings(action="ignore"):  # that `meta` takes no values
                # It also converts the names and the experts of an adapter from transformers 4.
                report = set_peft_model_state_dict(adapted, self.weights, name)
            # Whole weights that PEFT saves only if it is asked to. Its list takes quadratic time.
            prefix = adapted.base_model.prefix
            if whole := {key for key in self.weights if prefix not in key}:
                whole -= get_peft_model_state_dict(
                    adapted, adapter_name=name, save_embedding_layers=False
                ).keys()
        except Exception as error:
            cause = "its shapes are not the model's" if "size mismatch" in str(error) else None
            raise self._unfit(cause or first_line(error)) from None
        # PEFT only warns about weights that it cannot place, and leaves the adapter untrained.
        missing = [key for key in report.missing_keys if name in key.split(".")]
        if stray := sorted(key for key in missing + report.unexpected_keys if prefix in key):
            raise InputError(
                f"{self.subject} does not fit this model: {len(stray)} weights are missing or "
                f"unexpected, such as {stray[0]}. Use the model that it was trained on."
            )
        adapted.saves_embeddings = bool(whole)
        return adapted if trainable else adapted.eval()

    def _unfit(self, cause: str) -> InputError:
        return InputError(
            f"Cannot load {self.subject}: {cause}. Give a PEFT adapter that was trained on this "
            "model."
        )


def sample_frozen_weights(model: Any, is_quantized: bool) -> BaseWeights:
    """Samples of the base of an adapter that the user's own code put on a model."""
    weights, base = BaseWeights(), model.get_base_model()
    if is_quantized or getattr(base.config, "quantization_config", None):
        weights.compare_as_quantized(base)
    if getattr(model.active_peft_config, "init_lora_weights", True) in PLAIN_STARTS:
        frozen = ((name, w) for name, w in base.named_parameters() if not w.requires_grad)
        weights.observe_all((base_name(name), w) for name, w in frozen if "lora_" not in name)
    return weights


def base_name(key: str) -> str:
    """What the base model calls a weight that an adapter holds in full."""
    return key.removeprefix(_PREFIX).replace(".base_layer", "")
