"""Weights & Biases: a resumed run continues its W&B run, and any layout can log its model."""

import os
import re
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers.integrations import WandbCallback
from transformers.trainer_callback import ExportableState

from llm import atomic
from llm.errors import ScullerError, first_line
from llm.training.checkpointing.saving import write_model

if TYPE_CHECKING:
    from llm.training.trainer import SFTTrainer

_VARIABLES = {
    "id": "WANDB_RUN_ID",
    "project": "WANDB_PROJECT",
    "entity": "WANDB_ENTITY",
    "resume": "WANDB_RESUME",
}


class ResumingWandbCallback(WandbCallback, ExportableState):
    """transformers' callback, whose run's address is saved in each checkpoint."""

    def __init__(self, trainer: "SFTTrainer") -> None:
        super().__init__()
        self._trainer = weakref.proxy(trainer)  # a cycle would keep the model in memory
        self.address: dict[str, str] = {}

    def state(self) -> dict[str, Any]:
        return {"args": {}, "attributes": {"address": self.address}}

    def setup(self, args: Any, state: Any, model: Any, **kwargs: Any) -> None:
        wandb, is_first = self._wandb, state.is_world_process_zero
        if is_first and wandb.run is None and self.address and self._is_continued():
            # W&B's own variables still decide, where the user has set them.
            asked = {key: os.environ.get(name) for key, name in _VARIABLES.items()}
            address = self.address | {key: value for key, value in asked.items() if value}
            wandb.init(**{"resume": "allow", "name": args.run_name} | address)
        super().setup(args, state, model, **kwargs)
        if is_first:
            self.address = {
                k: v for k in ("id", "project", "entity") if (v := getattr(wandb.run, k))
            }

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        """transformers saves the model here on one rank, which may hold only a part of it."""

    def log_model(self) -> None:
        """Logs the trained model, if `WANDB_LOG_MODEL` asks for it. Every rank calls it."""
        trainer, ranks = self._trainer, self._trainer.ranks
        if not ranks.on_rank_zero(lambda: self._log_model.is_enabled and self._initialized):
            return
        try:
            with ranks.shared_staging(lambda: atomic.staging(trainer.output.path)) as staged:
                write_model(trainer.parallel, trainer.processing_class, staged, trainer.save_dtype)
                ranks.gather(None)
                ranks.on_rank_zero(lambda: self._log_artifact(staged))
        except ScullerError as error:  # that is no reason to lose the trained model
            trainer.note(f"WANDB_LOG_MODEL: the model was not logged. {error}")

    def _is_continued(self) -> bool:
        """False for a run that branches off a checkpoint in another run's folder."""
        start, output = self._trainer.resumed_from, self._trainer.output.path
        return bool(start) and Path(start).resolve().parent == output.resolve()

    def _log_artifact(self, folder: Path) -> None:
        run = self._wandb.run
        summary = {k: v for k, v in dict(run.summary).items() if isinstance(v, int | float)}
        scores = {key: value for key, value in summary.items() if not key.startswith("_")}
        name = re.sub(r"[^\w.-]", "-", f"model-{run.name or run.id}", flags=re.ASCII)
        try:
            artifact = self._wandb.Artifact(name, "model", metadata=scores | {"final_model": True})
            artifact.add_dir(str(folder))  # W&B copies the files, and uploads them later
            run.log_artifact(artifact, aliases=["final_model"])
        except (self._wandb.Error, OSError, ValueError) as error:
            raise ScullerError(f"W&B says: {first_line(error)}.") from None
