"""What a run of `quant` gathers as it goes, and its `run.json`."""

import logging
from collections.abc import Sequence, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from llm.arguments.commands.finetune import FinetuneConfig
from llm.arguments.paths import resolve_path
from llm.export.summary import unquantized
from llm.modeling.devices import describe_hardware
from llm.modeling.precision import dtype_name
from llm.reporting import record
from quantization.layer_quantizer import Findings

logger = logging.getLogger(__name__)

_METHODS = ("shift", "smooth", "do_awq", "auto_clip", "do_gptq", "do_qat")


def run_name(run: FinetuneConfig) -> str:
    return run.training.run_name or resolve_path(run.training.output_dir or "").absolute().name


@dataclass
class ExportRecord:
    started: str = field(default_factory=record.now)
    fallbacks: list[str] = field(default_factory=list)
    calibration: dict[str, int] = field(default_factory=lambda: {"examples": 0, "tokens": 0})
    # What the export was checked on, and its perplexity there over the source's.
    checked: str | None = None
    ratio: float | None = None
    findings: Findings = field(default_factory=Findings)
    results: dict[str, float] = field(default_factory=dict)
    tasks: Any = None

    @classmethod
    def of_record(cls, saved: dict[str, Any]) -> Self:
        details, check = saved["quantization"], saved["quantization"]["check"]
        sets = (set(details[name]) for name in ("unreached", "stochastic"))
        return cls(
            started=saved["started"],
            fallbacks=saved["fallbacks"],
            calibration=details["calibration"],
            checked=check["data"],
            ratio=check["perplexity_ratio"],
            findings=Findings(details["errors"], details["raised_damping"], *sets),
            results=saved["results"],
        )

    def count_calibration(self, examples: Sequence[Sized]) -> None:
        self.calibration = {"examples": len(examples), "tokens": sum(map(len, examples))}

    def note(self, fallback: str) -> None:
        if fallback not in self.fallbacks:
            logger.warning(fallback)
            self.fallbacks.append(fallback)

    def write(self, job: Any, folder: Path, status: str = "finished") -> None:
        run, found = job.run, self.findings
        methods = [name.removeprefix("do_") for name in _METHODS if getattr(run.quant, name)]
        if run.quant.smooths_by_default and not job.choices.recipe.smooth:
            methods.remove("smooth")
        heading = record.record_header(
            "quant", run_name(run), run.training.run_group, status, self.started
        )
        content = heading | {
            "trained": False,
            "arguments": {key: value for group in run for key, value in group.to_dict().items()},
            "hardware": describe_hardware(job.device) | {"devices": 1},
            "model": {
                "name": run.model.model_name_or_path,
                "adapter": run.model.lora_path,
                "type": job.source.config.model_type,
                "parameters": job.source.parameters,
            },
            "data": {split: examples.summary() for split, examples in job.splits.items()},
            "execution": {"compute_dtype": dtype_name(job.precision.compute)},
            "fallbacks": self.fallbacks,
            "results": self.results,
            "tasks": self.tasks,
            "quantization": {
                "methods": methods or ["ptq"],
                **job.choices.scheme.summary(),
                "calibration": self.calibration,
                "check": {
                    "data": self.checked,
                    "perplexity_ratio": self.ratio,
                    "signature": job.rejected.signature,
                },
                "left_float": unquantized(job.choices),
                "unreached": sorted(found.unreached),
                "stochastic": sorted(found.stochastic),
                "raised_damping": found.raised_damping,
                "errors": found.errors,
            },
        }
        (folder / record.NAME).write_text(record.to_json(content), "utf-8")
