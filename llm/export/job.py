"""One run of `quant`: checks everything, then quantizes, scores and records the export."""

import dataclasses
import functools
import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from llm.arguments.base import warn_unused
from llm.arguments.commands.finetune import FinetuneConfig
from llm.arguments.commands.quantize import (
    QAT_FOLDER,
    qat_arguments,
    unused_in_quantizing,
    without_tuning_fields,
)
from llm.checkpoint.upload import check_system_prompt, check_upload
from llm.data.chat.templates import replaced_end
from llm.data.examples import Example
from llm.data.splits import read_splits
from llm.errors import Faults, InputError, ScullerError, first_line
from llm.evaluation.benchmarks.suite import BenchmarkSuite
from llm.evaluation.task_rows import check_has_prompts
from llm.export import calibration_data, scores, summary
from llm.export.mixed_precision import MixedPrecision
from llm.export.plan import ExportPlan
from llm.export.read_back import ReadBack
from llm.export.record import ExportRecord
from llm.export.rejected import REJECTED_STATUS, RejectedError, RejectedExport
from llm.export.source_model import SourceModel
from llm.inference.engine import OUT_OF_MEMORY_ADVICE, context_length
from llm.modeling import devices, load_tokenizer
from llm.modeling.data_checks import check_examples_fit
from llm.modeling.multimodal import stock_class_name
from llm.modeling.precision import choose_precision, dtype_name
from llm.modeling.stochastic_rounding import round_stochastically
from llm.outputs import Output
from llm.reporting import record
from llm.reporting.model_card import write_card
from llm.training import preflight
from quantization.driver import LayerwiseDriver, Weights
from quantization.errors import QuantizationError

logger = logging.getLogger(__name__)

_MEMORY_ADVICE = "It must hold one decoder layer and one example: lower max_length, or use the cpu"


@contextmanager
def explaining_errors() -> Iterator[None]:
    try:
        yield
    except QuantizationError as error:
        raise InputError(str(error)) from None


class QuantJob:
    """Building one checks the run, reads no weights, and raises all faults together."""

    def __init__(self, run: FinetuneConfig, output: Output) -> None:
        self.run, self.output, self.outcome = run, output, ExportRecord()
        self.name = run.training.run_name or output.path.absolute().name
        self.rejected = RejectedExport(output)
        args, faults = run.training, Faults()
        with faults.gather():
            self.device = devices.choose_device(args.device)
            devices.avoid_cudnn_attention(self.device)
        with faults.gather():
            check_upload(run.model)
        with faults.gather():
            output.check(resumes=run.quant.do_qat)
            self.rejected.check()
            earlier = run.quant.do_qat and record.read_record(inner := output.path / QAT_FOLDER)
            if earlier and not earlier.get("model", {}).get("settings", {}).get("do_qat"):
                raise InputError(
                    f"{inner} belongs to `sculler {earlier['command']}`, and do_qat would train "
                    "there. Choose another output_dir."
                )
        with faults.gather(), explaining_errors():
            self._inspect(faults)
        Faults(dict.fromkeys(faults)).raise_any()

        self.precision = choose_precision(args, self.device).for_model(self.source.config)
        warn_unused(unused_in_quantizing(run.model, run.data, args, run.quant))
        for line in summary.describe_plan(self.plan):
            logger.info(line)
        for fallback in self._early_fallbacks():
            self.outcome.note(fallback)

    def export(self, source: SourceModel, **settled: Any) -> None:
        """Quantizes `source` into the output. `settled` are recipe fields that QAT decided."""
        run, outcome, start = self.run, self.outcome, time.perf_counter()
        merger, is_mixed = source.merger, run.quant.is_mixed
        # Weights that are finer than the file's round stochastically, to keep a small update.
        is_finer = merger or run.quant.do_qat or source.dtype == torch.float32
        recipe = dataclasses.replace(
            self.plan.recipe,
            cast=round_stochastically if is_finer else None,
            kept_in_fp32=source.wide_vectors,
            keeps_update=bool(merger and (source.scheme or merger.changes.packing)),
            **settled,
        )
        exporter = dataclasses.replace(self.plan.exporter, source=source)
        calibration = self._calibration_examples(source) if recipe.batches or is_mixed else []
        rows = [torch.from_numpy(example.tokens).long() for example in calibration]
        batch_size = run.training.per_device_train_batch_size
        driver = LayerwiseDriver(
            source.plan, recipe, source.read, self.device, self.precision.compute
        )
        if is_mixed:
            logger.info("Measuring each layer's sensitivity.")
            source.open()  # it finds the files' other tensors, which count towards the size
            with self._explaining_model_errors():
                sample = rows[: run.quant.sensitivity_step * batch_size]
                driver.recipe = MixedPrecision(exporter).choose(driver, sample)
            exporter.recipe = self.plan.recipe = driver.recipe
            logger.info(summary.describe_types(self.plan))
        scored = self._scored_examples(source)
        layers = driver.run(
            rows[: recipe.batches * batch_size],
            batch_size,
            [torch.from_numpy(each.tokens).long() for split in scored.values() for each in split],
        )
        with (
            # Under do_qat, it is finished once the training's own records are.
            self.output.writing(not run.quant.do_qat, remove=self.output.inventory.files) as staged,
            explaining_errors(),
            devices.explaining_memory_errors(_MEMORY_ADVICE),
        ):
            read_back = ReadBack()
            size = exporter.write(read_back.watching(self._with_progress(layers)), staged)
            read_back.compare(exporter.read(staged))
            if size > (run.quant.target_size_mb or math.inf) * 1e6:
                outcome.note(f"The export takes {size / 1e6:,.2f} MB, more than target_size_mb.")
            outcome.findings = found = driver.findings
            outcome.results |= {
                "size_bytes": size,
                "float_size_bytes": source.parameters * self.source.dtype.itemsize,
                **scores.compare_with_source(driver, scored, replaced_end(self.tokenizer)),
                "runtime": time.perf_counter() - start,
                "peak_memory_gib": devices.peak_memory(self.device) / 2**30,
            }
            label = outcome.checked if scores.CHECK_PREFIX in scored else None
            lines = summary.describe_results(outcome.results, found, run.quant.do_qat, label)
            print(*lines, sep="\n", flush=True)
            outcome.ratio = ratio = scores.perplexity_ratio(outcome.results)
            passes = scores.is_within_limit(ratio, run.quant)
            rise = scores.large_rise_warning(outcome.results, run.quant) if passes else None
            base_warnings = merger.base.warnings if merger else []
            for fallback in filter(None, [*base_warnings, *summary.describe_findings(found), rise]):
                outcome.note(fallback)
            self._write_record(staged, "finished" if passes else REJECTED_STATUS)
            if ratio is not None and not passes:
                self.rejected.keep(staged)
                raise RejectedError(scores.rejection_message(ratio, run.quant, self.rejected.path))
        self.rejected.discard()

    def accept_rejected(self) -> bool:
        """Puts an earlier, rejected export of the same command in place, if the limit allows it."""
        saved = self.rejected.record_of_same_run()
        outcome = ExportRecord.of_record(saved) if saved else None
        if not (outcome and scores.is_within_limit(outcome.ratio, self.run.quant)):
            return False
        self.outcome = outcome
        with self.output.writing(finished=True, remove=self.output.inventory.files) as staged:
            self.rejected.link_into(staged)
            self._write_record(staged)
        self.rejected.discard()
        return True

    def score_whole(self) -> None:
        """Runs the scores that need the whole model. The export is saved, so a failure keeps it."""
        run, outcome = self.run, self.outcome
        generates = run.data.eval_with_do_generation and self.splits.keys() - {"train"}
        if not (self.benchmarks or generates):
            return
        try:
            with (
                self.output.writing() as staged,
                devices.explaining_memory_errors(OUT_OF_MEMORY_ADVICE),
            ):
                results, report = scores.whole_model_scores(
                    run, self.splits, self.benchmarks, self.output.path, staged, outcome.note
                )
                outcome.results |= results
                outcome.tasks = report and report.tasks
                self._write_record(staged)
        except ScullerError as error:
            raise ScullerError(f"{error} The export is whole, in {self.output.path}.") from None
        print(report or ", ".join(f"{name} {value:.2f}" for name, value in results.items()))

    def _write_record(self, folder: Path, status: str = "finished") -> None:
        run, outcome = self.run, self.outcome
        header = record.record_header(
            "quant", self.name, run.training.run_group, status, outcome.started
        )
        content = header | {
            "trained": False,
            "arguments": {key: value for group in run for key, value in group.to_dict().items()},
            "given": self.output.given,
            "hardware": devices.describe_hardware(self.device) | {"devices": 1},
            "model": {
                "name": run.model.model_name_or_path,
                "adapter": run.model.lora_path,
                "type": self.source.config.model_type,
                "parameters": self.source.parameters,
            },
            "data": {split: examples.summary() for split, examples in self.splits.items()},
            "execution": {"compute_dtype": dtype_name(self.precision.compute)},
            **outcome.to_dict(self.plan, self.rejected.signature),
        }
        (folder / record.NAME).write_text(record.to_json(content), "utf-8")
        write_card(content, stock_class_name(self.source.plan.model), folder, self.output.path)

    def _calibration_examples(self, source: SourceModel) -> list[Example]:
        if "train" in self.splits:
            examples = calibration_data.calibration_examples(
                self.run, self.splits["train"], self.outcome.note
            )
        else:
            logger.info("There is no training data, so a shipped text calibrates.")
            positions = context_length(source.plan.model)
            examples = calibration_data.shipped_text("calibration", self.tokenizer, positions)
        self.outcome.count_calibration(examples)
        return examples

    def _scored_examples(self, source: SourceModel) -> dict[str, list[Example]]:
        width = source.config.get_text_config().hidden_size
        scored = calibration_data.scored_examples(self.splits, width, self.outcome.note)
        if "dev" in scored:
            self.outcome.checked = "dev"
        elif self.run.quant.max_perplexity_ratio:
            self.outcome.checked, scored[scores.CHECK_PREFIX] = calibration_data.check_examples(
                self._unscored_dev, self.tokenizer, context_length(source.plan.model)
            )
        return scored

    def _inspect(self, faults: Faults) -> None:
        run, args, model_args = self.run, self.run.training, without_tuning_fields(self.run.model)
        self.source = source = SourceModel(model_args, args.device, run.quant.skip_list_names or ())
        run.model.model_name_or_path = model_args.model_name_or_path  # an adapter may name it
        self.tokenizer, self.splits = load_tokenizer(model_args), dict[str, Any]()
        # Dev rows that the user did not ask to score. The perplexity check samples them.
        self._unscored_dev: Any = None
        with faults.gather():
            if run.quant.do_qat:
                self._check_training(faults)
            else:
                self._load_data()
        with faults.gather():
            self.benchmarks = BenchmarkSuite(args.tasks, self.tokenizer) if args.tasks else None
            if self.benchmarks:
                self.benchmarks.check_fit(context_length(source.plan.model))
        dtype = source.dtype if args.save_dtype == "auto" else getattr(torch, args.save_dtype)
        self.plan = ExportPlan(run.quant, source, self.tokenizer, self.name, dtype)
        check_system_prompt(run.model, self.tokenizer, in_gguf=run.quant.export_format == "gguf")

    def _load_data(self) -> None:
        positions = context_length(self.source.plan.model)
        self.splits = calibration_data.load_data(self.run, self.tokenizer, positions)
        if "dev" not in self.run.training.splits:
            self._unscored_dev = self.splits.pop("dev", None)
        check_examples_fit(self.source.plan.model, self.splits)
        if self.run.data.eval_with_do_generation:
            for split in self.splits.keys() - {"train"}:
                check_has_prompts(self.splits[split])

    def _check_training(self, faults: Faults) -> None:
        if self.source.scheme:
            raise InputError(
                "do_qat trains floats, and this model is quantized. Use the float one."
            )
        model_args, args = qat_arguments(self.run.model, self.run.training)
        load = functools.partial(read_splits, allow_running_text=True)
        tokenizer, self.splits, found = preflight.collect_faults(
            model_args, self.run.data, args, load
        )
        self.tokenizer = tokenizer or self.tokenizer
        faults += found

    def _early_fallbacks(self) -> Iterator[str]:
        yield from self.plan.fallbacks
        if self.source.scheme:
            yield "The model is quantized already, so its errors add up. The float one loses less."
        if self.splits and not self.run.quant.do_qat:  # under QAT, the trainer reports these
            yield from (fallback for data in self.splits.values() for fallback in data.fallbacks)
            yield from filter(None, [self.precision.fallback])

    def _with_progress(self, layers: Iterator[Weights]) -> Iterator[Weights]:
        """Shows progress, and explains errors here so that the writer does not blame the disk."""
        total, quiet = len(self.source.plan.layers) + 1, self.run.training.disable_tqdm
        with self._explaining_model_errors():
            yield from tqdm(layers, "Quantizing", total, leave=False, disable=quiet)

    @contextmanager
    def _explaining_model_errors(self) -> Iterator[None]:
        try:
            with explaining_errors(), devices.explaining_memory_errors(_MEMORY_ADVICE):
                yield
        except ScullerError:
            raise
        except Exception as error:  # the model's own code may raise anything
            raise ScullerError(
                f"This {self.source.config.model_type} model cannot be run a layer at a time: "
                f"{first_line(error)}. To round its weights without running it, choose a "
                "weight-only quant_type with do_ptq, and set max_perplexity_ratio to 0."
            ) from error
