"""Starts a server on this machine for the length of a benchmark."""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, build_opener

SCULLER = (sys.executable, "-m", "llm.cli")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def running(command: Sequence[str], environment: Mapping[str, str] | None = None) -> Iterator[str]:
    """Adds `--host` and `--port` to the command. Yields the API's address once it is ready."""
    port = free_port()
    url, words = f"http://127.0.0.1:{port}", [*command, "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(words, stdout=log, stderr=log, env=environment)
        try:
            while not _is_healthy(url):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{' '.join(words)} failed:\n{log.read()[-3000:]}")
                time.sleep(0.5)
            yield f"{url}/v1"
        finally:
            process.kill()
            process.wait()


def _is_healthy(url: str) -> bool:
    with suppress(OSError), build_opener(ProxyHandler({})).open(f"{url}/health", timeout=5):
        return True
    return False
