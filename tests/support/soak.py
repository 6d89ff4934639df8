"""Disturbs runs on four ranks at random, and runs each again until it has finished.

    python -m tests.support.soak FIRST_SEED TRIALS

A fault comes at a seeded point of one rank's run, counted in its collectives and its changes to the
output folder. The base model is on a stand-in hub, which fails a share of the requests.
"""

import itertools
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

from huggingface_hub import constants, hf_api
from huggingface_hub.utils import _http

from llm.parallel.ranks import Ranks
from tests.support import tiny
from tests.support.hub_servers import HuggingFace
from tests.support.launchers import Launcher
from tests.support.rows import chat

RANKS = 4
LAYOUTS = {
    "data parallel": {},
    "data parallel with LoRA": {"lora": True, "lora_dropout": 0.1},
    "stage3": {"sharding": "stage3"},
    "stage1 and pipeline": {"sharding": "stage1", "pipeline_parallel_degree": 2},
    "tensor parallel with LoRA": {"tensor_parallel_degree": 2, "lora": True},
}
# Who gets which signal.
FAULTS = {
    "a rank is killed": ("rank", signal.SIGKILL),
    "a rank is terminated": ("rank", signal.SIGTERM),
    "a rank is stopped": ("rank", signal.SIGSTOP),
    "the launcher is killed": ("launcher", signal.SIGKILL),
    "the launcher is terminated": ("launcher", signal.SIGTERM),
}
_CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.symlink", "os.link"}
_MOST_RUNS = 12
_SHORT_TIMEOUT, _LONG_TIMEOUT = 6, 100


class Soak:
    def __init__(self, folder, hub):
        self.folder, self.hub, self.references, self.faults = folder, hub, {}, Counter()
        tiny.model().save_pretrained(folder / "base")
        tiny.tokenizer().save_pretrained(folder / "base")
        hub.add("me/base", folder / "base", private=False)
        self.rows = tiny.write_rows(folder / "rows.json", [chat("q", f"a{n}") for n in range(12)])

    def trial(self, seed):
        draw, folder = random.Random(seed), self.folder / str(seed)
        layout = draw.choice(list(LAYOUTS))
        if layout not in self.references:
            self.hub.be_flaky(0)
            status, printed = self._run(undisturbed := self.folder / layout, layout)
            assert status == 0, printed
            events = [(undisturbed / f"events-{rank}").stat().st_size for rank in range(RANKS)]
            self.references[layout] = _weights(undisturbed), events
        expected, events = self.references[layout]
        names, history = draw.choices(list(FAULTS), k=draw.choice([1, 1, 1, 2])), []
        timeout = _SHORT_TIMEOUT if "a rank is stopped" in names else _LONG_TIMEOUT
        for run in range(_MOST_RUNS):
            rank = draw.choice([0, draw.randrange(RANKS)])  # rank 0 does most of the writing
            fault = (names[0], rank, draw.randrange(events[rank])) if names else None
            is_flaky = run < 3 and draw.random() < 0.3
            self.hub.be_flaky(0.3 * is_flaky, f"{seed} {run}")
            status, printed = self._run(folder, layout, fault, timeout)
            history.append(f"{layout}, seed {seed}, {fault}: status {status}\n{printed}")
            if has_struck := "INJECTED" in printed:
                self.faults[names.pop(0)] += 1
            self.faults["the hub is flaky"] += is_flaky
            assert "Traceback" not in printed, "\n".join(history)
            # On a loaded machine, the short timeout may also run out with no rank stopped.
            has_timed_out = "ddp_timeout" in printed
            assert timeout == _SHORT_TIMEOUT or not has_timed_out, "\n".join(history)
            assert has_struck or is_flaky or has_timed_out or status == 0, "\n".join(history)
            if _has_finished(folder):
                assert _weights(folder) == expected, "\n".join(history)
                return
        raise AssertionError("\n".join(history))

    def _run(self, folder, layout, fault=None, timeout=_LONG_TIMEOUT):
        keys = {"model_name_or_path": "me/base", "dataset_name_or_path": self.rows}
        keys |= {"output_dir": folder / "out", "data_cache": folder / "tokens", "do_train": True}
        keys |= {"max_steps": 3, "save_steps": 1, "save_total_limit": 2, "learning_rate": 0.01}
        keys |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}
        keys |= {"device": "cpu", "disable_tqdm": True, "nproc_per_node": RANKS}
        keys |= {"ddp_timeout": timeout} | LAYOUTS[layout]
        words = ["finetune", *(f"--{key}={value}" for key, value in keys.items())]
        variables = self.hub.environment(folder / "hub") | {"OMP_NUM_THREADS": 1}
        folder.mkdir(exist_ok=True)
        launcher = Launcher(words, _prepare, folder, fault, **variables)
        try:
            return launcher.result(), launcher.printed
        finally:
            launcher.process.kill()
            launcher.assert_no_process_is_left()


def _weights(folder):
    return {file.name: file.read_bytes() for file in (folder / "out").glob("*.safetensors")}


def _has_finished(folder):
    """By its record, since a run may be killed after it has written that."""
    record = folder / "out/run.json"
    return record.exists() and json.loads(record.read_bytes())["status"] == "finished"


def _prepare(folder, fault):
    """Runs in the launcher, whose ranks inherit all of this."""
    # The hub's client has read its variables already, and it pauses between its attempts.
    url = constants.ENDPOINT = hf_api.api.endpoint = os.environ["HF_ENDPOINT"]
    constants.HUGGINGFACE_CO_URL_TEMPLATE = url + "/{repo_id}/resolve/{revision}/{filename}"
    for name in ("HF_HUB_CACHE", "HF_TOKEN_PATH", "HF_HUB_DISABLE_XET"):
        setattr(constants, name, os.environ.get(name, getattr(constants, name)))
    _http.time = SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
    os.fsync = lambda descriptor: None
    numbers, launcher, out = itertools.count(), os.getpid(), str(folder / "out")

    def event():
        rank = int(os.environ["RANK"])
        if not fault:
            with (folder / f"events-{rank}").open("a") as file:
                file.write(".")
        elif (rank, next(numbers)) == fault[1:]:
            print("INJECTED", flush=True)
            target, number = FAULTS[fault[0]]
            os.kill(launcher if target == "launcher" else os.getpid(), number)

    for name in ("gather", "_all_gather"):
        real = getattr(Ranks, name)
        setattr(Ranks, name, lambda *args, real=real: event() or real(*args))
    sys.addaudithook(lambda name, args: name in _CHANGES and out in str(args) and event())


def main(first, trials):
    with tempfile.TemporaryDirectory() as folder, HuggingFace() as hub:
        soak, failed = Soak(Path(folder), hub), 0
        for seed in range(first, first + trials):
            try:
                soak.trial(seed)
                print(f"Seed {seed} passed.", flush=True)
            except AssertionError as error:
                failed += 1
                print(f"Seed {seed} FAILED:\n{error}", flush=True)
    print(f"{trials - failed} of {trials} trials passed. Faults: {dict(soak.faults)}")
    return bool(failed)


if __name__ == "__main__":
    from tests.support import soak  # so that the launcher finds its functions by this name

    sys.exit(soak.main(*map(int, sys.argv[1:])))
