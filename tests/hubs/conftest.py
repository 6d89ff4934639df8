"""Both hubs' real clients talk to stand-in servers on loopback."""

import logging
import socket
import time
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_api
from huggingface_hub.utils import _http

from tests.support import hub_servers
from tests.support.hub_uploads import RESULT, saved


@pytest.fixture(autouse=True)
def hubs(tmp_path, monkeypatch, caplog):
    """Points both clients at the stand-ins, and fails a test that reaches for anything else."""
    file_download = pytest.importorskip("aistudio_sdk.file_download")
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "aistudio_sdk")
    caplog.set_level(logging.DEBUG, "huggingface_hub")
    with hub_servers.AIStudio() as studio, hub_servers.HuggingFace() as face:
        settings = face.environment(tmp_path / "hf")
        for key, value in settings.items():  # this process has read them already
            monkeypatch.setattr(constants, key.replace("HF_ENDPOINT", "ENDPOINT"), value)
        template = face.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        # These two clients are shared, and keep the address that they were built with.
        monkeypatch.setattr(hf_api.api, "endpoint", face.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
        settings |= {
            **dict.fromkeys(["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "AISTUDIO_ACCESS_TOKEN"], ""),
            "STUDIO_GIT_HOST": studio.url,
            "STUDIO_MODEL_API_URL_PREFIX": studio.url,
            "STUDIO_CDN_HOST": studio.host,
            "AISTUDIO_CACHE_HOME": str(tmp_path / "studio"),
            "AISTUDIO_LOG": "debug",
        }
        for key, value in settings.items():
            monkeypatch.setenv(key, value)
        monkeypatch.setattr(file_download, "API_FILE_DOWNLOAD_RETRY_TIMES", 1)  # later ones sleep

        # The client pauses between its attempts.
        monkeypatch.setattr(
            _http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
        )

        def guard(call, address_of):
            def guarded(*args, **kwargs):
                host, port = address_of(args)[:2]
                if f"{host}:{port}" not in (studio.host, face.host):
                    studio.strays.append(f"{host}:{port}")  # the SDK would swallow the error
                    raise ConnectionRefusedError(host)
                return call(*args, **kwargs)

            return guarded

        monkeypatch.setattr(socket, "getaddrinfo", guard(socket.getaddrinfo, lambda args: args))
        monkeypatch.setattr(socket.socket, "connect", guard(socket.socket.connect, lambda a: a[1]))
        yield {"studio": studio, "face": face}
    assert studio.strays + face.strays == []
    assert not [r for r in caplog.get_records("call") if "SECRET" in r.getMessage()]
    assert not [f for f in tmp_path.rglob("*") if f.is_file() and b"SECRET" in f.read_bytes()]


@pytest.fixture
def studio(hubs):
    return hubs["studio"]


@pytest.fixture
def face(hubs):
    return hubs["face"]


@pytest.fixture(params=["studio", "face"])
def hub(request, hubs):
    return hubs[request.param]


@pytest.fixture
def result(tmp_path):
    return saved(tmp_path / "a result's folder", RESULT)
