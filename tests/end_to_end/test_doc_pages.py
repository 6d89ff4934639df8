"""The commands and programs of the manual run as they are written."""

import json
from pathlib import Path

import pytest
from huggingface_hub import constants

from tests.conftest import ROOT
from tests.support.doc_pages import run_page
from tests.support.tuning import save_base

SHORT = {
    "finetune": "--max_steps 2",
    "pretrain": "--max_steps 3 --warmup_steps 1",
    "generate": "--max_new_tokens 4",
}
# Each page, with its options for `run_page`.
PAGES = {
    "README.md": {"flags": SHORT},
    "docs/classification.md": {"flags": {"finetune": "--max_steps 2"}},
    "docs/domain-adaptation.md": {"flags": SHORT},
    "docs/extraction.md": {"flags": {"finetune": "--max_steps 2", "eval": "--limit 4"}},
    "docs/grpo.md": {
        "flags": {"finetune": "--max_steps 1 --max_samples 4 --max_completion_length 2"}
    },
    "docs/preference.md": {"flags": {"finetune": "--max_steps 2"}},
    "docs/trainer.md": {},
    "docs/notebook.md": {"repeats": 2},
    "docs/tutorial.md": {"flags": SHORT},
}


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    """Wide enough for every quantized format."""
    return save_base(tmp_path_factory.mktemp("model"), hidden_size=64, intermediate_size=64)


@pytest.fixture(autouse=True)
def empty_folder_offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("page", PAGES)
def test_a_page_runs(page, model_dir):
    run_page(ROOT / page, model_dir, **PAGES[page])
    statuses = {json.loads(file.read_text())["status"] for file in Path().rglob("run.json")}
    assert statuses == {"finished"}


def test_the_runner_follows_the_page_and_stops_at_a_failing_command(model_dir):
    page = Path("page.md")
    page.write_text(
        "```sh\npip install nothing\ncat > a.txt <<'EOF'\nsculler $one\n\ntwo\nEOF\n"
        "cp a.txt \\\n  b.txt  # a copy\n```\n"
        "<!-- not run: it needs a GPU -->\n```sh\nrm b.txt\n```\n"
        "```text\nrm b.txt\n```\n"
        "```sh\nsculler merge \\\n  --no_such_key 1\ntouch c.txt\n```\n"
    )
    with pytest.raises(AssertionError, match="no_such_key"):
        run_page(page, model_dir)
    assert Path("b.txt").read_text() == "sculler $one\n\ntwo\n" and not Path("c.txt").exists()
