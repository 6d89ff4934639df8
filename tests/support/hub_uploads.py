"""The arguments and results that the tests of the hubs upload."""

from pathlib import Path

import pytest

from llm.arguments import ModelArgument
from llm.checkpoint.upload import upload
from llm.errors import ScullerError
from llm.outputs import Output
from tests.support import hub_servers

STUDIO = ModelArgument(from_aistudio=True, aistudio_token=hub_servers.AIStudio.token)
NAME = "me/tuned"
RESULT = {"config.json": b"{}", "model.safetensors": b"weights", "tokenizer.json": b"[]"}


def saved(path, files):
    folder = Output("merge", path=path)
    with folder.writing() as staged:
        for name, content in files.items():
            (staged / name).parent.mkdir(exist_ok=True)
            (staged / name).write_bytes(content)
    return folder


def keys(hub, name=NAME, private=None, **changes):
    """The arguments of an upload to this hub."""
    fields = ("push_to_hub", "hub_model_id", "hub_private_repo", "hub_token")
    if isinstance(hub, hub_servers.AIStudio):
        fields = ("save_to_aistudio", "aistudio_repo_id", "aistudio_repo_private", "aistudio_token")
    values = (True, name, private, changes.pop("token", hub.token))
    return dict(zip(fields, values, strict=True)) | changes


def to(hub, *args, **changes):
    return ModelArgument(**keys(hub, *args, **changes))


def failure(folder, args):
    with pytest.raises(ScullerError, match="The result is safe in") as caught:
        upload(folder, args)
    assert "SECRET" not in str(caught.value)
    return str(caught.value)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*")}
