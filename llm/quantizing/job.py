"""One run of `quant`: everything is checked, and then the export is made, scored and recorded."""

import dataclasses
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tqdm import tqdm

from llm.arguments.base import warn_unused
from llm.arguments.finetune import Run
from llm.arguments.quantize import unused_in_quantizing
from llm.checkpoint.upload import check_upload
from llm.errors import Faults, InputError, ScullerError
from llm.evaluation.benchmarks import Benchmarks
from llm.evaluation.replies import exchanges
from llm.inference.engine import OUT_OF_MEMORY, positions_for_text
from llm.modeling import devices, load_tokenizer
from llm.modeling.fit import check_fit
from llm.modeling.precision import choose_precision, dtype_name
from llm.quantizing import rows, scores, summary
from llm.quantizing.choices import Choices
from llm.quantizing.files import Files
from llm.quantizing.source import Source
from llm.reporting import record
from llm.training.resuming import check_free, output_folder
from quantization.driver import Driver
from quantization.errors import QuantizationError

logger = logging.getLogger(__name__)


@contextmanager
def explaining_errors() -> Iterator[None]:
    try:
        yield
    except QuantizationError as error:
        raise InputError(str(error)) from None


class Job:
    """Building one reads no weights of the model, and raises all faults together."""

    def __init__(self, run: Run) -> None:
        self.run, self.started, self.folder = run, record.now(), output_folder(run.training)
        self.fallbacks: list[str] = []
        self.results: dict[str, float] = {}
        self._details: dict[str, Any] = {}
        args, faults = run.training, Faults()
        with faults.gather():
            self.device = devices.choose_device(args.device)
        with faults.gather():
            check_upload(run.model)
        with faults.gather():
            check_free(self.folder, (run.model, run.data), args.overwrite_output_dir)
        with faults.gather(), explaining_errors():
            self._inspect(faults)
        faults.raise_any()

        self.precision = choose_precision(args, self.device)
        warn_unused(unused_in_quantizing(run.model, run.data, args, run.quant))
        for line in summary.describe_plan(self.choices):
            logger.info(line)
        for fallback in self._early_fallbacks():
            self.note(fallback)

    def note(self, fallback: str) -> None:
        if fallback not in self.fallbacks:
            logger.warning(fallback)
            self.fallbacks.append(fallback)

    def export(self, source: Source, **settled: Any) -> None:
        """`settled` are fields of the recipe that training has decided."""
        run, start = self.run, time.perf_counter()
        recipe = dataclasses.replace(self.choices.recipe, **settled)
        driver = Driver(source.plan, recipe, source.read, self.device, self.precision.compute)
        examples = (
            rows.calibration_examples(run, self.splits["train"], self.note)
            if recipe.batches
            else []
        )
        scored = rows.scored_examples(
            self.splits, source.config.get_text_config().hidden_size, self.note
        )
        layers = driver.run(
            rows.tokens_of(examples),
            run.training.per_device_train_batch_size,
            rows.tokens_of([example for split in scored.values() for example in split]),
        )
        total, quiet = len(source.plan.layers) + 1, run.training.disable_tqdm
        with self.folder.adding(replace_all_but=()) as staged, explaining_errors():
            with tqdm(layers, "Quantizing", total, leave=False, disable=quiet, unit="layer") as bar:
                size = self.files.write(bar, source, self._name, staged)
            self.results |= {
                "size_bytes": size,
                "float_size_bytes": source.parameters * self.source.dtype.itemsize,
                **scores.perplexities(driver, scored),
                "runtime": time.perf_counter() - start,
                "peak_memory_gib": devices.peak_memory(self.device) / 2**30,
            }
            print(*summary.describe_results(self.results, driver.findings), sep="\n", flush=True)
            rise = scores.large_rise(self.results, run.quant)
            for fallback in filter(None, [*summary.describe_findings(driver.findings), rise]):
                self.note(fallback)
            self._details = {
                "calibration": {"examples": len(examples), "tokens": sum(map(len, examples))},
                "left_float": summary.left_float(self.choices),
                "unreached": sorted(driver.findings.unreached),
                "raised_damping": driver.findings.raised_damping,
                "errors": driver.findings.errors,
            }
            (staged / record.NAME).write_text(self._record(), "utf-8")

    def score_whole(self) -> None:
        """The export is in place by now, so a failure here does not lose it."""
        run = self.run
        if not (
            self.benchmarks or (run.data.eval_with_do_generation and self.splits.keys() - {"train"})
        ):
            return
        with self.folder.adding() as staged, devices.explaining_memory_errors(OUT_OF_MEMORY):
            try:
                results, report = scores.whole_model_scores(
                    run, self.splits, self.benchmarks, self.folder.path, staged, self.note
                )
            except ScullerError as error:
                raise ScullerError(f"{error} The export is whole, in {self.folder.path}.") from None
            self.results |= results
            print(report or ", ".join(f"{name} {value:.2f}" for name, value in results.items()))
            (staged / record.NAME).write_text(self._record(report and report.tasks), "utf-8")

    def _inspect(self, faults: Faults) -> None:
        run, args = self.run, self.run.training
        self.source = source = Source(run.model, args.device, run.quant.skip_list_names or ())
        self.tokenizer = load_tokenizer(run.model)
        with faults.gather(), explaining_errors():
            dtype = source.dtype if args.save_dtype == "auto" else getattr(torch, args.save_dtype)
            self.choices = Choices(run.quant, source.plan, dtype)
            self.files = Files(self.choices, self.tokenizer, run.quant.do_ptq)
        self.splits = rows.load_data(run, self.tokenizer)
        if not run.quant.do_qat:  # training may add tokens, and checks for itself
            check_fit(source.plan.model, self.splits)
        for split in self.splits.keys() - {"train"} if run.data.eval_with_do_generation else ():
            exchanges(self.splits[split])
        self.benchmarks = Benchmarks(args.tasks, self.tokenizer) if args.tasks else None
        if self.benchmarks:
            self.benchmarks.check_fit(positions_for_text(source.plan.model))

    def _early_fallbacks(self) -> Iterator[str]:
        yield from self.choices.fallbacks
        if self.source.scheme:
            yield "The model is quantized already, so its errors add up. The float one loses less."
        if not self.run.quant.do_qat:  # or the trainer says these
            yield from (fallback for data in self.splits.values() for fallback in data.fallbacks)
            yield from filter(None, [self.splits and self.precision.fallback])

    @property
    def _name(self) -> str:
        return self.run.training.run_name or self.folder.path.absolute().name

    def _record(self, tasks: Any = None) -> str:
        run, source = self.run, self.source
        methods = [
            name
            for name in ("shift", "smooth", "do_awq", "auto_clip", "do_gptq", "do_qat")
            if getattr(run.quant, name)
        ]
        content = record.heading(
            "quant", self._name, run.training.run_group, "finished", self.started
        ) | {
            "trained": False,
            "arguments": {key: value for group in run for key, value in group.to_dict().items()},
            "hardware": devices.describe_hardware(self.device) | {"devices": 1},
            "model": {
                "name": run.model.model_name_or_path,
                "adapter": run.model.lora_path,
                "type": source.config.model_type,
                "parameters": source.parameters,
            },
            "data": {split: examples.summary() for split, examples in self.splits.items()},
            "execution": {"compute_dtype": dtype_name(self.precision.compute)},
            "fallbacks": self.fallbacks,
            "results": self.results,
            "tasks": tasks,
            "quantization": {
                "methods": [name.removeprefix("do_") for name in methods] or ["ptq"],
                **self.choices.scheme.summary(),
                **self._details,
            },
        }
        return record.to_json(content)
