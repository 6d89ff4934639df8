"""Where a model comes from, and where a result is uploaded to."""

from dataclasses import dataclass

from llm.arguments.base import Arguments, pending


@dataclass(kw_only=True)
class HubArgument(Arguments):
    """The fields that every command with a model and a result has."""

    from_aistudio: bool = pending(False, "AI Studio support")
    save_to_aistudio: bool = pending(False, "AI Studio support")
    aistudio_repo_id: str | None = pending(None, "AI Studio support")
    aistudio_repo_private: bool = pending(True, "AI Studio support")
    aistudio_repo_license: str = pending("Apache License 2.0", "AI Studio support")
    aistudio_token: str | None = pending(None, "AI Studio support", secret=True)
