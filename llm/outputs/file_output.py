"""An output that is a file or a few, in a folder that it shares with others."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from llm.arguments.base import Arguments
from llm.outputs import commit, inventory
from llm.outputs.inventory import Inventory
from llm.outputs.output import Output

_MOST_LINKS = 8


class FileOutput(Output):
    """Such files have no inventory, so a subclass recognizes its own by their content."""

    def __init__(
        self, command: str, *groups: Arguments, path: Path, endings: Sequence[str] = ("",)
    ) -> None:
        """The files are `path` with each of the endings."""
        for _ in range(_MOST_LINKS):  # a link and its target must lead to one lock
            if endings == ("",) and path.is_symlink() and not commit.is_temporary_link(path):
                path = path.parent / path.readlink()
        super().__init__(command, *groups, path=path)
        self.folder, self.names = path.parent, [path.name + ending for ending in endings]

    def is_ours(self, file: Path) -> bool:
        raise NotImplementedError

    @property
    def inventory(self) -> Inventory:
        around = inventory.read_inventory(self.folder)
        if taken := around.files.intersection(self.names):
            return Inventory(around.command, around.job, around.finished, taken)
        paths = (self.folder / name for name in self.names)
        files = frozenset(path.name for path in paths if path.is_file() and self.is_ours(path))
        return Inventory(self.command, "", True, files) if files else Inventory()

    def hidden(self, name: str) -> Path:
        tag = hashlib.sha256(os.fsencode(self.path.name)).hexdigest()[:12]  # a name may be long
        return super().hidden(f"{tag}-{name}")

    def _foreign(self, earlier: Inventory) -> list[str]:
        others = (name for name in self.names if name not in earlier.files)
        return [name for name in others if os.path.lexists(self.folder / name)]

    def _checkpoints(self) -> list[Path]:
        return []

    def _stage_inventory(self, new: Inventory, staged: Path) -> set[str]:
        return set()
