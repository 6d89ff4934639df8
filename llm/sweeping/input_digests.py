"""Tells whether the model and the data of a finished job have changed, by their content."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from llm.data.cache import file_digest
from llm.data.sources.folders import (
    corpus_splits,
    data_files,
    is_corpus_file,
    is_document_folder,
    split_paths,
)
from llm.errors import InputError
from llm.outputs.inputs import data_paths, model_paths
from llm.outputs.inventory import without_results
from llm.stored import may_change_unnoticed
from llm.sweeping.jobs import Job

# By path: a file's size and times, and the digest that it had with them.
Digests = dict[str, dict[str, Any]]


class InputDigests:
    """A file is read again only if it was touched or is on tmpfs, so a rerun skips most models."""

    def __init__(self, root: Path, earlier: Iterable[Digests]) -> None:
        self.root = root
        self._known = {path: seen for digests in earlier for path, seen in digests.items()}

    def files(self, job: Job) -> list[Path]:
        """The job's local input files, except those that the sweep itself writes."""
        settings = job.settings()
        found = [file for _, path in model_paths(settings) for file in _model_files(path)]
        found += [file for key, path in data_paths(settings) for file in _data_files(key, path)]
        files = (file.absolute() for file in found if file.is_file())
        return [file for file in files if self.root not in file.parents]

    def digests(self, job: Job) -> Digests:
        return {str(file): self._digest(file) for file in self.files(job)}

    def change(self, job: Job, earlier: Digests) -> str | None:
        """A file that is new, changed or gone. One that was copied or moved is the same."""
        now = self.digests(job)
        for these, those in ((now, earlier), (earlier, now)):
            known = {seen["sha256"] for seen in those.values()}
            if path := next((p for p, seen in these.items() if seen["sha256"] not in known), None):
                return path
        return None

    def _digest(self, file: Path) -> dict[str, Any]:
        stat = file.stat()
        stamp = [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]  # no program can set the last
        if self._known.get(str(file), {}).get("stamp") != stamp or may_change_unnoticed(file):
            self._known[str(file)] = {"stamp": stamp, "sha256": file_digest(file)}
        return self._known[str(file)]


def _model_files(path: Path) -> list[Path]:
    return [path, *(file for file in path.glob("[!.]*") if file.suffix != ".md")]


def _data_files(key: str, path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    if key != "data_path":  # only what is read, since the sweep's own config may lie there too
        with suppress(InputError):
            splits = corpus_splits(path) if is_document_folder(path, None) else split_paths(path)
            paths = [each for paths in splits.values() for each in paths]
            files = [f for each in paths for f in (data_files(each) if each.is_dir() else [each])]
            if files and not any(
                file.name in ("state.json", "dataset_dict.json") for file in files
            ):
                yield from files
                return
    inside = (file for depth in ("[!.]*", "[!.]*/[!.]*") for file in path.glob(depth))
    for file in without_results(inside):
        if file.suffix == ".arrow" or (is_corpus_file(file) and file.suffix != ".md"):
            yield file
