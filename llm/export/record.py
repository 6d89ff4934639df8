"""What a run of `quant` measures, as its `run.json` stores it."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass, field
from typing import Any, Self

from llm.checks import record_fallback
from llm.export.plan import ExportPlan
from llm.reporting import record
from quantization.layer_quantizer import Findings

_METHODS = ("shift", "smooth", "do_awq", "auto_clip", "do_gptq", "do_qat")


@dataclass
class ExportRecord:
    started: str = field(default_factory=record.now)
    fallbacks: list[str] = field(default_factory=list)
    calibration: dict[str, int] = field(default_factory=lambda: {"examples": 0, "tokens": 0})
    # The data of the perplexity check, and the export's perplexity divided by the source's.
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
        record_fallback(self.fallbacks, fallback)

    def to_dict(self, plan: ExportPlan, signature: str) -> dict[str, Any]:
        """This part of `run.json`. `signature` identifies the run's arguments and inputs."""
        found = self.findings
        methods = [name.removeprefix("do_") for name in _METHODS if getattr(plan.args, name)]
        if plan.args.smooths_by_default and not plan.recipe.smooth:
            methods.remove("smooth")
        return {
            "fallbacks": self.fallbacks,
            "results": self.results,
            "tasks": self.tasks,
            "quantization": {
                "methods": methods or ["ptq"],
                **plan.exporter.scheme.summary(),
                **({"bits": None} if plan.args.is_mixed else {}),
                "types": plan.types(),
                "readers": list(plan.exporter.readers),
                "calibration": self.calibration,
                "check": {
                    "data": self.checked,
                    "perplexity_ratio": self.ratio,
                    "signature": signature,
                },
                "left_float": plan.unquantized(),
                "unreached": sorted(found.unreached),
                "stochastic": sorted(found.stochastic),
                "raised_damping": found.raised_damping,
                "errors": found.errors,
            },
        }
