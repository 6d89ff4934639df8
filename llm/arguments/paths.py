"""Paths in arguments. They start at the working directory, or at the package with `sculler:`."""

import glob
import os
import re
from pathlib import Path

SHIPPED_PREFIX = "sculler:"
PACKAGE_DIR = Path(__file__).resolve().parents[1]
# The fields that take a folder, or a name on a hub.
MODEL_PATH_FIELDS = ("model_name_or_path", "tokenizer_name_or_path", "lora_path", "prefix_path")


def resolve_path(path: str) -> Path:
    if path.startswith(SHIPPED_PREFIX):
        return PACKAGE_DIR / path.removeprefix(SHIPPED_PREFIX)
    return Path(os.path.expanduser(path))  # noqa: PTH111  (pathlib raises for `~nobody`)


def cache_home() -> Path:
    return resolve_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "sculler"


def shipped_configs() -> list[str]:
    files = sorted(PACKAGE_DIR.glob("config/*/*.json"))
    return [SHIPPED_PREFIX + file.relative_to(PACKAGE_DIR).as_posix() for file in files]


def looks_local(name: str) -> bool:
    """Whether a model's name can only be a path, and never a hub's `owner/name`."""
    return name.startswith((".", "~", "/", SHIPPED_PREFIX)) or name.count("/") > 1 or "\\" in name


def missing_folders(args: object) -> list[str]:
    """A fault for each model, tokenizer or adapter whose path does not exist."""
    paths = {name: path for name in MODEL_PATH_FIELDS if (path := getattr(args, name, None))}
    return [
        f"{name} = {path!r}: no such folder. Paths are relative to the working directory."
        for name, path in paths.items()
        if looks_local(path)
        and not is_local_model(path)
        and not (path.endswith(".tiktoken") and resolve_path(path).is_file())
    ]


def looks_like_hub(name: str) -> bool:
    """Whether this is an `owner/name`, and not a mistyped local path."""
    is_file = re.search(
        r"\.(jsonl?|ndjson|[ct]sv|parquet|gz|txt|arrow|xlsx?|jinja2?|j2)$", name, re.I
    )
    is_pair = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name, re.ASCII)
    return bool(is_pair and not is_file and not resolve_path(name).parent.is_dir())


def split_sample_count(name: str) -> tuple[str, int | None]:
    """Reads ms-swift's `NAME#500`, which draws 500 rows of a dataset for each epoch."""
    found = re.fullmatch(r"(.+)#([1-9]\d{0,14})", name)
    return (found[1], int(found[2])) if found and not resolve_path(name).exists() else (name, None)


def data_fault(name: str) -> str | None:
    """Why a dataset cannot be found, if that is known without using the network."""
    path = resolve_path(name)
    if path.exists() or looks_like_hub(name) or next(glob.iglob(str(path), recursive=True), None):  # noqa: PTH207
        return None
    if "," in name:
        return "no such file or folder. Several datasets go in `dataset`."
    return (
        "no such file or folder. Paths are relative to the working directory, and a hub name "
        "is owner/name."
    )


def is_local_model(name: str) -> bool:
    path = resolve_path(name)
    return path.is_dir() or (path.suffix == ".gguf" and path.is_file())


def absolute_or_hub_name(name: str) -> str:
    """A folder's absolute path, which an adapter can name as its base, or else a hub name."""
    return str(resolve_path(name).absolute()) if is_local_model(name) else name
