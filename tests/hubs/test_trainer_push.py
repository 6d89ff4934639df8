"""`SFTTrainer.push_to_hub()`, on both loops."""

import pytest
import transformers

from llm.errors import InputError
from llm.training import SFTTrainer
from tests.support import stock, tiny
from tests.support.hub_uploads import NAME
from tests.support.tuning import trainer_for


def test_our_loop_saves_and_uploads(face, model_dir, tmp_path):
    with pytest.raises(InputError, match="Set hub_model_id"):
        trainer_for(model_dir, tmp_path / "unnamed").push_to_hub()
    assert not face.requests
    trainer = trainer_for(model_dir, tmp_path / "out", hub_model_id=NAME, hub_token=face.token)
    trainer.train()
    trainer.push_to_hub()
    weights = (tmp_path / "out/model.safetensors").read_bytes()
    assert face.repos[NAME].files["model.safetensors"] == weights and face.repos[NAME].private


def test_the_parents_loop_uploads_what_the_parent_does(
    face, tmp_path, tmp_path_factory, monkeypatch
):
    (login := tmp_path_factory.mktemp("login") / "token").write_text(face.token)
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(login))
    for name, cls in {"ours": SFTTrainer, "theirs": transformers.Trainer}.items():
        keys = {"hub_model_id": f"me/{name}", "use_cpu": True, "max_steps": 1, "report_to": []}
        args = transformers.TrainingArguments(tmp_path / name, **keys)
        trainer = cls(tiny.model(), args, stock.padded, tiny.token_rows())
        trainer.train()
        trainer.push_to_hub(commit_message="Done")
    ours, theirs = (face.repos[f"me/{name}"].files for name in ("ours", "theirs"))
    assert ours.keys() == theirs.keys() and ours["model.safetensors"] == theirs["model.safetensors"]
