import gc
import json
import os
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from huggingface_hub.constants import HF_HOME
from hypothesis import settings

from llm import cli
from llm.hub.snapshots import forget_commits
from tests.support import tiny
from tests.support.pairwise import covering_indices
from tests.support.processes import Process

ROOT = Path(__file__).resolve().parents[1]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Tests run side by side, and exact comparisons across processes need one thread count.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# No test can cut the power, so waiting for the disk would only cost time.
os.fsync = lambda descriptor: None
settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def shared_file(name):
    """Public data and other projects' files, kept beside the checkout where someone has them."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs ../shared/{name}")
    return path


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="every case, and the slow tests too")


def pytest_collection_modifyitems(config, items):
    """A test that is named on the command line always runs whole."""
    if config.getoption("thorough") or any("::" in word for word in config.args):
        return
    left_out, matrices = set(), defaultdict(list)
    for item in items:
        if item.get_closest_marker("thorough"):
            left_out.add(item)
        elif item.get_closest_marker("pairwise"):
            matrices[item.function].append(item)
    for matrix in matrices.values():
        kept = covering_indices([item.callspec.params.values() for item in matrix])
        left_out.update(item for index, item in enumerate(matrix) if index not in kept)
    config.hook.pytest_deselected(items=[item for item in items if item in left_out])
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that torch and transformers have imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def token_cache(tmp_path_factory, monkeypatch):
    """Each test has its own. The hub's cache stays where it is."""
    forget_commits()
    monkeypatch.setenv("HF_HOME", HF_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(home := tmp_path_factory.mktemp("cache")))
    return home / "sculler/tokens"


@pytest.fixture
def thorough(request):
    return request.config.getoption("thorough")


@pytest.fixture
def tokenizer():
    return tiny.tokenizer()


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    tiny.model().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def data_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for split, count in {"train": 22, "dev": 5, "test": 3}.items():
        lines = (ROOT / f"llm/samples/tickets/{split}.json").read_text().splitlines()
        tiny.write_rows(folder / f"{split}.json", map(json.loads, lines[:count]))
    return folder


class Job:
    """A small fine-tuning command, of 6 steps an epoch, whose keys each call may override."""

    verb = "finetune"

    def __init__(self, model_dir, data_dir, out, capsys):
        self.out, self.capsys = out, capsys
        self.keys = {
            "model_name_or_path": model_dir,
            "dataset_name_or_path": data_dir,
            "output_dir": out,
            "do_train": True,
            "device": "cpu",
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 2,
            "learning_rate": 0.01,
            "logging_steps": 1,
            "disable_tqdm": True,
        }

    def argv(self, **keys):
        keys = self.keys | keys
        return [f"--{key}={value}" for key, value in keys.items() if value is not None]

    def words(self, **keys):
        return [self.verb, *self.argv(**keys)]

    def run(self, status=0, **keys):
        """Runs the command in this process, and returns all that it printed."""
        self.capsys.readouterr()
        found = cli.main(self.words(**keys))
        printed = "".join(self.capsys.readouterr())
        assert found == status, printed
        return printed

    def start(self, **keys):
        return Process(cli.main, self.words(**keys))

    def record(self, folder=None):
        return json.loads(((folder or self.out) / "run.json").read_text())

    def weights(self, folder=None):
        (file,) = (folder or self.out).glob("*.safetensors")
        return file.read_bytes()

    def checkpoints(self):
        return sorted(int(path.name.split("-")[1]) for path in self.out.glob("checkpoint-*"))


@pytest.fixture
def job(model_dir, data_dir, tmp_path, capsys):
    return Job(model_dir, data_dir, tmp_path / "out", capsys)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    rows = map(json.loads, (ROOT / "llm/samples/tickets/train.json").read_text().splitlines())
    file = tmp_path_factory.mktemp("corpus") / "text.jsonl"
    return tiny.write_rows(file, ({"text": row["src"]} for row in rows))


@pytest.fixture
def pretrain(job, corpus, model_dir):
    """The same, for 3 steps of pre-training from scratch."""
    job = Job(None, None, job.out, job.capsys)
    job.verb = "pretrain"
    job.keys |= {"tokenizer_name_or_path": model_dir, "input_dir": corpus, "split": "90,5,5"}
    job.keys |= {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4}
    job.keys |= {"num_query_groups": 2, "max_seq_length": 24, "max_steps": 3}
    return job


@pytest.fixture
def quant(model_dir, data_dir, tmp_path, capsys):
    from tests.support.quant_job import QuantJob  # it builds on Job

    return QuantJob(model_dir, data_dir, tmp_path, capsys)
