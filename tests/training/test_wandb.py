"""W&B's real client, in its offline mode."""

import pytest

pytest.importorskip("wandb")


@pytest.fixture
def run_ids(tmp_path, monkeypatch):
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    return lambda: {log.stem for log in tmp_path.glob("wandb/offline-run-*/*.wandb")}


def finish(job, **keys):
    started = job.start(report_to="wandb", save_steps=1, **keys)
    assert started.result() == 0, started.printed


def test_a_resumed_run_continues_its_wandb_run(job, run_ids, tmp_path, thorough):
    finish(job, max_steps=1)
    finish(job, max_steps=2, resume_from_checkpoint=True)
    assert len(run_ids()) == 1 and job.record()["resumed_from"]
    if thorough:
        branch = {"resume_from_checkpoint": job.out / "checkpoint-1", "output_dir": tmp_path / "b"}
        finish(job, max_steps=2, **branch)
        assert len(run_ids()) == 2


@pytest.mark.thorough
def test_a_sharded_model_is_logged_whole(job, run_ids, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_LOG_MODEL", "end")
    finish(job, max_steps=1, nproc_per_node=2, sharding="stage3")
    logged = {file.read_bytes() for file in (tmp_path / "artifacts").rglob("*") if file.is_file()}
    weights = [file.read_bytes() for file in job.out.glob("*.safetensors")]
    assert weights and logged.issuperset(weights)
