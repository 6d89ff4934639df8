"""The eval command's folder: its journal while it runs, and then its report and record."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from llm.arguments import InferenceArgument, TaskArgument
from llm.arguments.commands.evaluate import EvalOutputArgument
from llm.errors import ScullerError
from llm.evaluation.report import Report
from llm.inference.device_map import devices_of
from llm.inference.engine import Engine
from llm.inference.loading import model_identity
from llm.modeling.devices import describe_hardware, peak_memory
from llm.modeling.precision import dtype_name
from llm.outputs import Output
from llm.outputs.journal import Journal
from llm.reporting import record

logger = logging.getLogger(__name__)


class EvalOutput(Output):
    def __init__(
        self, args: EvalOutputArgument, model: InferenceArgument, tasks: TaskArgument
    ) -> None:
        super().__init__("eval", model, tasks, args)
        self.args, self.tasks, self.started = args, tasks.task or [], record.now()
        self.arguments = model.to_dict() | tasks.to_dict() | args.to_dict()

    @contextmanager
    def running(self, engine: Engine) -> Iterator[Journal]:
        self._journal = journal = Journal(self, model_identity(engine))
        earlier = record.read_record(self.path)
        is_unfinished = earlier and earlier["status"] != "finished"
        if earlier and is_unfinished and set(earlier["arguments"]["task"]) - set(self.tasks):
            journal.start_anew("on other tasks")
        if journal.answers:
            logger.info(f"Resuming, with the {len(journal.answers):,} answers so far.")
        self._write_status(engine, "running")
        try:
            yield journal
        except BaseException as error:
            was_stopped = isinstance(error, KeyboardInterrupt)
            with suppress(ScullerError, OSError):
                self._write_status(engine, "interrupted" if was_stopped else "failed")
            if was_stopped:
                logger.info("The answers so far are kept. Run the same command to resume.")
            raise

    def write_result(self, engine: Engine, report: Report) -> None:
        content: dict[str, Any] = self._record(engine, "finished") | {"tasks": report.tasks}
        content["fallbacks"] += report.fallbacks
        content["execution"] |= report.usage
        content["results"] = report.results | {
            "inference_tokens_per_second": report.usage["tokens_per_second"],
            "peak_memory_gib": sum(map(peak_memory, devices_of(engine.runner.model))) / 2**30,
        }
        with self.writing(finished=True, remove=[self._journal.name]) as staged:
            report.write(staged)
            (staged / record.NAME).write_text(record.to_json(content), "utf-8")

    def _write_status(self, engine: Engine, status: str) -> None:
        self.finish_commits()
        if not self.inventory.finished:  # an earlier result stays until the new one is complete
            with self.writing() as staged:
                text = record.to_json(self._record(engine, status))
                (staged / record.NAME).write_text(text, "utf-8")

    def _record(self, engine: Engine, status: str) -> dict[str, Any]:
        runner, loaded = engine.runner, engine.runner.model.sculler_loaded
        name = self.args.run_name or self.path.absolute().name
        places = getattr(runner.core, "hf_device_map", {"": runner.device})
        return record.record_header("eval", name, self.args.run_group, status, self.started) | {
            "trained": False,
            "arguments": self.arguments,
            "hardware": describe_hardware(runner.device)
            | {"devices": len(devices_of(runner.model)) * self.args.processes},
            "model": loaded.description,
            "execution": {
                "compute_dtype": dtype_name(runner.precision.compute),
                "device_map": {module: str(place) for module, place in places.items()},
                **runner.describe(),
            },
            "fallbacks": [*loaded.fallbacks, *runner.fallbacks],
        }
