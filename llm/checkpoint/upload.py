"""Uploads a saved result to the hubs that the arguments name."""

from llm.arguments.hub import HubArgument
from llm.checkpoint.folder import OutputFolder


def check_upload(args: HubArgument) -> None:
    """Refuses, before any work is done, an upload that could not succeed."""


def upload(folder: OutputFolder, args: HubArgument) -> None:
    """Uploads the folder's result."""
