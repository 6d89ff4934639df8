"""Runs a model on our batches, by the fastest path that gives its stock result."""

import functools
import operator
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import AttentionInterface

from llm.arguments import DataArgument, ModelArgument
from llm.checks import CheckResult
from llm.data.batching.batches import Batch, Collator, Step
from llm.data.schemas.tokenized import IGNORE_INDEX
from llm.errors import InputError
from llm.families import ModelSpec
from llm.families.table import ATTENTION_DROPOUT_KEYS, spec_of
from llm.modeling.attention import segments
from llm.modeling.attention.selection import head_sizes, why_not_varlen
from llm.modeling.attention.varlen import MAX_HEAD_SIZE
from llm.modeling.devices import avoid_cudnn_attention, input_device
from llm.modeling.eligibility import choose_spec, has_dropout, has_own_loss
from llm.modeling.forward_context import ForwardContext, LayerState
from llm.modeling.fusions.selection import Fusions
from llm.modeling.gradient_checkpointing import GradientCheckpointing
from llm.modeling.lm_head import LMHead, VocabularyShard
from llm.modeling.ops.portable import TORCH_OPS
from llm.modeling.ops.selection import choose_ops
from llm.modeling.precision import Precision
from llm.modeling.recurrent.layers import recurrent_forwards
from llm.modeling.reward_model import is_reward_model, score
from llm.modeling.structure import LINEAR, rope_rescaling_length, unwrap_peft
from llm.modeling.tuners.neftune import adding_noise
from llm.modeling.tuners.prefix_tuning import PrefixCache, cache_keyword, prefix_length
from quantization.architectures import head_size


class Runner:
    """Runs a model's forward pass.

    The fast path is installed only inside `active`, and only on this model: no class is patched.
    """

    def __init__(
        self,
        model: Any,
        precision: Precision,
        fast: bool = True,
        args: ModelArgument | None = None,
        recompute: bool = False,
        borders: Sequence[int] = (),
        device: torch.device | None = None,
        tries_unlisted: bool = False,
    ) -> None:
        """`recompute` is gradient checkpointing. A pipeline's chunks start at layers `borders`.

        With `tries_unlisted`, the caller must run `check_fast_path`, and hand it to `accept`.
        """
        self.args = args = args or ModelArgument()
        self.model, self.precision, self.core = model, precision, unwrap_peft(model)
        self.config = self.core.config.get_text_config()
        self.gives_scores = is_reward_model(model)
        self.device = device or input_device(model)
        avoid_cudnn_attention(self.device)
        self.prefix = prefix_length(model)
        # Asked now, since sharding adds hooks of its own.
        self.has_own_loss = has_own_loss(model)
        self.noise_alpha = args.neftune_noise_alpha if args.neftune else 0.0
        self.shift_group = (args.model_max_length or 0) // 4 if args.shift_attn else 0
        # In training, these give equal prefixes different hidden states, so none can be shared.
        obstacles = {"Dropout": has_dropout(model), "NEFTune": args.neftune}
        obstacles["Shifted attention"] = args.shift_attn
        self.sharing_blocked_by = next((name for name, is_on in obstacles.items() if is_on), None)
        # An end-of-turn token that the model cannot write, and the token that it learns instead.
        self.replaced_end: tuple[int, int] | None = None
        # Model parallelism sets these three. Under FSDP, a forward pass must run inside the first.
        self.with_gathered_weights: Callable[[Callable[[], Any]], Any] = operator.call
        self.allows_shared_prefix = True
        self.vocabulary_shard: VocabularyShard | None = None
        self.has_balancing_loss = getattr(self.config, "output_router_logits", False)
        self.checks: list[CheckResult] = []
        self._recomputes, self._borders = recompute, borders
        self._build_path(choose_spec(model, tries_unlisted) if fast else None, fast)

    def accept(self, check: CheckResult) -> None:
        """Records the start-up check, and changes to the model's stock code if it failed."""
        self.checks.append(check)
        if check.status == "failed":
            self._build_path(None, fast=False)
            self.fallbacks.append(
                f"The fast path failed its check on this {self.core.config.model_type} model: "
                f"{check.detail}. The run uses the model's own code on padded batches, which is "
                "slower."
            )

    def _build_path(self, spec: ModelSpec | None, fast: bool) -> None:
        """Without a `spec` the model runs its stock code, where `fast` still fuses LoRA layers."""
        model, args, precision = self.model, self.args, self.precision
        self.family, self.flat = spec, bool(spec and spec.mixers)
        self.is_recurrent = bool(spec and spec.is_recurrent)
        self._takes_positions = self.flat or bool((spec_of(self.core.config) or ModelSpec()).mixers)
        self.fallbacks = [precision.fallback] if precision.fallback else []
        if self.shift_group and not self.flat:
            raise InputError(
                f"shift_attn needs flat batches, and this {self.core.config.model_type} model "
                "runs on padded ones. Set shift_attn to false."
            )
        self.kernels = TORCH_OPS
        if spec is not None:
            self.kernels, warning = choose_ops(self.config, self.device, precision.compute)
            if warning:
                self.fallbacks.append(warning)
        fusions = Fusions(model, self.family, fast, args, self.kernels)
        # `unfused` maps each kernel switch that is not available to the reason.
        self.unfused, self._forwards = fusions.unfused, fusions.forwards
        self._waiting = fusions.waiting
        if self.is_recurrent:
            self._forwards |= recurrent_forwards(self.core.get_decoder())
        self._choose_attention(fast)
        self.fallbacks += fusions.fallbacks
        self.recompute: GradientCheckpointing | None = None
        if self._recomputes:
            self.recompute = GradientCheckpointing(
                self.core,
                args,
                fusions.forwards,
                has_core=self.flat,
                keeps_scores="use_flash_attention" in self.unfused or _drops_scores(self.config),
                has_prefix=bool(self.prefix),
                has_balancing_loss=self.has_balancing_loss,
                borders=self._borders,
            )
            self._forwards = self._forwards | self.recompute.forwards
            self.fallbacks += self.recompute.fallbacks
            # A recomputed layer keeps no activations, so a fused gate saves it nothing, and would
            # make it repeat its last matmul. With LoRA, it repeats that either way.
            for mlp in fusions.gated & self.recompute.modules_in_full_layers():
                if mlp.down_proj not in fusions.forwards:
                    del self._forwards[mlp]
        self._gated: set[Any] = fusions.gated & self._forwards.keys()
        self.has_fused_gates = bool(self._gated)

    def describe(self) -> dict[str, Any]:
        in_one_call = self.use_varlen and "use_flash_attention" not in self.unfused
        flat_kernel = "varlen" if in_one_call else "per_segment"
        return {
            "batches": "flat" if self.flat else "padded",
            "attention": flat_kernel if self.flat else self._attention,
            "shared_prefixes": self.flat and not self.sharing_blocked_by,
            "kernels": self.kernels.name,
            "chunked_loss": self.family is not None,
            "fused_lora": "use_quick_lora" not in self.unfused,
            "fused_rms_norm": "use_fused_rms_norm" not in self.unfused,
            "fused_rope": "use_fused_rope" not in self.unfused,
            "fused_gate": self.has_fused_gates,
            "fused_qkv": "fuse_attention_qkv" not in self.unfused,
            "fused_ffn": "fuse_attention_ffn" not in self.unfused,
            "recompute": self.recompute and self.recompute.describe(),
        }

    def recast_weights(self) -> set[Tensor]:
        """The weights that fused layers cast in each pass, so that no 16-bit copy is kept."""
        layers = [mlp.down_proj for mlp in self._gated] + list(self._forwards)
        bases = (getattr(layer, "base_layer", layer) for layer in layers)
        return {w for base in bases if isinstance(base, LINEAR) for w in base.parameters()}

    def collator(self, args: DataArgument, training: bool) -> Collator:
        """A collator that shares all that this model can share and still give its stock result."""
        share = not (training and self.sharing_blocked_by)
        # These depend on the whole micro-batch, and a step's shared prefix is in none of them.
        batchwise = rope_rescaling_length(self.config) is not None or self.has_balancing_loss
        # A reentrant checkpoint's first pass has no gradients, and the prefix's keys come from it.
        reentrant = self.recompute is not None and self.recompute.reentrant
        across_step = share and self.allows_shared_prefix and not (batchwise or reentrant)
        return Collator(args, self.flat, share, across_step, self.prefix, self.replaced_end)

    @contextmanager
    def computing_shared_prefix(self, step: Step) -> Iterator[None]:
        """Runs a step's shared prefix: forward before the micro-batches, backward after them."""
        if step.shared_prefix is None:
            yield
            return
        shared, batch = step.shared_prefix
        kept: dict[Hashable, LayerState] = {}
        try:
            with self.active(), self.precision.autocast(self.device):
                # A recomputed layer comes by again, and its first states must stay.
                self.forward(batch.to(self.device), keep_states=kept.setdefault)
            # The micro-batches' gradients accumulate on detached copies, and are propagated once.
            for key, state in kept.items():
                shared.states[key] = [
                    x.detach().float().requires_grad_(x.requires_grad) for x in state
                ]
            states = [x for state in kept.values() for x in state]
            copies = [x for key in kept for x in shared.states[key]]
            yield
            if reached := [i for i, copy in enumerate(copies) if copy.grad is not None]:
                with self.active():
                    torch.autograd.backward(
                        [states[i] for i in reached], [copies[i].grad for i in reached]
                    )
        finally:
            shared.states.clear()
            kept.clear()  # a checkpoint's graph refers to it, in a cycle that Python cannot collect

    @contextmanager
    def active(self) -> Iterator[None]:
        """Puts the fast path on the model. It must span the backward pass, which may recompute."""
        before = self.config._attn_implementation
        self.config._attn_implementation = self._attention
        hooked = {m: vars(m)["forward"] for m in self._forwards if "forward" in vars(m)}
        for module, forward in self._forwards.items():
            vars(module)["forward"] = forward
        try:
            yield
        finally:
            # After an error, these would keep the whole pass's activations alive.
            self._waiting.clear()
            if self.recompute:
                self.recompute.noted.clear()
            self.config._attn_implementation = before
            for module in self._forwards:
                vars(module).pop("forward", None)
            for module, forward in hooked.items():
                vars(module)["forward"] = forward

    def _noise(self, batch: Batch) -> AbstractContextManager[None]:
        if self.noise_alpha and self.model.training:
            return adding_noise(self.core.get_input_embeddings(), batch, self.noise_alpha)
        return nullcontext()

    @property
    def gives_logits(self) -> bool:
        """Whether a forward pass runs the whole model, and not only its decoder."""
        return self.family is None and not self.gives_scores

    def forward(self, batch: Batch, **extra: Any) -> tuple[Tensor, Any]:
        """Returns the input of `head` at `batch.logit_indices`, and all of the model's outputs.

        That input is [targets, hidden size]. If the model runs its stock code, it is the logits.
        """
        outputs = self.outputs(batch, read_tokens=batch.logit_indices, **extra)
        features = outputs.logits if self.gives_logits else outputs.last_hidden_state
        if not self.gives_logits:  # it is right only at the tokens that are read
            outputs.last_hidden_state = None
        indices = batch.logit_indices.to(features.device)
        return features.flatten(0, 1).index_select(0, indices), outputs

    def outputs(self, batch: Batch, with_loss: bool = False, **extra: Any) -> Any:
        """The decoder's outputs, or the whole model's if it runs its stock code.

        `extra` are further fields of a flat batch's `ForwardContext`. With `with_loss`, a model
        that runs its stock code also gets labels, and so computes its own loss.
        """
        inputs: dict[str, Any] = {"input_ids": batch.input_ids, "use_cache": False}
        if batch.layout is None:
            inputs["attention_mask"] = F.pad(batch.use_counts, (self.prefix, 0), value=1)
        else:
            shift_group = self.shift_group if self.model.training else 0
            context = ForwardContext(
                batch.layout, self.use_varlen, shift_group, self.kernels, **extra
            )
            inputs["forward_context"] = context
            if self.is_recurrent:
                inputs["seq_idx"] = context
        # A step's shared prefix already holds prefix tuning's keys and values.
        if self.prefix and not (batch.layout and batch.layout.shared_prefix):
            inputs[cache_keyword(self.core)] = PrefixCache(self.model)
        if self._takes_positions:  # padding has position 0, which every model has an embedding for
            inputs["position_ids"] = batch.position_ids
        if with_loss:
            labels = torch.full_like(batch.input_ids, IGNORE_INDEX)
            labels.view(-1)[batch.logit_indices + 1] = batch.targets
            inputs["labels"] = labels
            if (
                not self.prefix
            ):  # such a loss may read the padding, so it must be as in transformers
                inputs.pop("position_ids", None)
        whole = self.core if self.prefix else self.model
        with self._noise(batch):
            return (whole if self.gives_logits else self.core.get_decoder())(**inputs)

    def head(self) -> LMHead:
        """What turns the result of `forward` into logits."""
        if self.gives_scores:
            return LMHead(1, functools.partial(score, self.core), shard=self.vocabulary_shard)
        if self.family is None:
            return LMHead(self.config.vocab_size)
        layer, transform = self.core.get_output_embeddings(), self.family.transform_logits
        return LMHead(
            self.config.vocab_size,
            lambda hidden: transform(layer(hidden), self.config),
            [weight for weight in layer.parameters() if weight.requires_grad],
            self.vocabulary_shard,
            self.kernels,
        )

    def balancing_loss(self, outputs: Any, batch: Batch) -> Tensor | None:
        """An MoE's load-balancing loss times its coefficient, if the config asks for one."""
        if not self.has_balancing_loss:
            return None
        loss = getattr(outputs, "aux_loss", None)
        # The family's own formula, if it has one. Its mask is a weight, so a shared token counts
        # once for each use.
        source = sys.modules[type(self.core.get_decoder()).__module__]
        scores = getattr(outputs, "router_logits", None)
        if self.family is not None and scores and hasattr(source, "load_balancing_loss_func"):
            top_k = self.config.num_experts_per_tok
            loss = source.load_balancing_loss_func(
                scores, scores[0].shape[-1], top_k, batch.use_counts
            )
        return None if loss is None else loss * self.config.router_aux_loss_coef

    def _choose_attention(self, fast: bool) -> None:
        self.use_varlen = False
        capped = getattr(self.config, "attn_logit_softcapping", None) is not None
        if not self.flat:
            # transformers' SDPA cannot soft-cap, and some versions drop the cap without a word.
            stock = self.config._attn_implementation
            self._attention = "eager" if capped and stock == "sdpa" else stock
            if self._attention == "eager":
                self.unfused["use_flash_attention"] = "this model's stock attention is not fused"
            if fast:
                rest = "" if self.family else " and its stock code"
                self.fallbacks.append(
                    f"This {self.core.config.model_type} model has no flat path, so it runs on "
                    f"padded batches{rest}: the same result, more slowly."
                )
            return
        AttentionInterface.register(segments.NAME, segments.segment_attention)
        self._attention = segments.NAME
        reason = "the kernel cannot soft-cap attention" if capped else None
        if self.device.type == "cuda":
            decoder = self.core.get_decoder()
            sizes = head_sizes(decoder) or {head_size(self.config)}
            has_sinks = any(hasattr(module, "sinks") for module in decoder.modules())
            for size in sorted(size for size in sizes if size <= MAX_HEAD_SIZE):
                reason = reason or why_not_varlen(
                    self.device, self.precision.compute, size, has_sinks
                )
            self.use_varlen = reason is None
            if max(sizes) > MAX_HEAD_SIZE:
                reason = reason or f"the kernel skips layers with heads of over {MAX_HEAD_SIZE}"
            if _drops_scores(self.config):
                reason = reason or "the kernel has no dropout"
            if reason:
                self.fallbacks.append(f"Attention runs per segment, not in one kernel: {reason}.")
        if reason:
            self.unfused["use_flash_attention"] = reason


def _drops_scores(config: Any) -> bool:
    return any(getattr(config, key, 0) for key in ATTENTION_DROPOUT_KEYS)
