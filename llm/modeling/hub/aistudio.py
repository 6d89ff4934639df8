"""A repository on AI Studio, through its SDK.

The SDK prints most failures and carries on, so we check the result of each transfer ourselves.
"""

import hashlib
import io
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import FileLock

from llm.errors import InputError
from llm.modeling.hub.errors import HubError

LOGIN = "aistudio_token or AISTUDIO_ACCESS_TOKEN"
_BRANCH = "master"
_HIDDEN = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)


class Repo:
    def __init__(self, name: str, token: str | None) -> None:
        self.name, self._sdk = name, _import_sdk()
        self._sdk.file_download.init()  # reads the saved login
        self.token = token or os.environ.get("AISTUDIO_ACCESS_TOKEN", "").strip() or None
        host = os.environ.get("STUDIO_GIT_HOST", self._sdk.config.STUDIO_GIT_HOST_DEFAULT)
        self._url = f"{host}/api/v1/repos/{name}"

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
        with _muted():
            tree, _ = self._sdk.snapshot_download.get_model_files(self.name, _BRANCH, self.token)
        return {entry["path"]: entry["sha"] for entry in tree if entry["type"] != "tree"}

    @contextmanager
    def cached(self) -> Iterator[tuple[Path, dict[str, str]]]:
        """Locks its folder in the SDK's cache, and yields that folder and the remote files."""
        if not self.exists():
            raise HubError(f"it is not there, or is private. Check the name, and {LOGIN}")
        # The SDK's own lock makes a second process skip the file, and report success.
        lock = Path(self._sdk.file_download.get_model_cache_root(), f"{self.name}.lock")
        lock.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):
            files, (_, cache) = self.files(), self._cache()
            # A file that was deleted from the repository would still be loaded from the cache.
            for name in {entry["Path"] for entry in cache.cached_files} - files.keys():
                cache.remove_if_exists({"path": name})
            yield Path(cache.get_root_location()).absolute(), files

    def download(self, name: str) -> None:
        """Brings one file up to date, inside `cached`."""
        # These are the steps of the SDK's `file_download`, without its usage report.
        steps, (scratch, cache) = self._sdk.file_download, self._cache()
        file, partial = Path(cache.get_root_location(), name), scratch / name
        with _muted() as printed:
            info = steps.get_git_info(self.name, name, _BRANCH, self.token)
            if "error_code" in info:
                raise HubError(f"{name}: HTTP {info['biz_code']}. Try again")
            if cache.exists(info) and _size(file) == info["size"]:
                return
            shutil.rmtree(scratch)  # its pieces may be of another version
            url = f"{self._url}/media/{quote(name, safe='')}"
            steps.download_file(url, info, str(scratch), cache, token=self.token)
            if _size(partial) == info["size"]:  # after a retry, the SDK leaves a whole file here
                cache.put_file(info, str(partial))
            if not cache.exists(info) or _size(file) != info["size"]:
                full = "No space left" in printed.getvalue()
                raise HubError(
                    f"{name} did not arrive whole. "
                    f"Check {'the free space in ' + str(file.parent) if full else 'the network'}"
                )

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

    def upload(self, folder: Path, names: Sequence[str], message: str) -> None:
        """Commits these files of the folder, and checks that the repository then holds them."""
        with _muted() as printed:
            self._sdk.hub.upload_folder(
                repo_id=self.name,
                folder_path=folder,
                allow_patterns=list(names),
                commit_message=message,
                token=self.token,
            )
        held = self.files()
        if lost := [name for name in names if held.get(name) not in _git_ids(folder / name)]:
            _, _, reason = printed.getvalue().partition(f"{lost[0]}: ")
            why = f" ({reason.splitlines()[0].strip()})" if reason else ""
            raise HubError(f"{lost[0]} did not arrive{why}, so the repository may be incomplete")

    def _cache(self) -> tuple[Path, Any]:
        scratch, cache = self._sdk.file_download.create_temporary_directory_and_cache(self.name)
        return Path(scratch), cache

    def _status(self, token: str | None) -> int:
        """The SDK has one error for every status, and cannot leave a saved token out."""
        import requests

        reply = requests.get(
            f"{self._url}/git/trees/{_BRANCH}",
            headers={"Authorization": f"token {token}"} if token else {},
            timeout=self._sdk.config.CONNECTION_TIMEOUT,
        )
        if reply.status_code not in (HTTPStatus.OK, *_HIDDEN):
            raise HubError(f"it answers with HTTP {reply.status_code}. Try again later")
        return reply.status_code


def cached_name(folder: Path) -> str | None:
    """The repository's name, if this folder is in the SDK's cache."""
    root = Path(_import_sdk().file_download.get_model_cache_root())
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


def _git_ids(file: Path) -> set[str]:
    """The ids that git may know this file by: its own, or that of an LFS pointer to it."""
    size = file.stat().st_size
    blob, content = hashlib.sha1(b"blob %d\0" % size), hashlib.sha256()
    with file.open("rb") as stream:
        while chunk := stream.read(2**20):
            blob.update(chunk)
            content.update(chunk)
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{content.hexdigest()}\n"
    # The SDK's pointers lack the final newline of git-lfs's.
    texts = (f"{pointer}size {size}{end}".encode() for end in ("", "\n"))
    return {
        blob.hexdigest(),
        *(hashlib.sha1(b"blob %d\0%b" % (len(t), t)).hexdigest() for t in texts),
    }
