"""A repository on AI Studio, through its SDK.

The SDK prints most failures and carries on, so we check the result of each transfer ourselves.
"""

import base64
import hashlib
import io
import logging
import os
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from http import HTTPStatus
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import quote

from llm import atomic
from llm.errors import InputError
from llm.hub.errors import HIDDEN, HubError, MissingRevisionError
from llm.hub.repository import Repository

LOGIN = "aistudio_token or AISTUDIO_ACCESS_TOKEN"
_BRANCH = "master"
# Inside the SDK's cache, which has only one folder for all commits of a repository.
_SNAPSHOTS = ".sculler"
_COMMIT_TIMEOUT = 600


class AIStudioRepo(Repository):
    hub, default_branch = "AI Studio", _BRANCH

    def __init__(self, name: str, token: str | None) -> None:
        self.name, self._sdk = name, _import_sdk()
        self._sdk.file_download.init()  # reads the saved login
        self.token = token or os.environ.get("AISTUDIO_ACCESS_TOKEN", "").strip() or None
        host = os.environ.get("STUDIO_GIT_HOST", self._sdk.config.STUDIO_GIT_HOST_DEFAULT)
        self._url = f"{host}/api/v1/repos/{name}"
        self.key = f"aistudio/{name}"
        root = Path(self._sdk.file_download.get_model_cache_root())
        self.cache = root.absolute() / _SNAPSHOTS / name

    def exists(self) -> bool:
        status = self._status(self.token)
        if self.token and status == HTTPStatus.UNAUTHORIZED:
            raise HubError(f"it refuses the token. Check {LOGIN}")
        return status == HTTPStatus.OK

    def is_public(self) -> bool:
        """Whether it can be read without a token. The SDK reports this only on creation."""
        return self._status(None) == HTTPStatus.OK

    def files(self) -> dict[str, str]:
        """Each file's name, with its git id."""
        return self._tree(_BRANCH)[1]

    def resolve(self, revision: str, retries: bool) -> tuple[str, list[str]]:
        if not self.exists():
            raise HubError(f"it is not there, or is private. Check the name, and {LOGIN}")
        if revision != _BRANCH and self._status(self.token, revision) != HTTPStatus.OK:
            raise MissingRevisionError(revision)
        commit, files = self._tree(revision)
        return commit, list(files)

    def download(self, commit: str, names: Sequence[str], folder: Path) -> None:
        """Goes through the SDK's cache, so that a file that two commits share comes only once."""
        # The SDK's own lock makes a second process skip the file, and report success.
        with atomic.locked(self.cache):
            for name in [name for name in names if not (folder / name).is_file()]:
                file = self._download_to_cache(commit, name)
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                try:
                    (folder / name).hardlink_to(file)
                except OSError:  # without hard links, the snapshot takes the SDK's copy
                    file.replace(folder / name)

    def _tree(self, revision: str) -> tuple[str, dict[str, str]]:
        with _muted():
            tree, found = self._sdk.snapshot_download.get_model_files(
                self.name, revision, self.token
            )
        files = {entry["path"]: entry["sha"] for entry in tree if entry["type"] != "tree"}
        return found["Revision"], files

    def _download_to_cache(self, commit: str, name: str) -> Path:
        # These are the steps of the SDK's `file_download`, without its usage report.
        steps, (scratch, cache) = self._sdk.file_download, self._cache()
        file, partial = Path(cache.get_root_location(), name), scratch / name
        with _muted() as printed:
            info = steps.get_git_info(self.name, name, commit, self.token)
            if "error_code" in info:
                raise HubError(f"{name}: HTTP {info['biz_code']}. Try again")
            if cache.exists(info) and _size(file) == info["size"]:
                return file
            shutil.rmtree(scratch)  # its pieces may be of another version
            url = f"{self._url}/media/{quote(name, safe='')}?ref={commit}"
            steps.download_file(url, info, str(scratch), cache, token=self.token)
            if _size(partial) == info["size"]:  # after a retry, the SDK leaves a whole file here
                cache.put_file(info, str(partial))
            if not cache.exists(info) or _size(file) != info["size"]:
                full = "No space left" in printed.getvalue()
                raise HubError(
                    f"{name} did not arrive whole. "
                    f"Check {'the free space in ' + str(file.parent) if full else 'the network'}"
                )
        return file

    def create(self, private: bool, license: str | None) -> None:
        # This is the request of the SDK's `create_repo`, which would default to Apache's license.
        fields = {"repoType": int(not private), "repoName": self.name.partition("/")[2]}
        fields |= {"modelName": self.name, "desc": ""} | ({"license": license} if license else {})
        with _muted():
            reply = self._sdk.hub.request_aistudio_hub(**fields, token=self.token)
        if reply.get("errorCode") or "error_code" in reply:
            cause = reply.get("errorMsg") or reply.get("error_msg")
            hint = "" if license else ". If it asks for a license, set aistudio_repo_license"
            raise HubError(f"it could not be created: {cause}{hint}")
        if not self.exists():  # the request has no place for the owner
            raise HubError(
                "AI Studio created that name under the token's own account instead. Give that "
                "account as the owner, or create the repository on the website"
            )

    def commit(self, files: Mapping[str, Path], removed: Collection[str], message: str) -> None:
        """Adds and removes files in one commit, and checks that the repository then has them.

        The SDK cannot remove a file, and it commits whichever files got through. So it only sends
        the large files to storage, and we make the commit, through the same Gitea API as it does.
        """
        import requests

        hashes, held = self._send_large_files(files), self.files()
        changes: list[dict[str, Any]] = [
            {"operation": "delete", "path": name, "sha": held[name]} for name in removed
        ]
        for name, file in files.items():
            content = _pointer(hashes[name], file) if name in hashes else file.read_bytes()
            change = {"path": name, "lfsPointer": name in hashes, "operation": "create"}
            change |= {"operation": "update", "sha": held[name]} if name in held else {}
            changes.append(change | {"content": base64.b64encode(content).decode()})
        reply = requests.post(
            f"{self._url}/contents",
            headers={
                "Authorization": f"token {self.token}",
                "SDK-Version": self._sdk.requests.hub.VERSION,
            },
            json={"branch": _BRANCH, "message": message, "files": changes},
            timeout=_COMMIT_TIMEOUT,
        )
        if not reply.ok:
            raise HubError(f"it refuses the commit with HTTP {reply.status_code}")
        held = self.files()
        for name, file in files.items():
            if held.get(name) not in _git_ids(file, hashes.get(name)):
                raise HubError(f"{name} did not arrive, so the repository may be incomplete")

    def _send_large_files(self, files: Mapping[str, Path]) -> dict[str, str]:
        """Returns the SHA-256 of each file that went to git-lfs's storage."""
        accepted: list[tuple[str, str, bool, str]] = []

        def keep(file_quads: list[Any], **_: Any) -> None:
            accepted.extend(file_quads)

        with _muted() as printed, patch.object(self._sdk.hub, "commit_files", keep):
            for folder in dict.fromkeys(path.parents[n.count("/")] for n, path in files.items()):
                names = [name for name, path in files.items() if path == folder / name]
                self._sdk.hub.upload_folder(
                    repo_id=self.name, folder_path=folder, allow_patterns=names, token=self.token
                )
        if lost := sorted(files.keys() - {name for name, *_ in accepted}):
            _, _, reason = printed.getvalue().partition(f"{lost[0]}: ")
            why = f" ({reason.splitlines()[0].strip()})" if reason else ""
            raise HubError(f"{lost[0]} did not arrive{why}, so nothing was committed")
        return {name: sha256 for name, _, is_large, sha256 in accepted if is_large}

    def _cache(self) -> tuple[Path, Any]:
        scratch, cache = self._sdk.file_download.create_temporary_directory_and_cache(self.name)
        return Path(scratch), cache

    def _status(self, token: str | None, revision: str = _BRANCH) -> int:
        """The SDK has one error for every status, and cannot leave a saved token out."""
        import requests

        reply = requests.get(
            f"{self._url}/git/trees/{quote(revision, safe='')}",
            headers={"Authorization": f"token {token}"} if token else {},
            timeout=self._sdk.config.CONNECTION_TIMEOUT,
        )
        if reply.status_code not in (HTTPStatus.OK, HTTPStatus.BAD_REQUEST, *HIDDEN):
            raise HubError(f"it answers with HTTP {reply.status_code}. Try again later")
        return reply.status_code


def cached_name(folder: Path) -> str | None:
    """The repository's name, if this folder is in the SDK's cache."""
    root = Path(_import_sdk().file_download.get_model_cache_root())
    if folder.resolve().is_relative_to(snapshots := root.resolve() / _SNAPSHOTS):
        return "/".join(folder.resolve().relative_to(snapshots).parts[:2])
    if folder.resolve().parent.parent != root.resolve():
        return None
    return "/".join(folder.resolve().parts[-2:]).replace("___", ".")  # its spelling of a dot


def _import_sdk() -> Any:
    try:
        import aistudio_sdk.file_download
        import aistudio_sdk.snapshot_download
    except ImportError:
        raise InputError("AI Studio needs its SDK. Run `pip install aistudio-sdk`.") from None
    return aistudio_sdk


@contextmanager
def _muted() -> Iterator[io.StringIO]:
    """Hides the SDK's prints and logs, which quote the server's full replies."""
    root, stand_in = logging.getLogger(), logging.NullHandler()
    disabled = root.manager.disable
    # Logging to a bare root, as the SDK does, gives it a handler that repeats all our lines.
    root.addHandler(stand_in)
    logging.disable()
    try:
        with redirect_stdout(io.StringIO()) as printed:
            yield printed
    finally:
        logging.disable(disabled)
        root.removeHandler(stand_in)


def _size(file: Path) -> int | None:
    return file.stat().st_size if file.is_file() else None


def _pointer(sha256: str, file: Path) -> bytes:
    """What git holds for a large file. Like the SDK's, it lacks git-lfs's final newline."""
    spec = "https://git-lfs.github.com/spec/v1"
    return f"version {spec}\noid sha256:{sha256}\nsize {file.stat().st_size}".encode()


def _git_ids(file: Path, sha256: str | None) -> set[str]:
    """The ids that git may know this file by. `sha256` is given for a large file."""
    pointer = sha256 and _pointer(sha256, file)
    contents = (pointer, pointer + b"\n") if pointer else (file.read_bytes(),)
    return {hashlib.sha1(b"blob %d\0%b" % (len(each), each)).hexdigest() for each in contents}
