"""A run's identity: all that affects its result, and so must be unchanged for it to resume.

Its keys are stored in checkpoints. A key that one side lacks is not compared, so rewording a key
turns its check off.
"""

import json
from typing import Any

from peft import PeftModel

from llm.arguments import TrainingArguments
from llm.data import Examples
from llm.data.batching.items import BatchItems
from llm.data.stream import Stream
from llm.modeling.loading.builder import origin_of
from llm.modeling.multimodal import tower_tensors
from llm.modeling.precision import dtype_name
from llm.parallel.data_parallel import DataParallel
from llm.stored import digest
from llm.training.records.tuning_method import method_settings

Identity = dict[str, Any]

_SCHEDULE = (
    *("num_train_epochs", "max_steps", "learning_rate", "lr_scheduler_type"),
    *("lr_scheduler_kwargs", "warmup_steps", "warmup_ratio"),
)
DECAY_KEYS = (
    "min_learning_rate",
    "decay_steps",
    "decay_samples",
    "warmup_samples",
    "lr_warmup_fraction",
)
# An explicit `resume_from_checkpoint` may change these, and nothing else.
CHANGEABLE_KEYS = (*_SCHEDULE, *DECAY_KEYS, "evaluation_strategy", "eval_steps")
_FIXED = (
    *("stage", "seed", "data_seed", "optim", "weight_decay", "max_grad_norm"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "optim_args", "optim_target_modules"),
    *("token_weighting", "eaft_alpha"),
)
_STREAMED = ("max_length", "src_length", "val_size", "group_continued_rows")
_TRAIN, _DEV, _SHARES = (
    "training data (its text, template or lengths)",
    "dev data",
    "the data sets' shares",
)
CORPUS_KEY = "the corpus's checksums"
# These may differ only because an earlier release prepared the data.
DATA_KEYS = (_TRAIN, _DEV, _SHARES, CORPUS_KEY, "max_length", "src_length")
_INCIDENTAL = {
    *("_name_or_path", "architectures", "transformers_version", "dtype", "use_cache"),
    *("base_model_name_or_path", "revision", "peft_version", "inference_mode", "auto_mapping"),
}
_LORA_NAMES = {
    "r": "lora_rank",
    "num_virtual_tokens": "num_prefix_tokens",
    "target_modules": "lora_target",
}


def run_identity(
    args: TrainingArguments, train: Examples | Stream, dev: Examples | None
) -> Identity:
    """The part that is known before any weights load."""
    identity = {name: getattr(args, name) for name in (*_SCHEDULE, *_FIXED)}
    identity |= args.objective_settings()
    identity |= {
        "global batch (batch size x accumulation x processes)": args.global_batch,
        "template_date": train.day,
        "lazy": isinstance(train, Stream),
        "zero_padding": train.args.zero_padding,
        "load_best_model_at_end": args.load_best_model_at_end and args.evaluates_in_training,
    }
    if isinstance(train, Stream):  # its rows are compared when its position is restored
        identity |= {
            _SHARES: train.shares(),
            **{name: getattr(train.args, name) for name in _STREAMED},
        }
    elif isinstance(train, Examples):
        identity[_TRAIN] = BatchItems(train, None).fingerprint()
    else:  # a pre-training corpus
        identity[_TRAIN] = train.fingerprint()
    if train.args.zero_padding:
        identity["max_length"] = train.args.max_length
    if identity["load_best_model_at_end"] and dev is not None:
        identity |= {
            "metric_for_best_model": args.metric_for_best_model,
            "greater_is_better": args.greater_is_better,
            _DEV: dev.fingerprint(),
            "evaluation_strategy": args.evaluation_strategy,
            "eval_steps": args.evaluation_strategy == "steps"
            and (args.eval_steps or args.logging_steps),
        }
    return identity


def model_identity(parallel: DataParallel, args: TrainingArguments) -> Identity:
    model, precision, fingerprint = (
        parallel.full_model,
        parallel.runner.precision,
        parallel.fingerprint,
    )
    is_adapted, model_args = isinstance(model, PeftModel), origin_of(model).args
    # A new adapter starts at random, and a checkpoint replaces all of it anyway.
    start = [p for p in model.parameters() if not (is_adapted and p.requires_grad)]
    # Version 0.1 listed a wrapper's towers under full tuning, though they never had a gradient.
    towers = tower_tensors(model) if model_args and model_args.trains_all else {}
    trained = [n for n, weight in model.named_parameters() if weight.requires_grad or n in towers]
    dtypes = (precision.compute, precision.trainable, precision.frozen)
    identity: Identity = {
        "lora": is_adapted and not model.active_peft_config.is_prompt_learning,
        "prefix_tuning": is_adapted and model.active_peft_config.is_prompt_learning,
        **method_settings(model, args),
        "precision (compute, trainable, frozen)": [dtype_name(dtype) for dtype in dtypes],
        "model (its weights)": fingerprint(start),
        "lora_path": fingerprint(p for p in model.parameters() if p.requires_grad)
        if model_args and model_args.adapter_field
        else None,
        "the set of trained weights": digest(str(trained)),
    }
    identity |= {f"model's {k}": v for k, v in config_settings(model.config.to_dict()).items()}
    if is_adapted:
        adapter = config_settings(model.active_peft_config.to_dict())
        identity |= {_LORA_NAMES.get(key, key): value for key, value in adapter.items()}
    return identity


def differences(saved: Identity, now: Identity) -> dict[str, str]:
    """Maps each key whose value changed to a description of the change."""
    now = json.loads(json.dumps(now))
    changed = [name for name in now if name in saved and saved[name] != now[name]]
    return {name: f"{name} was {saved[name]!r:.60}, and is {now[name]!r:.60}" for name in changed}


def config_settings(config: dict[Any, Any]) -> dict[str, Any]:
    """A config as JSON reads it back, without the keys that do not affect the result."""
    text = json.dumps(config, default=lambda v: sorted(v) if isinstance(v, set) else str(v))
    return json.loads(text, object_hook=lambda d: {k: d[k] for k in d if k not in _INCIDENTAL})
