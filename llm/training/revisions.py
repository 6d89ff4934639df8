"""Makes all ranks of a run, and every later start of it, read the same commits from the hubs."""

from contextlib import suppress

from llm.arguments import ModelArgument, TrainingArguments
from llm.arguments.paths import MODEL_PATH_FIELDS
from llm.errors import InputError
from llm.hub.snapshots import pinned_commits, prefer_commits
from llm.modeling.hub.download import locate
from llm.modeling.loading.builder import prefer_resumed_commits
from llm.parallel.ranks import Ranks


def pin_revisions(model_args: ModelArgument, args: TrainingArguments) -> None:
    """Every rank calls it before it reads a hub. Rank 0 alone asks for the models' commits."""

    def pin() -> dict[str, str]:
        prefer_resumed_commits(args)
        if args.processes > 1:
            with suppress(InputError):  # the run's checks report it, together with any others
                for name in filter(None, (getattr(model_args, key) for key in MODEL_PATH_FIELDS)):
                    locate(name, model_args, weights=False)
        return pinned_commits()

    prefer_commits(Ranks().on_rank_zero(pin))
