"""A model's or a data set's repository on the Hugging Face hub."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import constants, get_token, hf_hub_download
from huggingface_hub.errors import GatedRepoError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from llm.hub.errors import HIDDEN, PASSING_FAILURES, HubError, MissingRevisionError
from llm.hub.repository import Repository

_RETRIES, _PARALLEL_DOWNLOADS = 5, 8
_LOG_IN = "set HF_TOKEN or run `hf auth login`"


class HuggingFaceRepo(Repository):
    hub, default_branch = "Hugging Face", "main"

    def __init__(self, name: str, token: str | None = None, kind: str = "model") -> None:
        self.name, self.token, self.kind = name, token or get_token(), kind
        self.key = f"{kind}s/{name}"
        self.cache = Path(constants.HF_HUB_CACHE).absolute() / self.key.replace("/", "--")

    def resolve(self, revision: str, retries: bool) -> tuple[str, list[str]]:
        # This is the request of the client's `repo_info`, which would never try it again.
        reply = http_backoff(
            "GET",
            f"{constants.ENDPOINT}/api/{self.key}/revision/{quote(revision, safe='')}",
            headers=build_hf_headers(token=self.token),
            timeout=constants.HF_HUB_ETAG_TIMEOUT,
            max_retries=_RETRIES if retries else 0,
            retry_on_status_codes=PASSING_FAILURES if retries else (),
        )
        if reply.headers.get("X-Error-Code") == "RevisionNotFound":
            raise MissingRevisionError(revision)
        if reply.status_code in HIDDEN:
            raise HubError(f"it is not there, or is private. Check the name, or {_LOG_IN}")
        hf_raise_for_status(reply)
        found = reply.json()
        return found["sha"], [file["rfilename"] for file in found["siblings"]]

    def download(self, commit: str, names: Sequence[str], folder: Path) -> None:
        def download_one(name: str) -> None:
            hf_hub_download(self.name, name, revision=commit, token=self.token)

        threads = ThreadPoolExecutor(_PARALLEL_DOWNLOADS)
        try:
            list(threads.map(download_one, names))
        except GatedRepoError:
            raise HubError(f"it is gated. Ask for access on its page, and {_LOG_IN}") from None
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
