"""Where a model comes from, and where a result is uploaded to."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from llm.arguments.base import Arguments, UnusedReasons, option
from llm.arguments.paths import MODEL_PATH_FIELDS, resolve_path

# Each switch that uploads, with the fields that describe its repository. The first is its name.
UPLOAD_FIELDS = {
    "push_to_hub": ("hub_model_id", "hub_private_repo"),
    "save_to_aistudio": ("aistudio_repo_id", "aistudio_repo_private", "aistudio_repo_license"),
}


def hub_name_of(model: str) -> str | None:
    """A model's name on the Hugging Face hub, from that name or from its folder in the cache."""
    if snapshot := re.search(r"/models--([\w.-]+?)--([\w.-]+)/snapshots/[^/]+/?$", model):
        return "/".join(snapshot.groups())
    is_name = re.fullmatch(r"[\w-][\w.-]*(/[\w.-]+)?", model)
    return model if is_name and not resolve_path(model).exists() else None


def is_repo_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII))


def unused_revision(args: Any) -> Iterator[tuple[str, str]]:
    model = getattr(args, "model_name_or_path", None)
    if getattr(args, "model_revision", None) and model and resolve_path(model).is_dir():
        yield "model_revision", "the model is a folder here"


@dataclass(kw_only=True)
class HubArgument(Arguments):
    """The fields that every command with a model and a result has."""

    push_to_hub: bool = option(False, "Upload the saved model or adapter to the Hugging Face hub.")
    hub_model_id: str | None = option(
        None, "The Hugging Face repository to upload to, as `owner/name`."
    )
    hub_private_repo: bool = option(
        True, "Create the Hugging Face repository as private, and refuse to upload to a public one."
    )
    hub_token: str | None = option(
        None,
        "A Hugging Face access token, for uploads and gated models. If unset, `HF_TOKEN` or the "
        "saved login is used.",
        secret=True,
    )

    from_aistudio: bool = option(False, "Download models, tokenizers and adapters from AI Studio.")
    save_to_aistudio: bool = option(False, "Upload the saved model or adapter to AI Studio.")
    aistudio_repo_id: str | None = option(
        None, "The AI Studio repository to upload to, as `owner/name`."
    )
    aistudio_repo_private: bool = option(
        True, "Create the AI Studio repository as private, and refuse to upload to a public one."
    )
    aistudio_repo_license: str = option(
        "Apache License 2.0",
        "The license of a new AI Studio repository. It is sent only if you set this key.",
    )
    aistudio_token: str | None = option(
        None,
        "An AI Studio access token, for uploads and private models. If unset, "
        "`AISTUDIO_ACCESS_TOKEN` or the saved login is used.",
        secret=True,
    )

    upload_system_prompt: bool = option(
        True,
        "If false, the `default_system` prompt that the model was tuned with is removed from the "
        "uploaded files.",
    )

    def _resolve(self) -> Iterator[str]:
        for switch in self.uploads:
            field = UPLOAD_FIELDS[switch][0]
            if (name := getattr(self, field)) is None:
                yield f"{switch} needs {field}. Set it to the repository's owner/name."
            elif not is_repo_id(name):
                yield f"{field}: must be owner/name, in letters, digits and ._-"
        if self.save_to_aistudio and not self.aistudio_repo_license.strip():
            yield "aistudio_repo_license is empty. Name a license, or remove the key."
        revision = getattr(self, "model_revision", None)
        if revision and not re.fullmatch(r"\w[\w.+@-]*(/\w[\w.+@-]*)*", revision):
            yield "model_revision: must be the name of a branch or a tag, or a commit."
        for field in ("hub_token", "aistudio_token"):
            if (token := getattr(self, field)) is not None and not re.fullmatch(r"[!-~]+", token):
                yield f"{field}: must be one word in ASCII. Copy it again, or remove the key."

    @property
    def uploads(self) -> list[str]:
        """The switches that ask for an upload."""
        return [switch for switch in UPLOAD_FIELDS if getattr(self, switch)]

    def unused(self) -> Iterator[tuple[str, str]]:
        for switch, fields in UPLOAD_FIELDS.items():
            if switch not in self.uploads:
                yield from ((name, f"{switch} is off") for name in fields if self.is_set(name))
        sources = filter(None, (getattr(self, field, None) for field in MODEL_PATH_FIELDS))
        downloads = any(not resolve_path(source).is_dir() for source in sources)
        reasons = UnusedReasons()
        reasons.unless(self.uploads, "nothing is uploaded", "upload_system_prompt")
        reasons.unless(downloads, "the model is a folder here", "from_aistudio")
        reasons.unless(
            self.push_to_hub or (downloads and not self.from_aistudio),
            "no model comes from Hugging Face or goes to it",
            "hub_token",
        )
        reasons.unless(
            self.save_to_aistudio or (downloads and self.from_aistudio),
            "no model comes from AI Studio or goes to it",
            "aistudio_token",
        )
        yield from reasons.of(self)
        yield from unused_revision(self)
