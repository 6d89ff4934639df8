"""What a run of `quant` gathers as it goes, and its `run.json`."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llm.arguments.finetune import Run
from llm.arguments.paths import locate
from llm.data.examples import Example
from llm.modeling.devices import describe_hardware
from llm.modeling.precision import dtype_name
from llm.quantizing.summary import left_float
from llm.reporting import record
from quantization.layer import Findings

logger = logging.getLogger(__name__)

_METHODS = ("shift", "smooth", "do_awq", "auto_clip", "do_gptq", "do_qat")


def run_name(run: Run) -> str:
    return run.training.run_name or locate(run.training.output_dir or "").absolute().name


@dataclass
class Outcome:
    started: str = field(default_factory=record.now)
    fallbacks: list[str] = field(default_factory=list)
    # Those that calibrated.
    examples: list[Example] = field(default_factory=list)
    findings: Findings = field(default_factory=Findings)
    results: dict[str, float] = field(default_factory=dict)
    tasks: Any = None

    def note(self, fallback: str) -> None:
        if fallback not in self.fallbacks:
            logger.warning(fallback)
            self.fallbacks.append(fallback)

    def write(self, job: Any, folder: Path) -> None:
        run, found = job.run, self.findings
        methods = [name.removeprefix("do_") for name in _METHODS if getattr(run.quant, name)]
        tokens = sum(map(len, self.examples))
        heading = record.heading(
            "quant", run_name(run), run.training.run_group, "finished", self.started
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
                "calibration": {"examples": len(self.examples), "tokens": tokens},
                "left_float": left_float(job.choices),
                "unreached": sorted(found.unreached),
                "raised_damping": found.raised_damping,
                "errors": found.errors,
            },
        }
        (folder / record.NAME).write_text(record.to_json(content), "utf-8")
