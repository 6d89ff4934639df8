"""Shared disks whose locks are local or missing, and mounts that cannot rename."""

import errno
import json
import os
import socket
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from llm import atomic, cli
from llm.checkpoint import optimizer_state
from llm.data import cache, token_blocks
from llm.errors import InputError
from llm.outputs import Output, lock
from llm.parallel.process_group import join_process_group
from llm.training.records.progress import ProgressCallback
from tests.parallel.test_layouts import STAGE2, on, weights
from tests.support import tiny
from tests.support.processes import Process, on_ranks
from tests.support.rows import chat, load_path

fcntl = pytest.importorskip("fcntl")
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="finds open files in /proc")


def refusal(code):
    return OSError(code, os.strerror(code))


def like_gcsfuse(folder, patch=setattr, renames_files=True):
    """Below `folder` there are no locks and no links, and folders cannot be renamed."""

    def refusing(call, is_refused, code=errno.EOPNOTSUPP):
        def guarded(*args, **keywords):
            if is_refused(*args):
                raise refusal(code)
            return call(*args, **keywords)

        return guarded

    def is_below(path):
        return str(path).startswith(str(folder))

    def is_mounted(file, _):
        number = file if isinstance(file, int) else file.fileno()
        return is_below(Path(f"/proc/self/fd/{number}").readlink())

    def cannot_rename(path, _):
        return is_below(path) and (Path(path).is_dir() or not renames_files)

    patch(fcntl, "flock", refusing(fcntl.flock, is_mounted, errno.ENOSYS))
    for name in ("rename", "replace"):
        patch(os, name, refusing(getattr(os, name), cannot_rename))
    for name in ("symlink", "link"):
        patch(os, name, refusing(getattr(os, name), lambda _, path, *more: is_below(path)))


def killed_in_the_fourth_step(folder, words):
    like_gcsfuse(folder)
    ProgressCallback.on_step_begin = lambda _, args, state, *more, **keywords: (
        os._exit(9) if state.global_step == 3 else None
    )
    return cli.main(words)


@needs_proc
def test_a_requeued_job_resumes_without_locks_and_folder_renames(job, tmp_path, monkeypatch):
    mount = tmp_path / "bucket"
    job.keys |= {"max_steps": 5, "save_steps": 1, "save_total_limit": 2}
    keys = {"output_dir": mount / "out", "data_cache": mount / "cache"}
    killed = Process(killed_in_the_fourth_step, mount, job.words(**keys))
    job.run()
    assert killed.result() == 9, killed.printed
    (mount / "out/checkpoint-3/optimizer.pt").write_text("cut short")
    like_gcsfuse(mount, monkeypatch.setattr)
    assert "at step 2." in job.run(**keys)
    assert job.weights(mount / "out") == job.weights()
    folders = {path.name for path in (mount / "out").iterdir() if path.is_dir()}
    assert folders == {"checkpoint-4", "checkpoint-5", "superseded-1-checkpoint-3"}
    with Output("a", path=mount / "new").locked(), pytest.raises(InputError, match="in use by"):
        Output("b", path=mount / "new").locked().__enter__()


@needs_proc
def test_a_mount_that_cannot_rename_files_is_refused_at_the_start(job, monkeypatch):
    like_gcsfuse(job.out, monkeypatch.setattr, renames_files=False)
    printed = job.run(2)
    assert "cannot replace a file" in printed and "Training" not in printed
    assert not job.out.exists()


def test_a_job_on_another_node_is_seen_without_its_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(lock, "_TOUCH_SECONDS", 0.05)
    first, second = (Output(name, path=tmp_path / "out") for name in ("first", "second"))
    with first.locked():
        holder = first.hidden("holder").read_text()
        monkeypatch.setattr(socket, "gethostname", lambda: "another-node")
        with pytest.raises(InputError, match="in use by `sculler first`"):
            second.locked().__enter__()
    monkeypatch.setattr(lock, "_WATCH_SECONDS", 0.1)
    second.path.mkdir()
    second.hidden("holder").write_text(holder)  # as if the first had been killed
    with second.locked():
        assert "sculler second" in second.hidden("holder").read_text()


@pytest.mark.parametrize("overwrite", [False, True])
def test_two_nodes_build_one_cache_entry(tmp_path, tokenizer, token_cache, monkeypatch, overwrite):
    """The second node builds all of it while the first is in the middle of its rows."""
    path = tiny.write_rows(tmp_path / "train.json", [chat("q", f"a{n}") for n in range(1300)])
    monkeypatch.setattr(atomic, "locked", lambda folder: nullcontext())
    block, calls, second = token_blocks.RowTokenizer.block, [], []

    def interrupted(*args):
        calls.append(None)
        if len(calls) == 2:
            second.append(load_path(path, tokenizer, overwrite_cache=overwrite))
            second.append({file: file.stat().st_ino for file in token_cache.glob("[!.]*/*")})
        return block(*args)

    monkeypatch.setattr(token_blocks.RowTokenizer, "block", interrupted)
    first = load_path(path, tokenizer, overwrite_cache=overwrite)
    assert len(first) == 1300 and list(first) == list(second[0])
    assert {file: file.stat().st_ino for file in token_cache.glob("*/*")} == second[1]


def test_only_old_staging_folders_of_a_cache_are_removed(tmp_path):
    old, recent = (atomic.scratch_path(tmp_path) for _ in range(2))
    for folder in (old, recent):
        folder.mkdir()
        (folder / "tokens.bin").touch()
        os.utime(folder, (0, 0))
    os.utime(old / "tokens.bin", (0, time.time() - 2 * 24 * 3600))
    atomic.remove_abandoned(tmp_path)
    assert list(tmp_path.iterdir()) == [recent]


def reading_and_saving(commands):
    """The files that this rank hashes, the rows that it tokenizes, and its writes' sizes."""
    join_process_group("cpu")
    hashed, rows, sizes = [], [], []
    digest, block = cache.file_digest, token_blocks.RowTokenizer.block
    save, optimizer_state._FILE_BYTES = optimizer_state.save_file, 2**16
    cache.file_digest = lambda path: hashed.append(path.name) or digest(path)
    token_blocks.RowTokenizer.block = lambda s, f, r: rows.extend(r) or block(s, f, r)
    optimizer_state.save_file = lambda tensors, *more: (
        sizes.append(sum(each.nbytes for each in tensors.values())) or save(tensors, *more)
    )
    assert [cli.main(words) for words in commands] == [0] * len(commands)
    return hashed, len(rows), sizes


def test_a_node_reads_the_data_once_and_saves_a_file_at_a_time(job, tmp_path):
    job.keys |= on(2, STAGE2) | {"max_steps": 2, "save_steps": 1}
    again = {"output_dir": tmp_path / "again", "resume_from_checkpoint": job.out / "checkpoint-1"}
    (first, second), _ = on_ranks(2, reading_and_saving, [job.words(), job.words(**again)])
    hashed = first[0] + second[0]
    assert hashed.count("train.json") == 1 and first[1] + second[1] == 22
    assert ("tokens.bin" in first[0]) != ("tokens.bin" in second[0])
    assert max(first[2] + second[2]) <= 2**16 and len(first[2]) > 3
    torch.testing.assert_close(weights(tmp_path / "again"), weights(job.out), atol=0, rtol=0)


def test_of_a_checkpoint_only_the_trainer_state_grows_with_the_log(job):
    job.run(max_steps=12, save_steps=4, lora=True)
    early, late = (job.out / f"checkpoint-{step}" for step in (4, 12))
    for file in early.iterdir():
        growth = (late / file.name).stat().st_size - file.stat().st_size
        assert file.name == "trainer_state.json" or growth < 100, file.name
    logs = json.loads((late / "trainer_state.json").read_text())["log_history"]
    assert [log["step"] for log in logs if "loss" in log] == list(range(1, 13))
