"""Who may read what a command writes."""

import os
import stat
import sys

import pytest

from llm import atomic

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes")


@pytest.fixture
def umask():
    before = os.umask(0o022)
    yield os.umask
    os.umask(before)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(("mask", "mode"), [(0o027, 0o640), (0o077, 0o600)])
def test_a_model_and_its_checkpoint_follow_the_umask(mask, mode, umask, job):
    umask(mask)
    job.run(max_steps=2, save_steps=1)
    files = [path for path in job.out.rglob("[!.]*") if path.is_file()]
    assert {job.out / "model.safetensors", job.out / "checkpoint-1/model.safetensors"} < {*files}
    assert set(map(mode_of, files)) == {mode}


def test_private_files_and_the_targets_of_links_stay_private(umask, tmp_path):
    (staged := tmp_path / "staged").mkdir()
    private = [tmp_path / "soft", tmp_path / "hard", staged / "corpus.bin"]
    for path in (*private, staged / "model.safetensors"):
        path.touch(0o600)
    (staged / "soft.safetensors").symlink_to(private[0])
    (staged / "hard.safetensors").hardlink_to(private[1])
    atomic.follow_umask(staged)
    assert list(map(mode_of, [*private, staged / "model.safetensors"])) == [0o600] * 3 + [0o644]
    assert len(atomic.files_in(staged)) == 4
