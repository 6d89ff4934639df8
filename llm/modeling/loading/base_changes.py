"""What a run did to an adapter's base model, which PEFT's own files have no place for."""

import dataclasses
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from llm.arguments import ModelArgument
from llm.errors import InputError
from llm.modeling.loading.records import read_record
from llm.modeling.structure import max_positions
from llm.modeling.tuners.qlora import BaseQuantization

NAME, VERSION = "base_changes.json", 1


@dataclass(frozen=True)
class BaseChanges:
    # How QLoRA quantized the base model. The field's name is part of the file format.
    packing: BaseQuantization | None = None
    # Keys of the model's config, as `from_pretrained` takes them.
    config: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, file: Path | None) -> Self:
        def parse(saved: Any) -> Any:
            packing = saved["packing"] and BaseQuantization.of(ModelArgument(**saved["packing"]))
            return cls(packing, dict(saved["config"]))

        return read_record(file, VERSION, parse) if file else cls()

    def write(self, folder: Path) -> None:
        if self != BaseChanges():
            content = {"version": VERSION, **dataclasses.asdict(self)}
            (folder / NAME).write_text(json.dumps(content, indent=2) + "\n", "utf-8")

    def overridden_by(self, args: Any) -> Self:
        """These changes, with the quantization that the arguments set, if they set one."""
        is_named = args.is_set("weight_quantize_algo")
        return dataclasses.replace(self, packing=BaseQuantization.of(args)) if is_named else self


def scaled_rope_config(config: Any, args: ModelArgument) -> dict[str, Any]:
    """The config's keys for `model_max_length` positions. Empty if it has that many already."""
    kind = args.rope_scaling or ("linear" if args.longlora and not args.lora_path else None)
    length, positions = args.model_max_length or 0, max_positions(config)
    if (kind or args.shift_attn) and not length:
        raise InputError("rope_scaling and shift_attn need model_max_length. Set it to max_length.")
    if not kind or not positions or length <= positions:
        return {}
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "default":
        state = "are scaled already" if "rope_type" in rope else "are not one rotary embedding"
        raise InputError(
            f"rope_scaling: this {config.model_type} model's positions {state}. Keep max_length "
            f"within {positions:,}."
        )
    factor = math.ceil(length / positions)
    rope = rope | {"rope_type": kind, "factor": float(factor)}
    if kind in ("yarn", "llama3"):
        rope["original_max_position_embeddings"] = positions
    if kind == "llama3":
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    # Dynamic scaling starts at the config's length, so that length must not change.
    limit = positions * (1 if kind == "dynamic" else factor)
    return {"rope_parameters": rope, "max_position_embeddings": limit}
