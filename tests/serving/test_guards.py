"""Bad requests, other sites, full queues, clients that leave, and starting and stopping."""

import contextlib
import gc
import json
import os
import random
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest

from llm import cli
from llm.serving.worker import Job
from tests.serving.conftest import HELLO, WEATHER, serving, wait_until
from tests.support.processes import Process

CHAT = "/v1/chat/completions"
GOOD = {"model": "tuned", "messages": HELLO, "max_tokens": 2, "temperature": 0}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
UNIQUE = {"type": "array", "uniqueItems": True}


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def with_tool(parameters, **keys):
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters, **keys}}
    return {"tools": [tool], "tool_choice": "required"}


BAD = [
    ({"messages": None}, "messages is required"),
    ({"messages": []}, "messages: List should have at least 1"),
    ({"messages": [{"content": "x"}]}, "messages[0].role is required"),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "only parts like"),
    ({"messages": [{"role": "user", "content": " "}]}, "its prompt is empty"),
    ({"messages": [{"role": "user", "content": "雨" * 700}]}, "maximum context length is 2,048"),
    ({"messages": [*HELLO, {"role": "assistant", "tool_calls": [{}]}]}, "needs a `name`"),
    ({"max_tokens": 2048}, "lower max_tokens"),
    ({"max_tokens": "2"}, "max_tokens: Input should be a valid integer"),
    ({"max_completion_tokens": 3}, "differ"),
    ({"temperature": -1}, "temperature: Input should be greater"),
    ({"n": 17}, "takes 16 at a time"),
    ({"stop": ["x", ""]}, "stop[1]"),
    ({"logit_bias": {"512": 1}}, "512"),
    ({"top_logprobs": 2}, "needs logprobs"),
    ({"modalities": ["audio"]}, "modalities is not supported"),
    ({"store": True}, "store"),
    ({"reasoning_effort": "high"}, "no levels"),
    ({"chat_template_kwargs": {"colour": 1}}, "does not take"),
    ({"tool_choice": "required"}, "there are no tools"),
    ({"tools": [WEATHER, WEATHER]}, "same name"),
    (with_tool({"properties": {"a": {"type": "text"}}}), "not a valid schema"),
    (with_tool({"properties": {"a": UNIQUE}}, strict=True), "uniqueItems"),
    (with_schema(UNIQUE), "cannot be enforced"),
    (with_schema({"$ref": "#/nowhere"}), "cannot be enforced"),
    ({"user": "x" * 50_000}, "more than 50,000 bytes"),
]


def assert_refused(response, status, words):
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert response.status_code == status and words in error["message"], error


def test_a_bad_request_gets_400_and_its_cause(served):
    for changes, words in BAD:
        assert_refused(served.http.post(CHAT, json=GOOD | changes | {"stream": True}), 400, words)
    for body in (b"", b"{", b"[]", b"\xff", b'{"n": NaN}', b'{"user": "\\ud800"}', b"[" * 5000):
        assert_refused(served.http.post(CHAT, content=body), 400, "JSON")
    chunked = iter([b" " * 30_000] * 2)
    assert_refused(served.http.post(CHAT, content=chunked), 400, "more than 50,000 bytes")
    for prompt in ("", [], [[]], [512], [-1], [2**70], [1, "a"]):
        assert served.http.post("/v1/completions", json={"prompt": prompt}).status_code == 400
    assert_refused(served.http.post(CHAT, json=GOOD | {"model": "x"}), 404, "tuned, other, base")
    assert_refused(served.http.post("/v1/embeddings", json={}), 404, "not supported")
    assert_refused(served.http.get(CHAT), 405, "not supported")
    served.wait_until_idle()


def test_other_sites_are_refused(served):
    for headers in (
        {"Origin": "https://example.invalid"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "example.invalid", "Origin": "http://example.invalid"},
    ):
        for method in ("POST", "OPTIONS"):
            response = served.http.request(method, CHAT, json=GOOD, headers=headers)
            assert response.status_code == 403
            assert "access-control-allow-origin" not in response.headers
    assert served.http.post(CHAT, json=GOOD, headers={"Origin": served.url}).status_code == 200
    assert served.http.get("/", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 200


@contextlib.contextmanager
def connection(served, request, cut=None):
    """Sends the request, or its first bytes, and hangs up when the block ends."""
    body = json.dumps(request)
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", httpx.URL(served.url).port), 60) as client:
        client.sendall((head + body).encode()[:cut])
        yield client


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gets_429_until_a_client_leaves(stream, served):
    with served.paused():
        with connection(served, GOOD | {"n": 16, "stream": stream}):
            wait_until(lambda: served.engine.num_waiting == 16)
            with pytest.raises(openai.RateLimitError):
                served.chat()
        served.wait_until_idle()
    assert len(served.chat(n=16, max_tokens=1).choices) == 16


def test_the_server_outlives_a_failing_step(served, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(served.engine, "step", lambda: 1 / 0)
        assert_refused(served.http.post(CHAT, json=GOOD), 500, "Its log has the details")
        with pytest.raises(openai.APIError, match="failed unexpectedly"):
            list(served.chat(stream=True))
    assert "ZeroDivisionError" in caplog.text and served.chat().choices


def test_mixed_requests_are_all_answered_and_leave_nothing_behind(served, thorough, caplog):
    def ask(number, stream=False):
        messages = [{"role": "user", "content": f"Order {number} " * (1 + number % 9)}]
        return (
            GOOD
            | {"model": ("tuned", "other", "base")[number % 3], "messages": messages}
            | {
                "max_tokens": 4,
                "stream": stream,
            }
        )

    def reply(request):
        while (response := served.http.post(CHAT, json=request)).status_code == 429:
            pass  # the server has not yet seen some clients leave
        if not request["stream"]:
            return response.json()["choices"][0]["message"]["content"]
        *events, done = re.findall("data: (.*)", response.text)
        assert done == "[DONE]"
        return "".join(json.loads(e)["choices"][0]["delta"].get("content", "") for e in events)

    def one(seed):
        rng = random.Random(seed)
        number, stream, kind = rng.randrange(len(alone)), rng.random() < 0.5, rng.random()
        if kind < 0.6:
            assert reply(ask(number, stream)) == alone[number]
        elif kind < 0.8:
            response = served.http.post(CHAT, json=GOOD | rng.choice(BAD)[0])
            assert response.status_code in (400, 429)
        else:
            endless = ask(seed, stream) | {"max_tokens": 1500, "ignore_eos": True}
            cut = rng.choice([None, None, None, 20, -5])
            with connection(served, endless, cut) as client:
                if stream and not cut:
                    client.recv(1)

    count, readings = 2000 if thorough else 80, []
    alone = [reply(ask(number)) for number in range(count // 10)]
    with ThreadPoolExecutor(10) as pool:
        for quarter in range(4):
            list(pool.map(one, range(quarter, count, 4)))
            served.wait_until_idle()
            gc.collect()
            readings.append((psutil.Process().memory_info().rss, served.engine.cache_bytes))
    print("Resident and KV cache bytes after each quarter:", readings)
    assert not [each for each in gc.get_objects() if type(each) is Job]
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
    if thorough:  # a short run is still warming up
        (resident, cached), (resident_at_end, cached_at_end) = readings[0], readings[-1]
        assert resident_at_end - resident < 10 * 2**20 and cached_at_end <= 2 * cached


def test_a_key_is_needed_under_any_name(model_dir):
    with serving(f"--model_name_or_path={model_dir}", "--api_key=sesame") as served:
        for key in ("", "Bearer sesam", "Basic sesame", "Bearer sésame".encode()):
            assert_refused(
                served.http.get("/v1/models", headers={"Authorization": key}), 401, "key"
            )
        headers = {"Authorization": "Bearer sesame", "Host": "example.invalid"}
        assert served.http.get("/v1/models", headers=headers).status_code == 200
        assert served.http.get("/health").json() == {"status": "ok"}


def test_refusals_at_start_up(served, folders, capsys, monkeypatch):
    monkeypatch.delenv("SCULLER_API_KEY", raising=False)
    for flag, words in {
        "--host=0.0.0.0": "needs a key",
        "--api_key=open sesame": "without spaces",
        "--apikey=sesame": "api_key",
        "--adapters=./missing": "no such folder",
        f"--adapters=tuned={folders}/second": "2 models would be served as 'tuned'",
        f"--port={httpx.URL(served.url).port}": "Choose another port",
    }.items():
        port = [] if "port" in flag else ["--port=0"]
        assert cli.main(["serve", f"--model_name_or_path={folders}/tuned", *port, flag]) == 2
        printed = capsys.readouterr().err
        assert words in printed and "sesame" not in printed


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.thorough)]
)
def test_a_signal_ends_the_requests_and_then_the_process(number, model_dir):
    words = ["serve", f"--model_name_or_path={model_dir}", "--port=0", "--batch_size=1"]
    process = Process(cli.main, words, SCULLER_API_KEY="sesame")
    try:
        process.wait_for("Ctrl-C stops it")
        client = openai.OpenAI(
            base_url=re.search(r"http\S+/v1", process.printed)[0], api_key="sesame"
        )
        keys = {"messages": HELLO, "n": 99, "extra_body": {"ignore_eos": True}}
        next(stream := client.chat.completions.create(model=model_dir.name, stream=True, **keys))
        os.kill(process.process.pid, number)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert process.result() == 0
        assert "Traceback" not in process.printed and "sesame" not in process.printed
    finally:
        process.process.kill()
