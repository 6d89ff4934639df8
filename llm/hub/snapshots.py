"""Pins each repository to one commit, so that a run never mixes the files of two.

The hub is asked once, for the commit and the list of its files. That list is cached, and it alone
decides whether a file exists. A request that fails is therefore an error, and never means "absent".
"""

import json
import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from llm import atomic
from llm.errors import InputError, ScullerError
from llm.hub.errors import HubError, MissingRevisionError, redacting_token
from llm.hub.repository import Repository
from llm.stored import read_json_object

logger = logging.getLogger(__name__)

COMMIT = re.compile(r"[0-9a-f]{40}")
# Configs, tokenizers, templates and a model's own code.
_SETTINGS = re.compile(
    r"\w[\w.-]*\.(json|jinja|txt|model(\.v\w+)?|spm|bpe|codes|tiktoken|py)"
    r"|additional_chat_templates/\w[\w.-]*\.jinja"
)
_LISTING_VERSION = 1


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository, and its folder in the cache."""

    repo: Repository
    commit: str
    # None if another program filled the cache, and the hub could not be asked.
    listing: frozenset[str] | None
    # Why the commit is the cache's newest and not the hub's, if it is.
    failure: str | None = None

    @property
    def folder(self) -> Path:
        return self.repo.cache / "snapshots" / self.commit

    @property
    def files(self) -> frozenset[str]:
        return frozenset(atomic.files_in(self.folder)) if self.listing is None else self.listing

    def download(self, names: Iterable[str]) -> None:
        if missing := sorted(name for name in names if not (self.folder / name).is_file()):
            with redacting_token(self.repo.token):
                self.repo.download(self.commit, missing, self.folder)

    def download_settings(self) -> None:
        """Downloads all that a model's loader may read, but for the weights."""
        self.download(filter(_SETTINGS.fullmatch, self.files))
        self.folder.mkdir(parents=True, exist_ok=True)

    def confirm_absent(self, name: str) -> None:
        """Raises unless the repository is known to lack this file, which the folder lacks."""
        has_been_refused = (self.repo.cache / ".no_exist" / self.commit / name).exists()
        is_whole = (self.folder / ".gitattributes").exists()  # only `hf download` brings that
        if self.listing is None and not (has_been_refused or is_whole):
            raise InputError(
                f"The cache does not say whether {self.repo.name} has {name}, and {self.repo.hub} "
                f"could not be asked: {self.failure}. Try again, or run `hf download "
                f"{self.repo.name}` where the hub answers."
            )


# Both are keyed by the repository, with `@REVISION` if one was asked for. A preferred commit is
# one that a checkpoint or another rank has pinned.
_pinned: dict[str, Snapshot] = {}
_preferred: dict[str, str] = {}


def pin(repo: Repository, revision: str | None = None, is_optional: bool = False) -> Snapshot:
    """The repository at `revision`, or at its default branch, as this process first found it.

    With `is_optional`, the default branch stands in for a revision that no longer exists.
    """
    key = f"{repo.key}@{revision}" if revision else repo.key
    if key in _pinned and _pinned[key].repo.cache == repo.cache:
        return replace(_pinned[key], repo=repo)  # which may have a token that the first lacked
    default = repo.default_branch if is_optional or not revision else None
    *preferred, last = filter(None, (_preferred.get(key), revision, default))
    for each in preferred:
        try:
            return _remember(key, _find(repo, each))
        except MissingRevisionError:
            logger.warning(f"{repo.name} no longer has the commit {each}, so {last} is used.")
    return _remember(key, _find(repo, last))


def snapshot_at(folder: str | Path) -> Snapshot | None:
    """The pinned snapshot that has this folder, if any."""
    return next((each for each in _pinned.values() if each.folder == Path(folder)), None)


def find_file(folder: str | Path, name: str) -> Path | None:
    """A file of a model's folder, or None if the model is known to have none by that name."""
    if (file := Path(folder, name)).is_file():
        return file
    if snapshot := snapshot_at(folder):
        snapshot.confirm_absent(name)
    return None


def pinned_commits() -> dict[str, str]:
    """For a run's record and its checkpoints."""
    return dict(sorted((_preferred | {k: each.commit for k, each in _pinned.items()}).items()))


def prefer_commits(commits: Mapping[str, str]) -> None:
    """Makes this process read the commits that a checkpoint or another rank has pinned."""
    for key, commit in commits.items():
        if key not in _preferred and COMMIT.fullmatch(commit):
            _preferred[key] = commit
            if key in _pinned and _pinned[key].commit != commit:
                del _pinned[key]


def forget_commits(repo_name: str | None = None) -> None:
    """The next read of this repository, or of any, asks the hub for its newest commit again."""
    for pins in (_pinned, _preferred):
        for key in [key for key in pins if repo_name in (None, key.partition("/")[2])]:
            del pins[key]


def cache_fallbacks() -> list[str]:
    return [_fallback(each) for each in _pinned.values() if each.failure]


def _remember(key: str, snapshot: Snapshot) -> Snapshot:
    if snapshot.failure:
        logger.warning(_fallback(snapshot))
    _pinned[key] = snapshot
    return snapshot


def _fallback(snapshot: Snapshot) -> str:
    return (
        f"{snapshot.repo.name} is read from the cache, at commit {snapshot.commit[:10]}, because "
        f"{snapshot.repo.hub} could not be asked: {snapshot.failure}."
    )


def _find(repo: Repository, revision: str) -> Snapshot:
    is_commit, ref = bool(COMMIT.fullmatch(revision)), repo.cache / "refs" / revision
    if is_commit and (listing := _cached_listing(repo, revision)) is not None:
        return Snapshot(repo, revision, listing)
    cached = ref.read_text().strip() if ref.is_file() else None
    if is_commit and (repo.cache / "snapshots" / revision).is_dir():
        cached = revision
    try:
        with redacting_token(repo.token):
            commit, files = repo.resolve(revision, retries=cached is None)
    except HubError as error:
        if not cached or (isinstance(error, MissingRevisionError) and not is_commit):
            raise
        return Snapshot(repo, cached, _cached_listing(repo, cached), str(error).partition(". ")[0])
    if not COMMIT.fullmatch(commit):  # it becomes a folder's name
        raise HubError(f"it gives {commit!r:.60} as a commit. Check the hub's address")
    with suppress(ScullerError):  # a shared cache may be read-only
        if _cached_listing(repo, commit) is None:
            content = {"version": _LISTING_VERSION, "files": files}
            atomic.write_text(_listing_file(repo, commit), json.dumps(content))
        if not is_commit and commit != cached:
            _write_ref(repo, ref, commit)
    return Snapshot(repo, commit, frozenset(files))


def _write_ref(repo: Repository, ref: Path, commit: str) -> None:
    """It is staged outside `refs`, where Hugging Face's tools take every file for a branch."""
    with atomic.staging(_listing_file(repo, commit).parent) as staged:
        (staged / commit).write_text(commit)
        ref.parent.mkdir(parents=True, exist_ok=True)
        (staged / commit).replace(ref)


def _listing_file(repo: Repository, commit: str) -> Path:
    return repo.cache / "sculler" / f"{commit}.json"


def _cached_listing(repo: Repository, commit: str) -> frozenset[str] | None:
    saved = read_json_object(_listing_file(repo, commit))
    return frozenset(saved["files"]) if saved.get("version") == _LISTING_VERSION else None
