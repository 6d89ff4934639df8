"""The eval command's folder: its journal while it runs, and then its report and record."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from llm.arguments import InferenceArgument, TaskArgument
from llm.arguments.evaluate import ReportArgument
from llm.arguments.paths import locate
from llm.checkpoint.folder import OutputFolder
from llm.errors import InputError, ScullerError
from llm.evaluation.journal import Journal
from llm.evaluation.loading import digest
from llm.evaluation.report import Report
from llm.inference.engine import Engine
from llm.inference.placing import devices_of
from llm.modeling.devices import describe_hardware, peak_memory
from llm.modeling.precision import dtype_name
from llm.reporting import record

logger = logging.getLogger(__name__)


class Output:
    """Building one refuses a folder that holds other work."""

    def __init__(self, args: ReportArgument, model: InferenceArgument, tasks: TaskArgument) -> None:
        self.args, self.started = args, record.now()
        self.arguments = model.to_dict() | tasks.to_dict() | args.to_dict()
        self.folder = folder = OutputFolder(locate(args.output_dir or ""))
        folder.check_writable()
        earlier = record.read_record(folder.path)
        if (
            folder.holds_model()
            or folder.checkpoints()
            or (earlier and earlier["command"] != "eval")
        ):
            raise InputError(f"{folder.path} holds a model or a run. Choose another output_dir.")
        names = {record.NAME, *Report.FILES} - set(folder.results())
        if foreign := sorted(name for name in names if (folder.path / name).exists()):
            raise InputError(
                f"{folder.path} holds {foreign[0]}, which Sculler did not write and never "
                "replaces. Choose another output_dir."
            )
        self.replaces = bool(earlier and earlier["status"] == "finished")
        if self.replaces and not args.overwrite_output_dir:
            raise InputError(
                f"{folder.path} holds a finished evaluation. Choose another output_dir, or set "
                "overwrite_output_dir."
            )

    @contextmanager
    def running(self, engine: Engine) -> Iterator[Journal]:
        runner = engine.runner
        config = json.loads(runner.core.config.to_json_string())
        identity = {
            "weights": runner.model.sculler_loaded.description["fingerprint"],
            "dtype": dtype_name(runner.precision.compute),
            "config": digest(str(config | {"transformers_version": None})),
        }
        with self.folder.locked():
            journal = Journal(self.folder.path, identity, self.args.overwrite_output_dir)
            if journal.answers:
                logger.info(f"Resuming, with the {len(journal.answers):,} answers so far.")
            self._note(engine, "running")
            try:
                yield journal
            except BaseException as error:
                was_stopped = isinstance(error, KeyboardInterrupt)
                with suppress(ScullerError, OSError):
                    self._note(engine, "interrupted" if was_stopped else "failed")
                if was_stopped:
                    logger.info("The answers so far are kept. Run the same command to go on.")
                raise
            journal.remove()

    def finish(self, engine: Engine, report: Report) -> None:
        content = self._record(engine, "finished")
        content["fallbacks"] += report.fallbacks
        content["execution"] |= report.usage
        content["results"] = report.results | {
            "inference_tokens_per_second": report.usage["tokens_per_second"],
            "peak_memory_gib": sum(map(peak_memory, devices_of(engine.runner.model))) / 2**30,
        }
        with self.folder.adding() as staged:
            report.write(staged)
        self._write(content | {"tasks": report.tasks})

    def _note(self, engine: Engine, status: str) -> None:
        if not self.replaces:  # an earlier result stays whole until the new one is
            self._write(self._record(engine, status))

    def _write(self, content: dict[str, Any]) -> None:
        with self.folder.adding() as staged:
            (staged / record.NAME).write_text(record.to_json(content), "utf-8")

    def _record(self, engine: Engine, status: str) -> dict[str, Any]:
        runner, loaded = engine.runner, engine.runner.model.sculler_loaded
        name = self.args.run_name or self.folder.path.absolute().name
        places = getattr(runner.core, "hf_device_map", {"": runner.device})
        return record.heading("eval", name, self.args.run_group, status, self.started) | {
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
