import subprocess

import pytest

from llm.sweeping import runner
from tests.support.commands import Commands
from tests.sweeping.test_sweep import Inline


@pytest.fixture(scope="session")
def prepared(tmp_path_factory, model_dir, data_dir, corpus):
    folder = tmp_path_factory.mktemp("commands")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        return Commands(folder, model_dir, data_dir, corpus)


@pytest.fixture
def commands(prepared, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(prepared.folder / "cache"))
    inline = {"Popen": lambda command, **options: Inline([], command, **options)}
    monkeypatch.setattr(runner, "subprocess", type("subprocess", (), vars(subprocess) | inline))
    return prepared


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
