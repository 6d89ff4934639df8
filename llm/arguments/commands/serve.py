"""The serve command's arguments."""

import dataclasses
import ipaddress
import os
import re
from collections.abc import Iterator, Sequence

from llm.arguments.base import Arguments, option
from llm.arguments.hub import hub_name_of
from llm.arguments.inference import InferenceArgument
from llm.arguments.parsing.parser import parsing
from llm.arguments.paths import looks_local, resolve_path

KEY_VARIABLE = "SCULLER_API_KEY"


@dataclasses.dataclass(kw_only=True)
class ServeArgument(Arguments):
    """Where the server listens, and what else it serves."""

    host: str = option(
        "127.0.0.1", "The address to listen on. One that other machines can reach needs `api_key`."
    )
    port: int = option(8000, "The port to listen on. 0 picks a free one.", at_least=0, below=2**16)
    api_key: str | None = option(
        None, f"The key that clients must send. If unset, `{KEY_VARIABLE}` is used.", secret=True
    )
    served_model_name: str | None = option(
        None, "The model's name in requests. If unset, its hub name or the name of its folder."
    )
    adapters: list[str] | None = option(
        None, "More LoRA adapters to serve on the same base model, each as `PATH` or `NAME=PATH`."
    )
    compare_with: str | None = option(
        None,
        "A second model to load and serve, as `PATH` or `NAME=PATH`, such as the original of a "
        "fully fine-tuned or quantized one. An adapter's base model is served without this.",
    )
    max_waiting: int = option(
        256,
        "The number of replies that may wait while `batch_size` others are generated. Beyond "
        "that, a request gets status 429.",
        at_least=0,
    )
    max_request_bytes: int = option(4_000_000, "The size limit of a request's body.", at_least=1)

    def _resolve(self) -> Iterator[str]:
        self.api_key = self.api_key or os.environ.get(KEY_VARIABLE, "").strip() or None
        if self.api_key and not re.fullmatch(r"[!-~]+", self.api_key):
            yield "api_key must be ASCII without spaces, because it travels in an HTTP header."
        if not (self.api_key or is_loopback(self.host)):
            yield (
                f"host = {self.host!r:.60} lets other machines use the model, so it needs a key. "
                f"Set {KEY_VARIABLE} or api_key to a long random string."
            )

    def faults(self) -> Iterator[str]:
        others = {
            "adapters": self.adapters or [],
            "compare_with": filter(None, [self.compare_with]),
        }
        for key, entries in others.items():
            for name, path in map(name_and_path, entries):
                if not (name and path):
                    yield f"{key} has an entry that is neither PATH nor NAME=PATH."
                elif looks_local(path) and not resolve_path(path).exists():
                    yield f"{key} has {path!r}: no such folder."


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach the address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def served_name(path: str) -> str:
    """A model's hub name, or its folder's name. Clients are not shown the rest of a path."""
    return hub_name_of(path) or resolve_path(path).resolve().name


def name_and_path(entry: str) -> tuple[str, str]:
    """Reads `NAME=PATH` or `PATH`. A folder such as `lr=0.001` is a path."""
    name, equals, path = entry.partition("=")
    is_named = equals and not resolve_path(entry).exists()
    return (name, path) if is_named else (served_name(entry), entry)


SERVE_CLASSES = (InferenceArgument, ServeArgument)


def parse_serve(argv: Sequence[str]) -> tuple[InferenceArgument, ServeArgument]:
    with parsing(SERVE_CLASSES, argv) as ((model, server), faults, rejected):
        faults += model.faults(rejected) if model else ()
        faults += server.faults() if server else ()
    return model, server
