"""What Sculler needs from a hub to read one of its repositories."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path


class Repository(ABC):
    name: str
    token: str | None
    # The hub's name in messages, and the repository's in a run's record.
    hub: str
    key: str
    default_branch: str
    # Its folder in the cache, laid out as Hugging Face's: `refs/BRANCH` and `snapshots/COMMIT/`.
    cache: Path

    @abstractmethod
    def resolve(self, revision: str, retries: bool) -> tuple[str, list[str]]:
        """Asks the hub for the commit that a branch, tag or commit names, and for its files."""

    @abstractmethod
    def download(self, commit: str, names: Sequence[str], folder: Path) -> None:
        """Puts these files of the commit into its `folder`. Each appears whole or not at all."""
