"""llama.cpp's server and Ollama, each on a free port of 127.0.0.1 and for one `with` block."""

import json
import os
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from local_server import free_port

Messages = Sequence[Mapping[str, str]]


class Answer(NamedTuple):
    text: str
    prompt_tokens: int
    # Whether the model ended it, and not the limit.
    has_stopped: bool


class Client:
    def __init__(self) -> None:
        self.port = free_port()
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def request(self, path: str, body: Any = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        url, headers = f"http://127.0.0.1:{self.port}{path}", {"Content-Type": "application/json"}
        try:
            return json.load(
                self._opener.open(urllib.request.Request(url, data, headers), timeout=300)
            )
        except urllib.error.HTTPError as error:
            raise RuntimeError(error.read().decode()[:300]) from None

    @contextmanager
    def _serving(self, command: Sequence[Any], health: str, **variables: str) -> Iterator[None]:
        with tempfile.TemporaryFile("w+") as log:
            words, environment = list(map(str, command)), os.environ | variables
            server = subprocess.Popen(words, stdout=log, stderr=log, env=environment)
            try:
                while server.poll() is None and not self._answers(health):
                    time.sleep(0.05)
                if server.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"it exits: {' '.join(log.read().split())[-300:]}")
                yield
            finally:
                server.terminate()
                server.wait()

    def _answers(self, path: str) -> bool:
        with suppress(OSError, RuntimeError):
            return bool(self.request(path))
        return False


class LlamaCpp(Client):
    @contextmanager
    def serving(self, programs: Path, file: Path, *options: str) -> Iterator[None]:
        command = [
            programs / "llama-server",
            "-m",
            file,
            "--host",
            "127.0.0.1",
            "--port",
            self.port,
        ]
        small = ["-t", 1, "-c", 512, "-np", 1, "--no-warmup"]
        with self._serving([*command, *small, *options], "/health"):
            yield

    def prompt(self, messages: Messages) -> str:
        return self.request("/apply-template", {"messages": messages})["prompt"]

    def tokens(self, text: str) -> list[int]:
        return self.request("/tokenize", {"content": text, "parse_special": True})["tokens"]

    def logprobs(self, tokens: list[int]) -> dict[int, float]:
        """Those of the likeliest next tokens. The grammar only keeps the reply valid text."""
        body = {
            "prompt": tokens,
            "n_predict": 1,
            "n_probs": 20,
            "temperature": 0,
            "grammar": 'root ::= "a"',
        }
        (step,) = self.request("/completion", body)["completion_probabilities"]
        return {each["id"]: each["logprob"] for each in step["top_logprobs"]}

    def answer(self, messages: Messages, limit: int) -> Answer:
        body = {"messages": messages, "temperature": 0, "max_tokens": limit}
        reply = self.request("/v1/chat/completions", body)
        (choice,), tokens = reply["choices"], reply["usage"]["prompt_tokens"]
        return Answer(choice["message"]["content"], tokens, choice["finish_reason"] == "stop")


class Ollama(Client):
    @contextmanager
    def serving(self, programs: Path) -> Iterator[None]:
        with tempfile.TemporaryDirectory() as home:
            self._program = programs / "ollama"
            self._variables = {"OLLAMA_HOST": f"127.0.0.1:{self.port}", "HOME": home}
            self._variables |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_MAX_LOADED_MODELS": "1"}
            with self._serving([self._program, "serve"], "/api/version", **self._variables):
                yield

    def create(self, folder: Path) -> None:
        """Makes the folder's Modelfile the model of the requests that follow."""
        command: list[Any] = [self._program, "create", "export", "-f", folder / "Modelfile"]
        run = subprocess.run(
            command, env=os.environ | self._variables, capture_output=True, text=True
        )
        if run.returncode:
            raise RuntimeError(run.stderr.rpartition("Error")[2].strip(": \n"))

    def prompt(self, messages: Messages) -> str:
        return self._chat(messages, 1, _debug_render_only=True)["_debug_info"]["rendered_template"]

    def top_logprobs(self, messages: Messages) -> list[float]:
        # JSON keeps a random model from choosing half a character, which Ollama would hold back.
        (step,) = self._chat(messages, 1, logprobs=True, top_logprobs=20, format="json")["logprobs"]
        return [each["logprob"] for each in step["top_logprobs"]]

    def answer(self, messages: Messages, limit: int) -> Answer:
        reply = self._chat(messages, limit)
        has_stopped = reply["done_reason"] == "stop"
        return Answer(reply["message"]["content"], reply["prompt_eval_count"], has_stopped)

    def _chat(self, messages: Messages, limit: int, **more: Any) -> Any:
        options = {"temperature": 0, "num_predict": limit, "num_ctx": 512, "num_thread": 1}
        body = {"model": "export", "messages": messages, "stream": False, "options": options}
        return self.request("/api/chat", body | more)
