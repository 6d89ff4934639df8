import contextlib
import dataclasses
import json
import re
import threading
import time

import httpx
import openai
import pytest

from llm.arguments.commands.serve import parse_serve
from llm.serving.models import load_models
from llm.serving.server import Server, listen
from tests.support import tiny
from tests.support.templates import template_tokenizer
from tests.support.tuning import trained

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
HELLO = [{"role": "user", "content": "Where is my parcel?"}]
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "Lima"]}},
            "required": ["city"],
        },
    },
}
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


def wait_until(condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.005)


class Served:
    """A real server on a free port of this machine, in a thread."""

    def __init__(self, server, key):
        self.server, self.url, self.engine = server, server.url, server.models[0].engine
        self.tokenizer = server.models[0].tokenizer
        self.http = httpx.Client(base_url=self.url, trust_env=False, verify=False, timeout=60)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "-", max_retries=0)

    def chat(self, messages=HELLO, model="tuned", **keys):
        keys = {"temperature": 0, "max_tokens": 8} | keys
        return self.client.chat.completions.create(model=model, messages=messages, **keys)

    def wait_until_idle(self):
        wait_until(lambda: not (self.server.worker.places_taken or self.engine.has_work))

    @contextlib.contextmanager
    def scripted(self, *replies):
        """A grammar makes the random model write these in turn. Yields the prompts that it got."""
        add, prompts = self.engine.add_request, []

        def add_scripted(id, tokens, params):
            pieces = filter(None, re.split(f"({'|'.join(TAGS)})", replies[len(prompts)]))
            body = " ".join(p if p in TAGS else json.dumps(p, ensure_ascii=False) for p in pieces)
            prompts.append(self.tokenizer.decode(tokens))
            add(id, tokens, dataclasses.replace(params, grammar=f"start: {body}", json_schema=None))

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self.engine, "add_request", add_scripted)
            yield prompts

    @contextlib.contextmanager
    def paused(self):
        """Requests arrive and leave, but no token is generated."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self.engine, "step", lambda: time.sleep(0.002))
            yield


@contextlib.contextmanager
def serving(*flags):
    model_args, args = parse_serve([*map(str, flags), "--port=0", "--device=cpu"])
    with listen(args) as listener:
        server = Server(load_models(model_args, args), args, listener)
        thread = threading.Thread(target=server.run_until_stopped, daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield Served(server, args.api_key)
        finally:
            server.should_exit = True
            thread.join(60)
            assert not thread.is_alive()


@pytest.fixture(scope="package")
def folders(tmp_path_factory):
    """`base` has Qwen3's template. `tuned` and `second` are its adapters."""
    root = tmp_path_factory.mktemp("served")
    tokenizer = tiny.tokenizer(template_tokenizer("qwen3").chat_template)
    tokenizer.add_tokens(TAGS)
    tokenizer.save_pretrained(root / "base")
    tiny.model().save_pretrained(root / "base")
    for name, rank in {"tuned": 8, "second": 2}.items():
        trained(root / "base", root / name, lora=True, lora_rank=rank, learning_rate=0.05)
    config = root / "tuned/tokenizer_config.json"
    prompting = {"sculler_prompting": {"version": 1, "default_system": "Be brief."}}
    config.write_text(json.dumps(json.loads(config.read_text()) | prompting))
    return root


@pytest.fixture(scope="package")
def served(folders):
    flags = [f"--model_name_or_path={folders}/tuned", f"--adapters=other={folders}/second"]
    with serving(
        *flags, "--batch_size=8", "--max_waiting=8", "--max_request_bytes=50000"
    ) as served:
        yield served
