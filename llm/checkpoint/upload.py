"""Uploads a saved result to the hubs that the arguments name.

It is also the command that retries an upload: `python -m llm.checkpoint.upload FOLDER --key value`.
"""

import logging
import os
import shlex
import sys
import tempfile
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llm.arguments.base import warn_unused
from llm.arguments.hub import UPLOAD_FIELDS, HubArgument
from llm.arguments.parsing.parser import parsing
from llm.arguments.paths import PACKAGE_DIR, resolve_path
from llm.checkpoint.upload_destinations import DESTINATIONS, Destination
from llm.checkpoint.upload_files import (
    copies_for,
    is_model_file,
    replaced_weights,
    saved_system_prompt,
)
from llm.console import run_command
from llm.data.chat.base_templates import saved_prompt_settings
from llm.errors import Faults, InputError, ScullerError
from llm.hub.errors import HubError, redacting_token
from llm.hub.snapshots import forget_commits
from llm.outputs import Output
from llm.outputs.inventory import MODEL_CARD, MODELFILE

_MODULE = "llm.checkpoint.upload"  # not `__name__`, which a command's module loses
logger = logging.getLogger(_MODULE)

# Left over from another model, these would be loaded with the new files, or in their place.
_MISLEADING = {
    *("config.json", "adapter_config.json", "model.safetensors", "chat_template.jinja"),
    *("tokenizer.json", "added_tokens.json", "special_tokens_map.json"),
}


def check_upload(args: HubArgument) -> None:
    """Refuses, before any work is done, an upload that could not succeed. It creates nothing."""
    if os.environ.get("RANK", "0") != "0":
        return
    faults = Faults()
    for switch in args.uploads:
        with faults.gather():
            repo = DESTINATIONS[switch](args)
            try:
                with redacting_token(repo.token):
                    _inspect(repo)
            except HubError as error:
                raise InputError(f"{switch}: cannot upload to {repo}: {error}.") from None
    faults.raise_any()


def check_system_prompt(args: HubArgument, tokenizer: Any, in_gguf: bool = False) -> None:
    """Says, before any work is done, whether the tokenizer's system prompt will be uploaded."""
    if args.uploads and tokenizer is not None:
        _check_prompt(args, saved_prompt_settings(tokenizer).get("default_system"), in_gguf)


def upload(folder: Output, args: HubArgument) -> None:
    """Uploads the folder's result. One hub's failure does not keep it from the other."""
    if not args.uploads:
        return
    failures = {}
    with folder.locked():
        names = _result(folder)
        in_gguf = any(name.endswith(".gguf") for name in names)
        _check_prompt(args, saved_system_prompt(folder.path), in_gguf)
        if staying := sorted(folder.inventory.files - set(names)):
            logger.info(f"These are not model files, and stay here: {', '.join(staying)}.")
        for switch in args.uploads:
            try:
                repo = DESTINATIONS[switch](args)
                with redacting_token(repo.token):
                    _send(repo, folder.path, names)
            except InputError as error:  # from Python, no preflight has looked for the SDK
                failures[switch] = str(error)
            except HubError as error:
                failures[switch] = f"Cannot upload to {repo}: {error}."
    if failures:
        has_token = args.hub_token or args.aistudio_token
        token = ", with the token added or in the environment" if has_token else ""
        raise ScullerError(
            f"{' '.join(failures.values())} The result is safe in {folder.path}. To upload it"
            f"{token}, run:\n  {_retry_command(folder, args, list(failures))}"
        )


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)

    def recipe() -> None:
        if not words or words[0].startswith("-"):
            raise InputError(f"Give the result's folder: python -m {_MODULE} FOLDER --key value")
        with parsing([HubArgument], words[1:]) as ((args,), faults, _):
            if not (faults or args.uploads):
                faults.append(f"There is nothing to do. Set {' or '.join(UPLOAD_FIELDS)}.")
        warn_unused(args.unused())
        upload(Output("upload", path=resolve_path(words[0])), args)

    return run_command(recipe)


def _check_prompt(args: HubArgument, prompt: str | None, in_gguf: bool) -> None:
    if in_gguf and not args.upload_system_prompt:
        raise InputError(
            "upload_system_prompt = false cannot take a system prompt out of a GGUF file. Export "
            "with --default_system '' instead, and remove the key."
        )
    if prompt and args.upload_system_prompt:
        way_out = "" if in_gguf else " To withhold it, set upload_system_prompt to false."
        logger.warning(
            f"The system prompt is part of the model, and is uploaded with it: "
            f"{textwrap.shorten(prompt, 80)!r}.{way_out}"
        )


def _inspect(repo: Destination) -> bool | None:
    """Whether the repository is public, or None if it is yet to be created."""
    if not repo.token:
        raise HubError(f"there is no token. Set {repo.login}")
    public = repo.is_public()
    if public and repo.private:
        raise HubError(
            f"it is public. Set {repo.private_field} to false to publish there, or choose "
            "another repository"
        )
    return public


def _send(repo: Destination, folder: Path, names: Sequence[str]) -> None:
    if (public := _inspect(repo)) is None:
        repo.create()
        public = _inspect(repo)  # an account's policy may overrule what was asked
    else:
        _, _, *settings = UPLOAD_FIELDS[repo.switch]
        warn_unused((name, f"{repo} exists") for name in settings if repo.args.is_set(name))
    if not (public or repo.private):
        logger.warning(f"{repo} is private and stays so. Publish it on the website.")
    present = repo.files()
    # Someone may have edited the card that is there.
    if MODEL_CARD in names and (MODEL_CARD in present or not repo.takes_card):
        logger.info(f"The model card is not uploaded, and {repo} keeps its own.")
        names = [name for name in names if name != MODEL_CARD]
    removed = replaced_weights(present, names)
    if stale := sorted(_MISLEADING.intersection(present) - {*names, *removed}):
        raise HubError(
            f"it holds another model's {', '.join(stale)}, which would be loaded with this one. "
            "Delete that there, or choose another repository"
        )
    logger.info(f"Uploading to {repo}: {', '.join(names)}.")
    if removed:
        logger.info(
            f"The same commit removes the weights that these replace: {', '.join(removed)}."
        )
    with tempfile.TemporaryDirectory() as scratch:
        repo.commit(copies_for(repo, folder, names, Path(scratch)), removed)
    forget_commits(repo.name)
    logger.info(f"Uploaded to {repo}, which is {'public' if public else 'private'}.")


def _result(folder: Output) -> list[str]:
    names = sorted(filter(is_model_file, folder.inventory.files))
    # A Modelfile has the system prompt, which can be withheld from any model but a GGUF file.
    if any(name.endswith(".gguf") for name in names):
        names += folder.inventory.files & {MODELFILE}
    if not (names and folder.inventory.holds_model):
        raise InputError(f"{folder.path} holds no result of Sculler's. Give a run's output_dir.")
    if gone := sorted(filter(is_model_file, set(folder.inventory.missing) - {MODEL_CARD})):
        raise InputError(f"{folder.path} has lost {gone[0]}. Put it back to upload the result.")
    return [name for name in names if name not in folder.inventory.missing]


def _retry_command(folder: Output, args: HubArgument, switches: Sequence[str]) -> str:
    words = [sys.executable, "-m", _MODULE, str(folder.path.absolute())]
    for switch in switches:
        words.append(f"--{switch}")
        words += [
            f"--{key}={getattr(args, key)}" for key in UPLOAD_FIELDS[switch] if args.is_set(key)
        ]
    if not args.upload_system_prompt:
        words.append("--upload_system_prompt=false")
    if (PACKAGE_DIR.parent / "setup.py").is_file():  # a clone may not be installed
        words = ["env", f"PYTHONPATH={PACKAGE_DIR.parent}", *words]
    return shlex.join(words)


if __name__ == "__main__":
    sys.exit(main())
