"""A trainer's output folder. An earlier result stays there until the new model is saved."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from llm import atomic
from llm.arguments import TrainingArguments
from llm.arguments.base import Arguments
from llm.checkpoint.checkpoints import checkpoints_in
from llm.errors import InputError
from llm.evaluation.replies import GENERATED_FILE
from llm.outputs import Output
from llm.outputs.inventory import Inventory
from llm.parallel.ranks import Ranks
from llm.reporting import record

ROLLOUTS_FILE = "rollouts.jsonl"


class RunOutput(Output):
    """When it is claimed with `resumes`, `find_start` decides what training may replace."""

    def __init__(self, command: str, *groups: Arguments | None) -> None:
        super().__init__(command, *groups)
        self._is_training = False
        # The files of the result that this run will replace, and the records that wait for that.
        self._earlier: set[str] = set()
        self._waiting: dict[str, str] = {}
        # This run's records, which stay when it saves a model.
        self._records: set[str] = set()

    @property
    def holds_result(self) -> bool:
        """Whether it holds more than the files that a run writes while it trains."""
        inventory = self.inventory
        return inventory.finished or bool(
            inventory.files - {record.NAME, GENERATED_FILE, ROLLOUTS_FILE}
        )

    def begin_training(self, is_resumed: bool) -> None:
        inventory, self._is_training = self.inventory, True
        if is_resumed and inventory.job:  # so it still owns what it saved elsewhere
            self.job = inventory.job
        files = set(inventory.files)
        if self.holds_result:
            self._earlier = files
        elif is_resumed:
            self._records = files
        self.begin(remove=files - self._earlier - self._records)

    def continue_training(self) -> None:
        """Takes over from another trainer of this same job, whose records stay."""
        self._is_training = True
        self._records = set(self.inventory.files) & {record.NAME, ROLLOUTS_FILE}

    def write_record(self, name: str, text: str) -> None:
        """Writes a record, or holds it back while an earlier result is still in the folder."""
        if self.is_locked and (self._earlier or not self._is_training):
            self._waiting[name] = text
            return
        self._waiting.pop(name, None)
        with self.writing(finished=None if self._is_training else True) as staged:
            (staged / name).write_text(text, "utf-8")
        self._records.add(name)

    @contextmanager
    def saving_model(self) -> Iterator[Path]:
        """Gives a staging folder for the model, which replaces any earlier one."""
        self._records |= self._waiting.keys()
        remove = self.inventory.files - self._records
        with self._with_waiting(None if self._is_training else True, remove) as staged:
            yield staged
        self._earlier = set()

    @contextmanager
    def finishing(self) -> Iterator[Path]:
        """Stages the final records. An earlier model is removed only under overwrite_output_dir."""
        remove = self._earlier - self._records if self.overwrite else set()
        with self._with_waiting(True, frozenset(remove)) as staged:
            yield staged
            self._records.update(atomic.files_in(staged))
        self._earlier = set()

    @contextmanager
    def _with_waiting(self, finished: bool | None, remove: frozenset[str]) -> Iterator[Path]:
        with self.writing(finished, remove) as staged:
            for name, text in self._waiting.items():
                (staged / name).write_text(text, "utf-8")
            yield staged
        self._waiting.clear()

    def _check_earlier(self, earlier: Inventory, resumes: bool) -> None:
        if resumes:
            return
        if checkpoints_in(self.path) or record.read_record(self.path).get("trained"):
            raise InputError(
                f"{self.path} holds a training run, whose results this would replace. "
                "Choose another output_dir."
            )
        super()._check_earlier(earlier, resumes)


def claimed_for_command(
    output: Output, args: TrainingArguments, resumes: bool
) -> AbstractContextManager[None]:
    """A dry run and the autotuner's benchmark write nothing, so they claim nothing."""
    if args.dry_run or args.autotuner_benchmark:
        return nullcontext()
    try:
        Ranks().on_rank_zero(output.check_writable)
    except InputError:  # there is nothing to claim, and the checks name this with the other faults
        return nullcontext()
    return Ranks().claim_output(output, resumes)
