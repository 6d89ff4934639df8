"""The repositories that a result can go to, behind one interface."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    get_token,
)
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

from llm import __version__
from llm.arguments.hub import UPLOAD_FIELDS, HubArgument, hub_name_of
from llm.hub import aistudio
from llm.hub.errors import HubError

_MESSAGE = f"Upload with Sculler {__version__}"


class Destination(ABC):
    hub: str
    switch: str
    login: str  # the ways to give a token
    token: str | None
    # Our model card has Hugging Face's metadata, which other hubs check against their own rules.
    takes_card = False

    def __init__(self, args: HubArgument) -> None:
        self.args = args
        name_field, self.private_field, *_ = UPLOAD_FIELDS[self.switch]
        self.name: str = getattr(args, name_field)
        self.private: bool = getattr(args, self.private_field)

    def __str__(self) -> str:
        return f"{self.name} on {self.hub}"

    @abstractmethod
    def is_public(self) -> bool | None:
        """None if there is no such repository yet. A token that the hub refuses is an error."""

    @abstractmethod
    def create(self) -> None: ...

    @abstractmethod
    def files(self) -> Collection[str]: ...

    @abstractmethod
    def commit(self, files: Mapping[str, Path], removed: Collection[str]) -> None:
        """Makes one commit. Returns only if the repository then holds every file."""

    def name_of(self, folder: Path) -> str | None:
        """What users of this hub would call the model in a local folder, if that is known."""
        return hub_name_of(folder.absolute().as_posix())


class HuggingFace(Destination):
    hub, switch, login = "Hugging Face", "push_to_hub", "hub_token or HF_TOKEN"
    takes_card = True

    def __init__(self, args: HubArgument) -> None:
        super().__init__(args)
        self.token = args.hub_token or get_token()
        self.api = HfApi(token=self.token)

    def is_public(self) -> bool | None:
        try:
            account = self.api.whoami()
        except HfHubHTTPError as error:
            if error.response.status_code == HTTPStatus.UNAUTHORIZED:
                raise HubError(f"it refuses the token. Check {self.login}") from None
            raise
        if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise HubError(f"the token can only read. Set {self.login} to one that can write")
        try:
            return not self.api.model_info(self.name).private
        except RepositoryNotFoundError:
            return None

    def create(self) -> None:
        self.api.create_repo(self.name, private=self.private)

    def files(self) -> Collection[str]:
        return self.api.list_repo_files(self.name)

    def commit(self, files: Mapping[str, Path], removed: Collection[str]) -> None:
        changes: list[CommitOperation] = [CommitOperationDelete(name) for name in removed]
        changes += [CommitOperationAdd(name, path) for name, path in files.items()]
        self.api.create_commit(self.name, changes, commit_message=_MESSAGE)
        if lost := sorted(files.keys() - set(self.files())):
            raise HubError(f"{lost[0]} was left out. Check the repository's .gitignore")


class AIStudio(Destination):
    hub, switch, login = "AI Studio", "save_to_aistudio", aistudio.LOGIN

    def __init__(self, args: HubArgument) -> None:
        super().__init__(args)
        self.repo = aistudio.AIStudioRepo(self.name, args.aistudio_token)
        self.token = self.repo.token

    def is_public(self) -> bool | None:
        return self.repo.is_public() if self.repo.exists() else None

    def create(self) -> None:
        is_chosen = self.args.is_set("aistudio_repo_license")
        self.repo.create(self.private, self.args.aistudio_repo_license if is_chosen else None)

    def files(self) -> Collection[str]:
        return self.repo.files().keys()

    def commit(self, files: Mapping[str, Path], removed: Collection[str]) -> None:
        self.repo.commit(files, removed, _MESSAGE)

    def name_of(self, folder: Path) -> str | None:
        return aistudio.cached_name(folder) or super().name_of(folder)


DESTINATIONS = {kind.switch: kind for kind in (HuggingFace, AIStudio)}
