"""Paths in arguments. They are relative to the working directory, but for what we ship."""

from pathlib import Path

SHIPPED = "sculler:"
PACKAGE = Path(__file__).resolve().parents[1]


def locate(path: str) -> Path:
    if path.startswith(SHIPPED):
        return PACKAGE / path.removeprefix(SHIPPED)
    return Path(path).expanduser()


def shipped_configs() -> list[str]:
    files = sorted(PACKAGE.glob("config/*/*.json"))
    return [SHIPPED + file.relative_to(PACKAGE).as_posix() for file in files]


def looks_local(name: str) -> bool:
    """Whether a model's name can only be a path, and never a hub's `owner/name`."""
    return name.startswith((".", "~", "/", SHIPPED)) or name.count("/") > 1 or "\\" in name


def source_of(name: str) -> str:
    """A folder's absolute path, which an adapter can name as its base, or else a hub name."""
    return str(locate(name).absolute()) if locate(name).is_dir() else name
